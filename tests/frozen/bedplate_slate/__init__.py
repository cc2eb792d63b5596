"""The slate device for Bedplate."""
