import shutil

import pytest
from safetensors.torch import load_file, save_file

from support.checkpoints import make_checkpoint


@pytest.fixture(scope="session")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return make_checkpoint(folder, dtype="bfloat16", head_dim=64, max_position_embeddings=512)


@pytest.fixture(scope="session")
def edited(first, tmp_path_factory):
    """A copy of `first` with one layer changed."""
    folder = shutil.copytree(first, tmp_path_factory.mktemp("edited") / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.v_proj.weight"] *= -1
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """It differs in family, dtype, vocabulary, context, template and end token."""
    folder = tmp_path_factory.mktemp("other")
    make_checkpoint(folder, "gpt2", seed=1, vocab_size=320, eos_token_id=40)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    return folder


@pytest.fixture
def copy(first, tmp_path):
    """One that the test may change."""
    return shutil.copytree(first, tmp_path / "copy")
