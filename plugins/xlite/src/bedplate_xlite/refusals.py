"""What Xlite cannot run, as far as that is known before the weights load."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from importlib import import_module
from typing import Any, cast

from bedplate.plugin import (
    PLAIN_LAYOUT,
    AttentionSpec,
    Config,
    Device,
    DeviceError,
    UnsupportedError,
)
from bedplate_xlite.description import (
    META_ATTRIBUTES,
    config_attributes,
    has_experts,
    weight_attributes,
)
from bedplate_xlite.options import XliteOptions

_HEAD_SIZES = (64, 128)
_BLOCK_SIZES = range(16, 129, 16)


def check_config(config: Config) -> None:
    for problem in _problems(config):
        raise UnsupportedError(f"Xlite {problem}, or leave out the runner.")


def _problems(config: Config) -> Iterator[str]:
    model, settings = config.model, config.settings
    # The manifest's features leave only decoders like Llama, whose layers are all alike.
    if (size := cast(AttentionSpec, model.layers[0]).head_size) not in _HEAD_SIZES:
        yield f"takes head sizes 64 and 128, not {size}. Choose another model"
    if settings.block_size not in _BLOCK_SIZES:
        yield (
            f"takes blocks of up to 128 tokens in multiples of 16, not {settings.block_size}. "
            "Set block_size to 128"
        )
    if model.vocab_size % settings.tensor_parallel_size:
        yield (
            f"cannot share {model.vocab_size} tokens among {settings.tensor_parallel_size} ranks. "
            "Choose a tensor_parallel_size that divides them"
        )
    if (experts := model.experts) and has_experts(config):
        if sorted(experts.dense_layers) != list(range(len(experts.dense_layers))):
            yield "takes experts only after all the dense layers. Choose another model"
        if experts.num_experts % settings.data_parallel_size:
            yield (
                f"cannot share {experts.num_experts} experts among {settings.data_parallel_size} "
                "replicas. Choose a data_parallel_size that divides them"
            )
    if settings.quantization:
        yield f"takes no quantization={settings.quantization!r} here. Leave that out"


def check_device(name: str | None, device: Device) -> None:
    is_ascend = device.torch_device.partition(":")[0] == "npu"
    if not is_ascend or device.capabilities.cache_layout != PLAIN_LAYOUT:
        raise UnsupportedError(
            f"Xlite runs only on Ascend A2 and A3 chips, not on device {name!r}. "
            "Use device 'npu', or leave out the runner."
        )


def import_xlite() -> Any:
    try:
        return import_module("xlite._C")
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"xlite._C does not load: {str(error).rstrip('.')}. Install it with "
            "`pip install --pre xlite`, and source CANN's set_env.sh."
        ) from error


def import_acl() -> Any:
    try:
        return import_module("acl")
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"CANN's Python package acl does not load: {str(error).rstrip('.')}. Source CANN's "
            "set_env.sh, which puts it on PYTHONPATH."
        ) from error


def check_installed(xlite: Any, config: Config, weight_names: Collection[str]) -> None:
    _check_torch(xlite, config.options(XliteOptions).torch)
    import_acl()
    wanted = {
        "ModelConfig": config_attributes(config, None),
        "Model": [*weight_attributes(weight_names), "get_tensor_pool_size", "forward"],
        "AttnMeta": META_ATTRIBUTES,
    }
    require_attributes(xlite, wanted)


def require_attributes(xlite: Any, wanted: Mapping[str, Collection[str]]) -> None:
    """An attribute that this build lacks would leave a part of the model out."""
    missing = [name for name in (*wanted, "Runtime", "AttnMHA") if not hasattr(xlite, name)]
    missing = missing or [
        f"{kind}.{name}"
        for kind, names in wanted.items()
        for name in sorted(set(names) - set(dir(getattr(xlite, kind)())))
    ]
    if missing:
        raise UnsupportedError(
            f"The installed Xlite has no {', '.join(missing)}, which this model needs. "
            "Install xlite 0.2.0rc0 or a later 0.2 release."
        )


def _check_torch(xlite: Any, wanted: str) -> None:
    """A compiled Xlite reads a tensor's fields at fixed offsets, and crashes if they have moved."""
    import torch

    if hasattr(xlite, "__file__") and not torch.__version__.startswith(f"{wanted}."):
        raise UnsupportedError(
            f"Xlite is compiled for torch {wanted}, and may crash the process with torch "
            f"{torch.__version__}. Install the CPU build of torch {wanted} and torch-npu {wanted}. "
            "If you built Xlite against another release, give that as xlite.torch."
        )
