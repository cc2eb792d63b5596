"""Starts the engines that the checks ask for: one at a time, since a card has room for one."""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.metadata import EntryPoint
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from bedplate import Engine
from bedplate.plugin import (
    FEATURES,
    BedplateError,
    CacheCost,
    Capabilities,
    Config,
    Manifest,
    UnsupportedError,
    hookimpl,
)
from bedplate_testing.kit.checkpoints import PLAIN, write_checkpoint
from bedplate_testing.kit.installed import find_entries
from bedplate_testing.kit.oracle import Oracle
from bedplate_testing.kit.report import Subject
from bedplate_testing.kit.rig import Rig
from bedplate_testing.kit.spy import Spy, unpack_weights
from bedplate_testing.kit.target import Target
from bedplate_testing.simulation import active_device

_LEAST_SPAN = 64
_LONG_CONTEXT = 2048


def tight_cache(config: Config, cost: CacheCost) -> int:
    """Three sequences of two thirds of a context fit, but only two of them can then grow."""
    blocks_each = -(-(2 * config.max_model_len // 3) // config.settings.block_size)
    return cost.total_bytes(3 * blocks_each + 2)


class Lab:
    """Importing it imports no torch. `open` comes before all that starts a rig."""

    capabilities: Capabilities
    budget_bytes: int
    """What the device had for a cache when it first started."""

    def __init__(self, target: Target, folder: Path) -> None:
        self._target = target
        self._folder = folder
        self._settings: dict[str, Any] = {
            **target.settings,
            "device": target.device,
            "executor": "in-process",
            "warm_up": True,
        }
        self._positions = _LONG_CONTEXT
        self._rig: Rig | None = None
        self._shared_as: str | None = None
        self._oracles: dict[str, Oracle] = {}
        self.notes: list[str] = []
        """What the present check has to say, besides its verdict."""

    @cached_property
    def entries(self) -> list[EntryPoint]:
        """The entry points of the device and of the named runners."""
        named = self._settings.get("runner", os.environ.get("BEDPLATE_RUNNER", ""))
        runners = named.replace(",", " ").split() if isinstance(named, str) else named
        return find_entries(self._target.device, runners)

    @cached_property
    def features(self) -> frozenset[str]:
        """What the device and all the named runners declare."""
        return frozenset(FEATURES).intersection(*(x.load().manifest.features for x in self.entries))

    @cached_property
    def has_ops(self) -> bool:
        """Whether the device has single ops, unlike a whole-model runtime."""
        return "ops" in self.entries[0].load().manifest.features

    @cached_property
    def finest_dtype(self) -> str:
        """The most precise dtype that the device and its runners keep, where small faults show."""
        for dtype in ("float32", "float16"):
            with suppress(UnsupportedError):
                if dtype in self.capabilities.dtypes and self.configure(dtype=dtype).dtype == dtype:
                    return dtype
        return self.configure().dtype

    def packages(self) -> set[str]:
        return {entry.module.partition(".")[0] for entry in self.entries}

    def open(self) -> Subject:
        """Find settings with which the device starts, or raise its own error."""
        refusals = []
        others = [] if "dtype" in self._settings else [{"dtype": "float16"}, {"dtype": "float32"}]
        for choice in [{}, *others]:
            try:
                self._settings |= choice
                self.choose_limits()
                rig = self.start(warm_up=False)
                break
            except UnsupportedError as refusal:
                refusals.append(refusal)
        else:
            raise refusals[0]
        self.capabilities = rig.spy.parts.device.capabilities
        self.budget_bytes = rig.engine.plan.budget.cache_bytes
        settings = rig.config.settings
        return Subject(
            device=self._target.device,
            runners=settings.runner,
            simulated=settings.simulate or active_device() is not None,
            dtype=rig.config.dtype,
            block_size=settings.block_size,
            facts=dict(rig.engine.plan.facts),
        )

    def configure(self, **settings: Any) -> Config:
        """Go as far with a start as is possible without torch, and return the settled config."""
        try:
            self.make_engine(PLAIN, _Halt(), settings).close()
        except _HaltedError as halted:
            return halted.config
        raise AssertionError("bedplate_environment was not called")

    def start(self, model: str = PLAIN, spy: Spy | None = None, **settings: Any) -> Rig:
        """Close the present engine and start another. By default its cache is tight."""
        self.stop()
        spy = spy or Spy(tight_cache)
        self._rig = Rig(model, self.make_engine(model, spy, settings), spy)
        return self._rig

    def start_if_supported(self, model: str, **settings: Any) -> Rig | None:
        """Any model but the plain one may be refused, with a reason."""
        try:
            return self.start(model, **settings)
        except UnsupportedError as refusal:
            if model == PLAIN:
                raise
            self.notes.append(f"{model} is refused: {refusal}")
            return None

    def warm_rig(self) -> Rig:
        """The engine that most checks share: small limits, so few graphs, and all of them warm."""
        return self._shared("warm", Spy(tight_cache))

    def full_rig(self) -> Rig:
        """An engine with large steps, a long context, and all the cache that the device grants."""
        limits = {"max_num_batched_tokens": self._positions, "max_num_seqs": 32}
        return self._shared(
            "full", Spy(None), max_model_len=self._positions, warm_up=False, **limits
        )

    def oracle(self, model: str = PLAIN) -> Oracle:
        if model not in self._oracles:
            self._oracles[model] = Oracle(self.checkpoint(model))
        return self._oracles[model]

    def oracle_of(self, rig: Rig, model: str | None = None) -> Oracle:
        """Return the oracle with the weights that the rig computes with, if those are quantised."""
        model = model or rig.model
        if not (quantization := rig.config.settings.quantization):
            return self.oracle(model)
        key = f"{model} in {rig.config.dtype} and {quantization}"
        if key not in self._oracles:
            self._oracles[key] = Oracle(self.checkpoint(model), rig.call(unpack_weights))
        return self._oracles[key]

    def checkpoint(self, model: str) -> Path:
        """Return the folder of one of the kit's models, or a folder that a check has written."""
        if Path(model).is_relative_to(self._folder):
            return Path(model)
        return write_checkpoint(self._folder, model, self._positions)

    def new_path(self) -> Path:
        return Path(mkdtemp(dir=self._folder), "new")

    def stop(self) -> None:
        """Close the present engine."""
        rig, self._rig, self._shared_as = self._rig, None, None
        if rig:
            rig.engine.close()

    def close(self) -> None:
        self.stop()
        for oracle in self._oracles.values():
            oracle.close()

    def _shared(self, name: str, spy: Spy, **settings: Any) -> Rig:
        if self._rig and self._shared_as == name:
            return self._rig
        rig = self.start(PLAIN, spy, **settings)
        self._shared_as = name
        return rig

    def choose_limits(self) -> None:
        """A context is three spans of whole blocks, and a step is half a context."""
        config = self.configure()
        block_size = config.settings.block_size
        context = 3 * -(-_LEAST_SPAN // block_size) * block_size
        self._positions = max(_LONG_CONTEXT, context)
        is_chunked = config.settings.enable_chunked_prefill
        self._settings |= {
            "max_model_len": context,
            "max_num_batched_tokens": context // 2 if is_chunked else context,
            "max_num_seqs": 4,
        }

    def make_engine(self, model: str, add_on: object, settings: Mapping[str, Any]) -> Engine:
        folder = self.checkpoint(model)
        chosen = {**self._settings, **settings}
        options = self._target.options
        if settings.get("runner") == ():
            # Options of an absent runner, or of a simulator that is named after it, are an error.
            absent = [entry.name for entry in self.entries if entry.group == "bedplate.runners"]
            prefixes = tuple(f"{name}{end}" for name in absent for end in (".", "-simulator."))
            options = {key: value for key, value in options.items() if not key.startswith(prefixes)}
        return Engine(folder, plugins=[add_on], options=options, **chosen)


class _HaltedError(BedplateError):
    def __init__(self, config: Config) -> None:
        self.config = config


class _Halt:
    manifest = Manifest(contract=1, name="conformance-kit")

    @hookimpl(wrapper=True)
    def bedplate_environment(self, config: Config) -> Generator[None, object, object]:
        yield
        raise _HaltedError(config)
