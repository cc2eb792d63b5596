"""The conformance kit's insides. Only `bedplate check` and the pytest suite are public."""
