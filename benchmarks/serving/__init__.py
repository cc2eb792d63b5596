"""The HTTP server, beside the engine in one process and beside llama.cpp's server."""
