"""`bedplate serve`, `bedplate batch` and structured output. Only `extension` has public names.

`api` turns requests into engine calls, `web` and `batch` feed it from HTTP and from files.
`config` reads a server's options, and `hosting` keeps its models running.
`structured` is the engine plugin that constrains output with grammars.
"""
