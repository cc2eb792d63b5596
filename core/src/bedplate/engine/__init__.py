"""Requests, scheduling, sampling, and text in and out. The public names are in `bedplate`."""
