"""Reads LoRA adapters, and fits them to a model's weights. It runs in the driver, without torch."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from bedplate.checkpoint.manifest import read_manifest
from bedplate.checkpoint.source import find_checkpoint
from bedplate.modeling import Fields, read_dtype
from bedplate.modeling.adapters import matrix_shape, takes_adapters
from bedplate.modeling.headers import FLOAT_DTYPES, read_floats
from bedplate.plugin import (
    Config,
    Model,
    ModelError,
    Progress,
    SettingsError,
    UnsupportedError,
    WeightSpec,
)
from bedplate.plugin.experimental import (
    AdapterCheckpoint,
    Checkpoint,
    LowRank,
    Remote,
    Repository,
    StoredAdapter,
)

AdapterPaths: TypeAlias = Mapping[str, str | os.PathLike[str]]

_LARGEST_VALUE = 65504  # of float16
_MERGE = "Merge the adapter into its base model (merge_and_unload in peft), and load the result."


class Adapter(NamedTuple):
    """An adapter that fits the model."""

    digest: bytes
    """A hash of its values, so two versions of one name differ, and two engines agree."""
    changes: Mapping[str, Mapping[str, LowRank]]
    """By the name of the weight, and then of its source. A tied head's lookup is `embedding`."""


def read_adapter(
    name: object,
    path: str | os.PathLike[str],
    open_any: Callable[[Repository], AdapterCheckpoint],
    find_remote: Callable[[str], Remote | None],
    progress: Progress,
) -> StoredAdapter:
    """Return the values in a folder or on the hub. Later changes to its files do not matter."""
    if not (isinstance(name, str) and 0 < len(name) <= 1024 and name.isprintable()):
        raise SettingsError(
            f"{name!r:.100} cannot name an adapter. Give 1 to 1,024 printable characters."
        )
    found = find_checkpoint(path, None, progress, lambda _: None, open_any, find_remote)
    if not isinstance(found, AdapterCheckpoint):
        raise ModelError(f"{path} is a whole model, not an adapter. Load it as the model.")
    return found.read()


def rank_of(stored: StoredAdapter) -> int:
    pairs = *stored.linear.values(), *stored.embeddings.values()
    return max((len(pair.down) for pair in pairs), default=0)


def check_base(
    model_class: type[Model], checkpoint: Checkpoint, config: Config, *, is_described: bool
) -> None:
    """Raise unless this model, with these settings, can take adapters."""
    model = config.model
    if model.task != "generate":
        raise UnsupportedError(f"Only a model that generates takes adapters. {_MERGE}")
    if is_described or model.capture != "layers" or model_class.forward is not Model.forward:
        raise UnsupportedError(
            f"{model.architecture} is run by a plugin's own code, which takes no adapters. {_MERGE}"
        )
    is_narrowed = config.dtype == "float16" != model.dtype
    if (manifest := read_manifest(checkpoint.folder)) and manifest.dtype == "float16":
        is_narrowed = read_dtype(Fields(checkpoint.config())) != "float16"
    if is_narrowed:
        raise UnsupportedError(
            "To fit float16, this model's channels are rescaled, so an adapter's would not match. "
            f"Run the original in its own dtype, if the device can. Otherwise: {_MERGE}"
        )


def fit_adapter(
    name: str, stored: StoredAdapter, model_class: type[Model], base: Checkpoint, config: Config
) -> Adapter:
    """Give each of an adapter's matrices its place in the model. An error names the matrix."""
    label, specs = f"The adapter {name!r}", model_class.weight_specs(config)
    if (rank := rank_of(stored)) > config.settings.max_adapter_rank:
        raise SettingsError(
            f"{label} has rank {rank}, but max_adapter_rank is "
            f"{config.settings.max_adapter_rank}. Start with max_adapter_rank={rank}."
        )
    owners: dict[str | None, list[WeightSpec]] = {}
    for spec in specs:
        for source in spec.sources:
            owners.setdefault(source.name, []).append(spec)
    changes: dict[str, dict[str, LowRank]] = {}
    digest = hashlib.sha256()
    for is_lookup, pairs in (False, stored.linear), (True, stored.embeddings):
        for tensor, pair in sorted(pairs.items()):
            source_name = model_class.source_name(tensor, config.model)
            if source_name not in owners:
                raise _misfit(label, f"changes {tensor!r}, which this model does not have")
            for spec in owners[source_name]:
                part = _check_pair(label, tensor, pair, spec, source_name, is_lookup=is_lookup)
                target = "embedding" if is_lookup else spec.name
                changes.setdefault(target, {})[part] = pair
                digest.update(f"{target} {part} {len(pair.down)}\n".encode())
                digest.update(pair.down.tobytes() + pair.up.tobytes())
    _check_copies(label, stored, model_class, base, config, owners)
    return Adapter(digest.digest(), changes)


def _check_pair(
    label: str, tensor: str, pair: LowRank, spec: WeightSpec, name: str | None, *, is_lookup: bool
) -> str:
    """Return the name of the source that the pair changes."""
    if not (spec.name in ("embedding", "head") if is_lookup else takes_adapters(spec)):
        raise UnsupportedError(f"{label} changes {tensor!r}, which takes no adapter. {_MERGE}")
    source = next(each for each in spec.sources if each.name == name)
    shape, wanted = (len(pair.up), pair.down.shape[1]), matrix_shape(source, is_lookup=is_lookup)
    if shape != wanted:
        raise _misfit(
            label, f"has {list(shape)} for {tensor!r}, where the model has {list(wanted)}"
        )
    if not all((abs(part) <= _LARGEST_VALUE).all() for part in pair):
        raise ModelError(
            f"{label} has values for {tensor!r} that are not finite, or are beyond "
            f"{_LARGEST_VALUE:,}. Its training may have diverged: try an earlier checkpoint."
        )
    return source.name


def _check_copies(
    label: str,
    stored: StoredAdapter,
    model_class: type[Model],
    base: Checkpoint,
    config: Config,
    owners: Mapping[str | None, Sequence[WeightSpec]],
) -> None:
    """Refuse a copy of the embedding or head that differs. Of a quantised one, only shapes tell."""
    if not stored.copies:
        return
    originals = {
        model_class.source_name(each.name, config.model): each
        for each in ([] if read_manifest(base.folder) else base.tensors())
        if each.dtype in FLOAT_DTYPES and not each.is_decoded and each.path.suffix == ".safetensors"
    }
    for tensor, values in stored.copies.items():
        name = model_class.source_name(tensor, config.model)
        if name not in owners or (spec := owners[name][0]).name not in ("embedding", "head"):
            raise UnsupportedError(f"{label} replaces the whole of {tensor!r}. {_MERGE}")
        if values.shape != spec.shape:
            shapes = list(values.shape), list(spec.shape)
            raise _misfit(label, f"has {shapes[0]} for {tensor!r}, where the model has {shapes[1]}")
        if name not in originals:
            continue
        original = read_floats(originals[name])
        # The copy may have been through another type of 16 bits.
        if not (abs(values - original) <= abs(original) * 2**-7 + 1e-6).all():
            raise UnsupportedError(f"{label} has its own values for {tensor!r}. {_MERGE}")


def _misfit(label: str, fault: str) -> ModelError:
    return ModelError(f"{label} {fault}. Load the base model that it was trained on.")
