"""`bedplate serve`, `bedplate batch` and structured output. No Python name here is public.

`api` turns requests into engine calls, `web` and `batch` feed it from HTTP and from files, and
`structured` is the engine plugin that constrains output with grammars.
"""
