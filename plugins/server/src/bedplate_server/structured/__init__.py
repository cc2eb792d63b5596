"""The `structured` plugin: constrains output to a schema, regex, choice or tool call.

`hooks.py` is the entry point. `grammar.py` writes a Lark grammar for the request, `matchers.py`
compiles it with llguidance, and `processor.py` masks the logits that it forbids.
"""
