"""Says how to make each of the module's weights from a checkpoint, by transformers' own rules."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from bedplate.plugin import ModelError, WeightSource, WeightSpec
from bedplate_transformers.blueprint import FallbackSpec, Role
from bedplate_transformers.building import (
    build_module,
    build_outline,
    has_transposed_members,
    list_tensors,
    member_name,
    tensor_at,
)
from bedplate_transformers.program import RotaryTable

# Earlier releases of transformers saved these buffers.
_OLD_BUFFERS = r"(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$"


def list_weights(spec: FallbackSpec, max_model_len: int) -> list[WeightSpec]:
    blueprint = spec.blueprint
    weights = list(_catalogue(spec).list_weights())
    for table in blueprint.program.tables if blueprint.program else ():
        shape = max_model_len, table.size
        compute = partial(_rotary_table, blueprint.config_json, table, max_model_len)
        weights.append(
            WeightSpec(name=table.name, role="rotary_table", shape=shape, compute=compute)
        )
    return weights


def source_name(spec: FallbackSpec, stored_name: str) -> str | None:
    return _catalogue(spec).aliases.get(stored_name, stored_name)


def outline_weights(module: Any, name: str, role: Role) -> list[WeightSpec]:
    """Return the weights that make one of the module's tensors, without their sources."""
    shape = tuple(tensor_at(module, name).shape)
    if role != "members":
        return [WeightSpec(name=name, role=role, shape=shape)]
    each = shape[:0:-1] if has_transposed_members(module, name) else shape[1:]
    return [
        WeightSpec(name=member_name(name, n), role="linear", shape=each) for n in range(shape[0])
    ]


_latest: list[tuple[FallbackSpec, _Catalogue]] = []


def _catalogue(spec: FallbackSpec) -> _Catalogue:
    """Keep the latest, by identity: the core asks about each stored tensor, with the same spec."""
    for known, catalogue in tuple(_latest):
        if known is spec:
            return catalogue
    catalogue = _Catalogue(spec)
    _latest[:] = [(spec, catalogue)]
    return catalogue


