import functools

import pytest

from support.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def made(family, dtype="float32"):
        return make_checkpoint(tmp_path_factory.mktemp(family), family, dtype=dtype)

    return made
