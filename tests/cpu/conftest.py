import pytest
import torch  # noqa: F401 (before the kernels, as in the plugin)

from bedplate_cpu import _native
from support.checkpoints import make_checkpoint


@pytest.fixture(params=_native.supported_levels())
def level(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tiny"), dtype="bfloat16")
