"""The plugin that reads LoRA adapters as the peft library saves them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bedplate.modeling import Fields, read_arrays, read_json
from bedplate.plugin import Manifest, ModelError, UnsupportedError, hookimpl
from bedplate.plugin.experimental import (
    AdapterCheckpoint,
    LowRank,
    Repository,
    StoredAdapter,
    StoredTensor,
)

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

manifest = Manifest(contract=1)

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MERGE = "Merge the adapter into its base model (merge_and_unload in peft), and load the result."
# Any other key that is set may change the result, since each release of peft adds such keys.
_UNDERSTOOD = {
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "bias", "init_lora_weights"),
    # The tensors themselves show these.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    # These matter only in training, or only describe it.
    *("lora_dropout", "inference_mode", "task_type", "auto_mapping", "peft_version", "revision"),
    *("base_model_name_or_path", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
    "merge_weights",
}
# The other ways to initialise an adapter also change its base.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_PART = re.compile(r"(.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<table>[AB]))")
_MOST_PATTERNS, _MOST_CHOICES = 4096, 3


@hookimpl(trylast=True)
def bedplate_adapter(repository: Repository) -> PeftCheckpoint:
    # A choice is a folder within the repository, as trainers leave one for each checkpoint.
    within = Path(repository.choice or "")
    if within.as_posix() in (_CONFIG, _WEIGHTS):
        beside = [name for name in (_CONFIG, _WEIGHTS) if (repository.folder / name).exists()]
        repository, within = replace(repository, files=beside), Path()

    def has(name: str) -> bool:
        return (within / name).as_posix() in repository.files

    if not has(_CONFIG):
        raise ModelError(
            f"{repository.name} has no {within / _CONFIG}. Give the folder in which peft saved "
            "the adapter."
        )
    if not has(_WEIGHTS):
        raise UnsupportedError(
            f"{repository.name} has no {within / _WEIGHTS}. Bedplate never unpickles an "
            "adapter_model.bin: load one that you trust in peft, and call save_pretrained."
        )
    repository.fetch([(within / _CONFIG).as_posix()], quietly=True)
    return PeftCheckpoint(repository.folder / within)


class PeftCheckpoint(AdapterCheckpoint):
    """An adapter's folder. Creating it checks the config."""

    def __init__(self, folder: Path) -> None:
        self.path = self.folder = folder
        self._fields = fields = Fields(read_json(folder / _CONFIG), file=str(folder / _CONFIG))
        _refuse_variants(fields)
        self._alphas = _read_alphas(fields)

    def config(self) -> Mapping[str, Any]:
        return self._fields.raw

    def files(self) -> Sequence[Path]:
        return [self.folder / _CONFIG, self.folder / _WEIGHTS]

    def tensors(self) -> Sequence[StoredTensor]:
        """Return none: it has no weight of a model."""
        return []

    def read(self) -> StoredAdapter:
        path = self.folder / _WEIGHTS
        halves: dict[tuple[str, bool], dict[str, NDArray[np.float32]]] = {}
        copies = {}
        for stored_name, values in read_arrays(path).items():
            name = stored_name.removeprefix("base_model.model.")
            if values is None:
                raise ModelError(f"{stored_name!r} in {path} is not F32, F16 or BF16. Save it so.")
            if part := _PART.fullmatch(name):
                key = part[1], part["table"] is not None
                halves.setdefault(key, {})[part["side"] or part["table"]] = values
            else:  # peft saves the whole of an embedding or a head that it adapts.
                copies[name.replace(".base_layer.", ".")] = values
        if not halves:
            raise ModelError(f"{path} has no lora_A or lora_B. Save the adapter again.")
        pairs = {key: self._pair(key[0], both) for key, both in halves.items()}
        return StoredAdapter(
            linear={f"{name}.weight": x for (name, is_table), x in pairs.items() if not is_table},
            embeddings={f"{name}.weight": x for (name, is_table), x in pairs.items() if is_table},
            copies=copies,
        )

    def _pair(self, module: str, halves: Mapping[str, NDArray[np.float32]]) -> LowRank:
        shapes = {side: values.shape for side, values in sorted(halves.items())}
        if [*map(len, shapes.values())] != [2, 2] or not 0 < shapes["A"][0] == shapes["B"][1]:
            raise ModelError(
                f"{self.folder / _WEIGHTS} has {shapes} for {module!r}, which is not two matrices "
                f"of one rank. {_MERGE}"
            )
        rank = shapes["A"][0]
        alpha = next(alpha for pattern, alpha in self._alphas if pattern.match(module[-200:]))
        scale = alpha / (math.sqrt(rank) if self._fields.flag("use_rslora", False) else rank)
        return LowRank(halves["A"], halves["B"] * scale)


def _refuse_variants(fields: Fields) -> None:
    if fields.text("peft_type") != "LORA":
        raise fields.unsupported("peft_type", _MERGE)
    if fields.text("bias", "none") != "none":
        raise fields.unsupported("bias", _MERGE)
    if fields.raw.get("init_lora_weights") not in _PLAIN_STARTS:
        advice = "It changes the base model: have peft convert it to plain LoRA when it saves."
        raise fields.unsupported("init_lora_weights", advice)
    for key, value in fields.raw.items():
        if value and key not in _UNDERSTOOD:
            raise fields.unsupported(key, _MERGE)


def _read_alphas(fields: Fields) -> list[tuple[re.Pattern[str], float]]:
    """Return patterns of modules' names, each with its alpha. The first that matches counts."""
    section, alphas = fields.section("alpha_pattern"), []
    if len(section.raw) > _MOST_PATTERNS:
        raise fields.invalid("alpha_pattern", f"must have at most {_MOST_PATTERNS} keys")
    for key in section.raw:
        # Matching holds the GIL, so a pattern that backtracks would stop every request.
        if len(re.findall(r"[(*+?{]", key)) > _MOST_CHOICES or re.search(r"\)[*+{]", key):
            raise section.invalid(key, "must be a simpler pattern, such as a module's name")
        try:
            pattern = re.compile(rf"(.*\.)?({key})$")
        except (re.error, OverflowError) as error:
            raise section.invalid(key, f"must be a regular expression ({error})") from None
        alphas.append((pattern, section.number(key, above=-1e30)))
    return [*alphas, (re.compile(""), fields.number("lora_alpha", 8, above=-1e30))]
