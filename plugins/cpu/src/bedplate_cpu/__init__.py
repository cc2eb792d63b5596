"""Bedplate's CPU device. Nothing in this package is public: use it through the engine."""
