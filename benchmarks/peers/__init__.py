"""Installs the other engines and converts models for them, all under `.peers/`."""
