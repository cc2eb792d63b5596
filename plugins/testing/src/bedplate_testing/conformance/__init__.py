"""The kit as a pytest suite: `pytest --pyargs bedplate_testing.conformance`."""
