import pytest


def slow(*values):
    """Return a test's parameters that `make test` leaves to `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.slow)
