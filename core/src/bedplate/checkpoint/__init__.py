"""Finds, describes, reads and writes checkpoints. Only `loader` imports torch."""
