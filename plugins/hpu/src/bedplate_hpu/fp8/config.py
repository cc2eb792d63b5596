"""The JSON file that `QUANT_CONFIG` names, with the measurements that it leads to.

All of it is read in the driver and kept in the config, so that a kept runner is used again only
for the same contents, and a rollback needs no file.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from bedplate.plugin import Config, SettingsError
from bedplate_hpu.fp8.methods import AnyCase, Methods
from bedplate_hpu.fp8.modules import Module

ModelT = TypeVar("ModelT", bound=BaseModel)

_MOST_BYTES = 256 << 20
_RANK_SUFFIX = re.compile(r"(_\d+_\d+)?\.json")


class _Filter(BaseModel, frozen=True):
    types: tuple[str, ...] = ()
    names: tuple[re.Pattern[str], ...] = ()

    def matches(self, module: Module) -> bool:
        return module.kind in self.types or any(
            pattern.search(name) for pattern in self.names for name in module.names
        )


class Recipe(BaseModel, frozen=True):
    """The keys that decide a result. Neural Compressor too accepts any others."""

    mode: Annotated[Literal["measure", "quantize"], AnyCase]
    dump_stats_path: str = Field("stats", pattern=r"^[^\x00]+$")
    observer: Literal["maxabs"] = "maxabs"
    scale_method: Methods = Methods.model_validate("maxabs_hw")
    allowlist: _Filter = Field(_Filter(), validation_alias=AliasChoices("allowlist", "whitelist"))
    blocklist: _Filter = Field(_Filter(), validation_alias=AliasChoices("blocklist", "blacklist"))
    fp8_config: Annotated[Literal["e4m3"], AnyCase] = "e4m3"
    hp_dtype: Annotated[Literal["bf16"], AnyCase] = "bf16"
    dynamic_quantization: bool = False
    ignore_modules_wo_measures: bool = False
    device_for_scales: Annotated[Literal["gaudi2", "gaudi3"] | None, AnyCase] = None

    def covers(self, module: Module) -> bool:
        is_allowed = self.allowlist == _Filter() or self.allowlist.matches(module)
        return is_allowed and not self.blocklist.matches(module)

    @property
    def needs_measurements(self) -> bool:
        kinds = {each.activation.scale_value_type for each in self.scale_method.every}
        is_static = self.mode == "quantize" and not self.dynamic_quantization
        return is_static and kinds != {"fixed_value"}


def _highest(values: Any) -> Any:
    """An observer's state is a nested list, which for `maxabs` has one number."""
    return max(map(_highest, values), default=0) if isinstance(values, list) else values


_Peaks = tuple[Annotated[float, BeforeValidator(_highest)], ...]


class Node(BaseModel, frozen=True):
    """One module's peaks. The outputs of experts are their sum's, then each one's inner peak."""

    inputs: _Peaks = Field((), validation_alias=AliasChoices("inputs", "input"))
    outputs: _Peaks = Field((), validation_alias=AliasChoices("outputs", "output"))


class _Measurements(BaseModel):
    nodes: dict[str, Node] = Field(alias="Nodes")


class QuantConfig(NamedTuple):
    path: Path
    recipe: Recipe
    stem: Path
    """What the names of the measurement files start with."""
    measurements: Mapping[str, Mapping[str, Node]]
    """By the suffix of each rank's file, and then by module."""

    def __repr__(self) -> str:
        return str(self.path)

    def file_of(self, config: Config) -> Path:
        return self.stem.with_name(f"{self.stem.name}{_suffix(config)}.json")

    def nodes_of(self, config: Config) -> Mapping[str, Node]:
        """Return this rank's measurements, or raise if the recipe needs some and there are none."""
        suffix = _suffix(config)
        for each in (suffix, "") if suffix == "_0_1" else (suffix,):
            if each in self.measurements:
                return self.measurements[each]
        if not self.recipe.needs_measurements:
            return {}
        raise SettingsError(
            f"{self.path} quantises from measurements, but there is no {self.file_of(config)}. "
            "Measure with as many ranks first, or set dynamic_quantization. The .npz file is not "
            "read, since it is a pickle."
        )


def read_quant_config(path: Path) -> QuantConfig:
    """Raise `ValueError`, as a validator of options does."""
    recipe = _read(path, Recipe)
    by_token = any(each.activation.granularity == "pcs" for each in recipe.scale_method.every)
    if by_token and not recipe.dynamic_quantization:
        raise ValueError(f"in {path}, this scale_method needs dynamic_quantization")
    if recipe.dynamic_quantization and recipe.mode == "measure":
        raise ValueError(f"in {path}, dynamic_quantization needs the mode QUANTIZE")
    stem = Path(f"{recipe.dump_stats_path}_hooks_maxabs").expanduser().absolute()
    measurements = {}
    for file in sorted(stem.parent.glob("*.json")) if recipe.needs_measurements else ():
        if found := _RANK_SUFFIX.fullmatch(file.name.removeprefix(stem.name)):
            nodes = _read(file, _Measurements).nodes
            measurements[found[1] or ""] = {_plain_name(name): nodes[name] for name in nodes}
    return QuantConfig(path, recipe, stem, measurements)


def _read(path: Path, kind: type[ModelT]) -> ModelT:
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise ValueError("it is missing, or is not a file of at most 256 MiB")
        return kind.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        complaint = error.errors()[0]
        place = ".".join(map(str, complaint["loc"])) or "the top"
        reason = complaint["msg"].removeprefix("Value error, ")
        raise ValueError(f"in {path}, at {place}: {reason}") from None
    except (OSError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot read {path} as JSON: {error}") from None


def _suffix(config: Config) -> str:
    settings, placement = config.settings, config.placement
    size = settings.tensor_parallel_size
    rank = placement.pipeline_rank * size + placement.tensor_rank
    return f"_{rank}_{size * settings.pipeline_parallel_size}"


def _plain_name(name: str) -> str:
    """Drop the parts that only some of vLLM's models and releases have."""
    return re.sub(r"^language_model\.|(routed_experts|mla_attn)\.", "", name)
