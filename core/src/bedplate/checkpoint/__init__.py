"""Finds, describes, reads and writes checkpoints. Only `loader` and `assembly` import torch."""
