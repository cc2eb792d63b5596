"""Writes a saved checkpoint: the ranks' parts, the model's text files, and the manifest."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import ByteSize, TypeAdapter, ValidationError

from bedplate.checkpoint.files import CONFIG
from bedplate.checkpoint.manifest import MANIFEST, VERSION, ShardManifest
from bedplate.checkpoint.saved import (
    DEFAULT_MAX_SIZE,
    DEFAULT_PATTERN,
    Shard,
    check_pattern,
    check_target,
    staged,
)
from bedplate.engine.inputs import InputProcessor
from bedplate.engine.validation import as_path
from bedplate.executor.base import ModelExecutor
from bedplate.plugin import ModelError, PluginError, Progress, RequestError


class SaveOptions(NamedTuple):
    """The checked arguments of `save_sharded_state`."""

    target: Path
    pattern: str
    max_size: int
    overwrite: bool


def check_save(
    path: object, pattern: str | None, max_size: int | str | None, overwrite: bool
) -> SaveOptions:
    options = SaveOptions(
        as_path(path, "path"),
        check_pattern(DEFAULT_PATTERN if pattern is None else pattern),
        DEFAULT_MAX_SIZE if max_size is None else _as_size(max_size),
        overwrite,
    )
    try:
        check_target(options.target, overwrite)
    except OSError as error:
        raise _failure(options.target, f"{error.strerror}.") from error
    return options


def check_save_path(
    path: str | os.PathLike[str],
    pattern: str | None = None,
    max_size: int | str | None = None,
    *,
    overwrite: bool = False,
) -> Path:
    """Check the arguments of `save_sharded_state` without an engine, and return the real path."""
    return check_save(path, pattern, max_size, overwrite).target


def save_checkpoint(
    executor: ModelExecutor,
    inputs: InputProcessor,
    options: SaveOptions,
    texts: Sequence[Sequence[int]],
    progress: Progress,
) -> None:
    target, pattern, _, overwrite = options
    if inputs.worker_config.config.settings.replica_size > 1 and "{rank" not in pattern:
        raise RequestError(
            f"There are several ranks, so the pattern {pattern!r} needs {{rank}} in it.", "pattern"
        )
    try:
        with staged(target, overwrite=overwrite) as folder:
            _copy_text_files(inputs, folder)
            try:
                shard = _save_parts(executor, inputs, folder, options, texts, progress)
            except ModelError as error:
                raise _failure(target, str(error)) from error
            for name in shard.parts:  # safetensors makes files that only their owner can read.
                shutil.copymode(folder / CONFIG, folder / name)
            _add_plugins_files(inputs, shard, folder)
            _write_manifest(inputs, shard, folder)
    except OSError as error:
        raise _failure(target, f"{error.strerror or error}.") from error


def _save_parts(
    executor: ModelExecutor,
    inputs: InputProcessor,
    folder: Path,
    options: SaveOptions,
    texts: Sequence[Sequence[int]],
    progress: Progress,
) -> Shard:
    """Have the ranks of one replica write their parts, and merge what they wrote."""
    num_replicas = inputs.worker_config.config.settings.data_parallel_size
    replica = min(set(range(num_replicas)) - executor.lost.keys())
    shards = executor.call(
        "save", folder, options.pattern, options.max_size, texts, progress=progress, replica=replica
    )
    if replica in executor.lost:
        raise executor.lost[replica]
    return Shard(
        {name: scheme for shard in shards for name, scheme in shard.schemes.items()},
        {name: part for shard in shards for name, part in shard.parts.items()},
        [tensor for shard in shards for tensor in shard.tensors],
    )


def _as_size(given: int | str) -> int:
    try:
        size_bytes = int(TypeAdapter(ByteSize).validate_python(given))
    except (ValidationError, OverflowError):
        size_bytes = 0
    if size_bytes < 1 or isinstance(given, bool):
        raise RequestError(
            f"max_size is {given!r}. Give a number of bytes, or a size such as 2GiB.", "max_size"
        )
    return size_bytes


def _failure(target: Path, reason: str) -> ModelError:
    return ModelError(f"Nothing was saved in {target}. {reason} Check its disk and permissions.")


def _copy_text_files(inputs: InputProcessor, folder: Path) -> None:
    if changed := inputs.fingerprint.first_changed():
        raise ModelError(
            f"{changed} has changed since it was loaded, so it may not suit these weights. "
            "Load the model again, and save that."
        )
    for name in inputs.text_files:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(inputs.worker_config.checkpoint.folder / name, folder / name)


def _add_plugins_files(inputs: InputProcessor, shard: Shard, folder: Path) -> None:
    hooks = inputs.worker_config.hooks
    for files in hooks.shard_metadata(inputs.worker_config.config, shard.tensors):
        for name, content in files.items():
            if name == MANIFEST or (folder / name).exists():
                raise PluginError(
                    " or ".join(hooks.implementers("bedplate_shard_metadata")),
                    f"adds the file {name}, but that name is taken. Update or disable it.",
                )
            (folder / name).write_bytes(content)


def _write_manifest(inputs: InputProcessor, shard: Shard, folder: Path) -> None:
    config = inputs.worker_config.config
    manifest = ShardManifest(
        version=VERSION,
        dtype=config.dtype,
        quantization=config.settings.quantization,
        tensor_parallel_size=config.settings.tensor_parallel_size,
        pipeline_parallel_size=config.settings.pipeline_parallel_size,
        described=inputs.worker_config.is_described,
        added_biases=sorted(config.model.added_biases),
        schemes=shard.schemes,
        parts=shard.parts,
    )
    (folder / MANIFEST).write_text(f"{manifest.model_dump_json(indent=2)}\n", encoding="utf-8")
