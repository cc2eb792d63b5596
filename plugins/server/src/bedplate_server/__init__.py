"""`bedplate serve`, `bedplate batch` and structured output. Only `extension` has public names.

`api` turns requests into engine calls, `web` and `batch` feed it from HTTP and from files, and
`structured` is the engine plugin that constrains output with grammars.
"""
