"""One rank's share of a model, made to look like a smaller model."""
