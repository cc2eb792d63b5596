"""The conformance kit for Bedplate plugins, and a simulated torch device."""
