"""`bedplate serve`, `bedplate batch` and structured output. No Python name here is public."""
