"""The checks. Each takes a `Lab`, and raises `CheckError` if its promise is broken."""
