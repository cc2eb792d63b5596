"""OpenAI's and Anthropic's APIs, whether a request comes over HTTP or from a batch file.

Start at `endpoints.py`, which maps each path to a `Body` (the request's fields) and a `Handler`
(which runs the request and writes its reply).
"""
