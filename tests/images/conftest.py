import functools

import pytest

from support.seeing import make_seeing_checkpoint


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Return a function that gives a family's tiny checkpoint."""
    return functools.cache(lambda x: make_seeing_checkpoint(tmp_path_factory.mktemp(x), x))
