"""Loads and selects plugins, calls their hooks, and checks their answers."""
