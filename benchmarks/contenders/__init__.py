"""Each `with_` module is one engine behind the same lines of JSON, in a process of its own."""
