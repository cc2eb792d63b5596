"""The runner that replays a recorded step."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from torch import Tensor

from bedplate.plugin import (
    BedplateError,
    Cache,
    Config,
    DeviceError,
    Logger,
    MemoryTag,
    Runner,
    Step,
)
from bedplate_cpu import _native
from bedplate_cpu.eager import CpuOps
from bedplate_cpu.exchange import open_exchange
from bedplate_cpu.fusion import fuse
from bedplate_cpu.graph import Graph
from bedplate_cpu.recording import record
from bedplate_cpu.selection import select_early

_log = Logger("cpu")


class ReplayRunner(Runner):
    """A model that cannot be recorded runs op by op, and `describe` says why."""

    def __init__(self, inner: Runner) -> None:
        super().__init__(inner)
        self._cache: Cache | None = None
        self.graph: Graph | None = None
        self.adapter_graph: Graph | None = None
        """For steps with adapters, so that the others pay nothing. Base rows get the same bits."""
        self._exchange: _native.Exchange | None = None
        self._summary = ""
        self._record()

    def run(self, step: Step) -> Tensor:
        # A start that fails on one rank frees the others only from the process group's collectives.
        may_be_abandoned = self._exchange and step.kind != "real"
        graph = self.adapter_graph if step.adapter_slots else self.graph
        if may_be_abandoned or not (graph and self._cache and graph.holds(step)):
            return self.inner.run(step)
        logits = graph.run(step, self._cache)
        if self._exchange and self._exchange.is_broken:
            raise DeviceError("Another tensor rank left in the middle of a step. See its error.")
        return logits

    def bind(self, cache: Cache) -> None:
        self._cache = cache
        super().bind(cache)

    def release(self, tags: Collection[MemoryTag]) -> None:
        if "kv_cache" in tags:
            self._cache = None
        if "weights" in tags:
            self.graph = self.adapter_graph = self._exchange = None
        super().release(tags)

    def restore(self, tags: Collection[MemoryTag]) -> None:
        super().restore(tags)
        if "weights" in tags:
            self._record()

    def describe(self) -> Mapping[str, str]:
        return {**super().describe(), "graph": self._summary}

    def close(self) -> None:
        self._cache = self.graph = self.adapter_graph = self._exchange = None
        super().close()

    def _record(self) -> None:
        model, ops = self.model, self.model.ops
        if not isinstance(ops, CpuOps):
            self._summary = f"none: a plugin put {type(ops).__qualname__} around the kernels"
            return
        exchange = open_exchange(model.config, ops.fallback) if ops.num_ranks > 1 else None
        try:
            recording = record(model, ops, exchange)
        except BedplateError:
            raise
        except Exception as error:  # A plugin's model may have done anything to the stand-ins.
            self._summary = f"none: the model cannot be recorded ({error})"
            _log.warning(f"The model runs op by op, because it cannot be recorded: {error}.")
            return
        graph = self.graph = Graph(fuse(select_early(recording)), model.config, ops.executor)
        if "adapters" in model.config.features:
            recording = record(model, ops, exchange, has_adapters=True)
            self.adapter_graph = Graph(fuse(select_early(recording)), model.config, ops.executor)
        calls = (
            "one native call" if graph.num_programs == 1 else f"{graph.num_programs} native calls"
        )
        self._summary = f"{graph.num_kernels} recorded ops, replayed in {calls}"
        self._exchange = exchange
        if exchange:
            self._summary += ", with collectives in shared memory"


def may_record(config: Config) -> bool:
    return not config.settings.enforce_eager and config.model.capture != "none"


def activation_bytes(runner: Runner) -> int:
    """Return the memory of the largest step. Running one would add seconds to the start."""
    config = runner.model.config
    if may_record(config) and (replay := runner.find(ReplayRunner)).graph:
        return sum(graph.size_bytes for graph in (replay.graph, replay.adapter_graph) if graph)
    # Op by op, a layer holds the gate, the up projection and their product, and a few states.
    spec = config.model
    per_token = 3 * spec.intermediate_size + 8 * spec.hidden_size
    return 4 * (
        config.settings.max_num_batched_tokens * per_token + config.max_rows * spec.output_size
    )
