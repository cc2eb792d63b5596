"""Bedplate alone, against the machine's limits and against itself. Each module is one check."""
