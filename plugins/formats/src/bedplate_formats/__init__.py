"""Readers of the files that quantised models are published in."""
