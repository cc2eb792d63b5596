"""Builds transformers' module for a config, without its weights."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import meta_device_safe_creation_ops


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' advice, which is about kernels and arguments that the user cannot set."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def read_config(config_json: str) -> Any:
    """Return transformers' config. The folder that it reads has no code that it could run."""
    with TemporaryDirectory() as folder, quietly():
        Path(folder, "config.json").write_text(config_json, encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def build_outline(config_json: str) -> Any:
    """Return the module in float32, with all its tensors on the meta device."""
    config = read_config(config_json)
    with quietly(), torch.device("meta"), meta_device_safe_creation_ops():
        module = transformers.AutoModelForCausalLM.from_config(
            config,
            trust_remote_code=False,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        )
    return module.eval().requires_grad_(False)


def build_module(config_json: str, computed: Collection[str] = ()) -> Any:
    """Return the module with its buffers, and the parameters in `computed`, initialised."""
    return initialise(build_outline(config_json), computed)


def initialise(module: Any, computed: Collection[str] = ()) -> Any:
    """Give an outline its buffers and the parameters in `computed`, and return it."""
    for parameter in module.parameters():
        parameter._is_hf_initialized = True  # So that transformers passes over it.
    buffers = [name for name, _ in module.named_buffers(remove_duplicate=False)]
    for name in [*buffers, *computed]:
        put_tensor(module, name, torch.zeros_like(tensor_at(module, name), device="cpu"))
    with quietly(), torch.random.fork_rng(devices=[]):
        module.initialize_weights()
    return module


def list_tensors(module: Any) -> dict[str, list[str]]:
    """Return the tensors that a checkpoint gives: for each, all its names, under the first."""
    names: dict[int, list[str]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        names.setdefault(id(tensor), []).append(name)
    return {tied[0]: tied for tied in names.values()}


def owner_of(module: Any, name: str) -> Any:
    """Return the submodule that holds a tensor."""
    return module.get_submodule(name.rpartition(".")[0])


def tensor_at(module: Any, name: str) -> Tensor:
    tensor: Tensor = getattr(owner_of(module, name), name.rpartition(".")[2])
    return tensor


def put_tensor(module: Any, name: str, tensor: Tensor) -> None:
    """Replace a parameter or a buffer by this very object, which `setattr` would not accept."""
    owner, key = owner_of(module, name), name.rpartition(".")[2]
    (owner._parameters if key in owner._parameters else owner._buffers)[key] = tensor


def member_name(name: str, index: int) -> str:
    """Return the name of the weight that is one matrix of a stack of `members`."""
    return f"{name}.{index}"


def has_transposed_members(module: Any, name: str) -> bool:
    """Whether the matrices of a stack of experts are `[inputs, outputs]`."""
    return bool(getattr(owner_of(module, name), "is_transposed", False))
