"""Runs an engine's workers, in its own process or in others."""
