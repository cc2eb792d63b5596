import pytest

from support.adapters import make_adapter
from support.checkpoints import make_checkpoint

TOKENS = [3 + (37 * i + i * i) % 297 for i in range(90)]
EVERYTHING = r".*(_proj|embed_tokens|lm_head)"


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def adapters(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        "a": make_adapter(base, root / "a", target_modules=EVERYTHING),
        "b": make_adapter(base, root / "b", seed=1, r=3, target_modules=["v_proj", "up_proj"]),
        "c": make_adapter(base, root / "c", seed=2, r=20),
    }
