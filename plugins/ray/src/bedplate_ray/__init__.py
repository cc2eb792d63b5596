"""The `ray` executor for Bedplate."""