@dataclass
class _Origin:
    """The stored tensors that become one or more of the module's, and what converts them."""

    first_target: str
    converter: Any = None
    sources: list[WeightSource] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)
    """For each source, which of the converter's patterns it matched."""

    def convert(self, module: Any, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for source, pattern, tensor in zip(self.sources, self.patterns, tensors, strict=True):
            converter.add_tensor(self.first_target, source.name, pattern, tensor)
        made = converter.convert(self.first_target, model=module, config=module.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    def arrange(self, module: Any, target: str, stacked: Tensor) -> Tensor:
        """Take apart the sources that the core has stacked, and convert them."""
        parts = torch.split(stacked.flatten(), [math.prod(each.shape) for each in self.sources])
        tensors = [x.view(each.shape) for x, each in zip(parts, self.sources, strict=True)]
        return self.convert(module, tensors)[target]

    def sources_of_members(self) -> list[tuple[WeightSource, ...]] | None:
        """Return each matrix's sources, if the converter only stacks and fuses experts' rows."""
        steps = [(type(x), getattr(x, "dim", None)) for x in self.converter.operations]
        merge, fuse = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
        if steps not in ([merge], [merge, fuse]):
            return None
        pairs = list(zip(self.sources, self.patterns, strict=True))
        runs = [[x for x, its in pairs if its == each] for each in self.converter.source_patterns]
        return list(zip(*filter(None, runs), strict=True))


class _Catalogue:
    """A checkpoint's tensors, matched with those of the module."""

    def __init__(self, spec: FallbackSpec) -> None:
        self._spec = spec
        self._module = build_outline(spec.blueprint.config_json)
        self._tensors = list_tensors(self._module)
        self._first_names = {each: name for name, tied in self._tensors.items() for each in tied}
        self._origins: dict[str, tuple[_Origin, str]] = {}
        """By a tensor's first name: its origin, and its name there."""
        self.aliases: dict[str, str | None] = {}
        """The stored tensors to skip, and the second copies of tied ones."""
        for origin in self._match():
            self._record(origin)

    def list_weights(self) -> Iterator[WeightSpec]:
        module, blueprint = self._module, self._spec.blueprint
        for name in self._tensors:
            role = blueprint.roles.get(name, "tensor")
            weights = outline_weights(module, name, role)
            if name in self._origins:
                yield from self._with_sources(name, role, weights)
            elif name in (module._keys_to_ignore_on_save or ()):
                compute = partial(_initial_values, blueprint.config_json, name)
                yield replace(weights[0], compute=compute)
            else:  # The core reports what is missing, or else reads a checkpoint that it saved.
                source = WeightSource(name=name, shape=tuple(tensor_at(module, name).shape))
                yield from (replace(each, sources=(source,)) for each in weights)

    def _match(self) -> list[_Origin]:
        """Group the stored tensors as `from_pretrained` does."""
        module = self._module
        rules, known = get_model_conversion_mapping(module), module.state_dict()
        renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        rename = partial(
            loading.rename_source_key,
            base_model_prefix=module.base_model_prefix,
            meta_state_dict=known,
        )
        origins: dict[str, _Origin] = {}
        stored = dict(self._spec.stored or ())
        for name in sorted(stored, key=loading.dot_natural_key):
            target, pattern = rename(name, renamings, converters)
            if target not in known and name in known:
                target, pattern = rename(name, [], [])
            if target not in known:
                if self._may_skip(target):
                    self.aliases[name] = None
                continue
            blank = _Origin(target, by_pattern.get(pattern))
            origin = origins.setdefault(target if pattern else f"stored {name}", blank)
            origin.sources.append(WeightSource(name=name, shape=stored[name]))
            origin.patterns.append(pattern)
        return list(origins.values())

    def _record(self, origin: _Origin) -> None:
        culprit = f"The tensor {origin.sources[0].name!r} and those that go with it"
        advice = "Check that config.json and the weights belong to the same model."
        targets = [origin.first_target]
        if origin.converter:
            outlines = [torch.empty(each.shape, device="meta") for each in origin.sources]
            try:
                made = origin.convert(self._module, outlines)
            except Exception as error:
                raise ModelError(f"{culprit} cannot be converted: {error}. {advice}") from error
            targets = [name for name in made if name in self._first_names]
            for name in targets:
                if (shape := made[name].shape) != (wanted := tensor_at(self._module, name).shape):
                    raise ModelError(
                        f"{culprit} give {name!r} the shape {list(shape)}, but config.json "
                        f"implies {list(wanted)}. {advice}"
                    )
        for name in targets:
            first, _ = self._origins.setdefault(self._first_names[name], (origin, name))
            if first is not origin and not (first.converter or origin.converter):
                self.aliases[origin.sources[0].name] = first.sources[0].name

    def _may_skip(self, name: str) -> bool:
        """Whether an unused tensor is harmless: the model says so, or it lies outside the model."""
        module = self._module
        ignored = [_OLD_BUFFERS, *(module._keys_to_ignore_on_load_unexpected or ())]
        if any(re.search(pattern, name) for pattern in ignored):
            return True
        *path, key = name.split(".")
        for part in path:
            if isinstance(module, nn.ModuleList):
                return False
            if (module := module._modules.get(part)) is None:
                return True
        return key in module._buffers or bool(module._modules)

    def _with_sources(
        self, name: str, role: Role, weights: Sequence[WeightSpec]
    ) -> Iterator[WeightSpec]:
        origin, target = self._origins[name]
        is_transposed = role == "members" and has_transposed_members(self._module, name)
        arrange: Callable[[Tensor], Tensor] | None = None
        sources = tuple(origin.sources)
        if origin.converter is None:  # The core refuses any other shape.
            sources = (replace(sources[0], shape=tuple(tensor_at(self._module, name).shape)),)
        elif is_transposed or (members := origin.sources_of_members()) is None:
            arrange = partial(origin.arrange, self._module, target)
        else:  # Rows that only move can stay quantised as they were published.
            parts = members if role == "members" else [sum(members, ())]
            yield from (replace(x, sources=own) for x, own in zip(weights, parts, strict=True))
            return
        for index, weight in enumerate(weights):
            pick = partial(_pick_member, arrange, index, is_transposed)
            yield replace(weight, sources=sources, arrange=pick if role == "members" else arrange)


def _pick_member(
    arrange: Callable[[Tensor], Tensor] | None, index: int, is_transposed: bool, stacked: Tensor
) -> Tensor:
    member = (arrange(stacked) if arrange else stacked)[index]
    return member.T if is_transposed else member


def _initial_values(config_json: str, name: str) -> Tensor:
    """Return a tensor that transformers never saves, such as a table of sinusoids."""
    return tensor_at(build_module(config_json, computed=[name]), name).detach()


def _rotary_table(config_json: str, table: RotaryTable, length: int) -> Tensor:
    rotary = build_module(config_json).get_submodule(table.module)
    cos, sin = rotary(torch.zeros(1), torch.arange(length)[None], **dict(table.keywords))
    return torch.cat([x[0, :, : table.size // 2] for x in (cos, sin)], dim=1)
