"""One device's life. Nothing here imports torch before the worker starts."""
