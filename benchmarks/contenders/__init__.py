"""Each module is one engine behind the same two lines of JSON, run in a process of its own."""
