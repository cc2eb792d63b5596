"""A GGUF model as a `Checkpoint`."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bedplate.plugin import DTYPE_BYTES, ModelError, format_bytes
from bedplate.plugin.experimental import Checkpoint, StoredTensor
from bedplate_formats.gguf.architectures import list_tensors, read_config
from bedplate_formats.gguf.blocks import WIDENED, is_packed
from bedplate_formats.gguf.header import TensorInfo
from bedplate_formats.gguf.model_file import ModelFile
from bedplate_formats.gguf.text_folder import make_text_folder
from bedplate_formats.gguf.vocabulary import end_token_ids, tokenizer_files

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


class GgufCheckpoint(Checkpoint):
    """Its `folder` is temporary, and has the metadata in the files that transformers would save."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.path, self._paths = paths[0], paths
        self._stamps = _stamps(paths)
        file = self._file = ModelFile(paths)
        self._config = read_config(file)
        list_tensors(file, self._config)  # to refuse a misfit before a worker starts
        self._facts = _describe(list(file.tensors.values()))
        texts = tokenizer_files(file.metadata, self.path)
        texts |= {
            name: json.dumps(x, indent=2) for name, x in _json_files(file, self._config).items()
        }
        file.drop_tokenizer()  # This object is sent to every worker.
        try:
            self.folder = make_text_folder(texts, self)
        except OSError as error:
            raise ModelError(
                f"Cannot write the tokenizer of {self.path} in the temporary folder: {error}. "
                "Make room there, or set TMPDIR."
            ) from error

    def config(self) -> Mapping[str, Any]:
        return self._config

    def files(self) -> Sequence[Path]:
        return self._paths

    def tensors(self) -> Sequence[StoredTensor]:
        file = self._file if _stamps(self._paths) == self._stamps else ModelFile(self._paths)
        if file is not self._file and read_config(file) != self._config:
            raise ModelError(f"{self.path} has become another model. Load it again.")
        return list_tensors(file, self._config)

    def describe(self) -> Mapping[str, str]:
        return self._facts


def _stamps(paths: Sequence[Path]) -> list[tuple[int, int]] | None:
    try:
        return [(status.st_ino, status.st_ctime_ns) for status in map(Path.stat, paths)]
    except OSError:
        return None


def _json_files(file: ModelFile, config: Mapping[str, Any]) -> dict[str, Any]:
    generation: dict[str, Any] = {"eos_token_id": end_token_ids(file.metadata, file.path)}
    for ours, theirs in _SAMPLING_KEYS.items():
        value = file.metadata.get(f"general.sampling.{theirs}")
        if isinstance(value, int | float):
            # The shortest decimal that is this float32 is what the publisher wrote.
            with np.errstate(all="ignore"):
                generation[ours] = (
                    value if isinstance(value, int) else float(str(np.float32(value)))
                )
    if isinstance(banned := file.metadata.get("tokenizer.ggml.suppress_tokens"), list):
        generation["suppress_tokens"] = banned
    files: dict[str, Any] = {"config.json": config, "generation_config.json": generation}
    if mode := config.get("pooling_mode"):
        # The file does not say whether to normalise, and llama.cpp does so by default.
        files["modules.json"] = [
            {"type": f"sentence_transformers.models.{kind}", "path": path}
            for kind, path in _MODULES.items()
        ]
        files["1_Pooling/config.json"] = {"pooling_mode": mode}
    return files


def _describe(tensors: Sequence[TensorInfo]) -> dict[str, str]:
    sizes: Counter[str] = Counter()
    for info in tensors:
        sizes[info.kind.name] += info.size_bytes
    types = ", ".join(f"{format_bytes(size)} of {name}" for name, size in sizes.most_common())
    facts = {"checkpoint": f"GGUF, with {types}"}
    if widened := [info for info in tensors if not is_packed(info.kind)]:
        before = sum(info.size_bytes for info in widened)
        after = sum(math.prod(info.shape) for info in widened) * DTYPE_BYTES[WIDENED]
        facts["widened"] = (
            f"{', '.join(sorted({info.kind.name for info in widened}))} to {WIDENED}, for want of "
            f"a packed form: {format_bytes(before)} becomes {format_bytes(after)}, which takes "
            f"{after / before:.1f} times as long to read for each token"
        )
    return facts
