import functools
import shutil

import pytest

from fallback.architectures import make_architecture, plain_logits
from fallback.sweep import TEXTS


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return an architecture's folder, which is shared, and transformers' logits for the texts."""

    @functools.cache
    def make(model_type):
        folder = make_architecture(tmp_path_factory.mktemp(model_type), model_type)
        return folder, plain_logits(folder, TEXTS)

    return make


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda model_type: shutil.copytree(tiny(model_type)[0], tmp_path / model_type)
