"""Reads a file's config and lists its tensors, in the way that its architecture needs."""

from __future__ import annotations

from bedplate.plugin import UnsupportedError
from bedplate.plugin.experimental import StoredTensor
from bedplate_formats.gguf import configs, fallback_configs
from bedplate_formats.gguf.configs import read_pooling_mode
from bedplate_formats.gguf.decoder_config import Config
from bedplate_formats.gguf.fallback_tensors import LAYOUTS, list_renamed
from bedplate_formats.gguf.model_file import ModelFile
from bedplate_formats.gguf.weights import list_weights

_READERS = dict(sorted((configs.READERS | fallback_configs.READERS).items()))
# The tensors say the same, or llama.cpp does not use them either.
_IDLE_KEYS = (
    *("vocab_size", "vocab_size_unpadded", "tensor_data_layout", "attention.value_length"),
    *("rope.scaling.finetuned", "rope.scaling.yarn_attn_factor", "rope.scaling.factor"),
    *("rope.scaling.original_context_length", "expert_used_count", "use_parallel_residual"),
    *("expert_shared_feed_forward_length", "full_attention_interval", "attention.recurrent_layers"),
)


def read_config(file: ModelFile) -> Config:
    """Return the config. Refuse a key that is not read, since it may change what is computed."""
    if file.architecture not in _READERS:
        raise UnsupportedError(
            f"Bedplate does not read the GGUF architecture {file.architecture[:100]!r} of "
            f"{file.path}. Choose a model of these: {', '.join(_READERS)}."
        )
    if any(name.startswith("v.") for name in file.tensors):
        raise UnsupportedError(
            f"{file.path} has an image encoder inside it, as Ollama's own conversions do, and "
            "their tensors differ from llama.cpp's. Use a file that llama.cpp converted."
        )
    config = _READERS[file.architecture](file)
    if file.fields.raw.get("pooling_type"):  # A decoder with one is an embedding model.
        config["pooling_mode"] = read_pooling_mode(file)
    if unread := [key for key in file.unread_keys() if key not in _IDLE_KEYS]:
        raise file.fields.unsupported(unread[0])
    if rotated := [key for key in file.metadata if key.startswith("prism.hadamard.")]:
        raise file.general.unsupported(rotated[0])
    return config


def list_tensors(file: ModelFile, config: Config) -> list[StoredTensor]:
    """Return a native family's weights, or else the tensors under the names of transformers."""
    return (list_renamed if config["model_type"] in LAYOUTS else list_weights)(file, config)
