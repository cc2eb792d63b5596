"""A device: finding it, placing a worker on it, and asking what it can do."""

from __future__ import annotations

import mmap
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bedplate.plugin.cache import PLAIN_LAYOUT
from bedplate.plugin.settings import DType
from bedplate.plugin.spec import AttentionSpec, LayerSpec

_TRIAL_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Whether a device plugin can run on this machine."""

    present: bool
    detail: str
    """What was found or, if the device is absent, why, and what the user should do."""
    priority: int = 100
    """When no device is named, the present one with the highest wins. The host's own CPU is 0."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a device supports. The core refuses anything else by name, before weights load."""

    dtypes: tuple[DType, ...] = ("float32", "bfloat16", "float16")
    kv_cache_dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")
    quantizations: tuple[str, ...] = ()
    schemes: tuple[str, ...] = ()
    """The schemes of published weights that `Ops.adopt` takes.

    `QuantizedWeight.SCHEME` is any, kept exactly. Others are values of `Config.scheme`. Without
    one, `Ops.pack` gets the values of such a weight.
    """
    layers: tuple[type[LayerSpec], ...] = (AttentionSpec,)
    """The supported kinds of layer, subclasses included. The reference supports `ALL_LAYERS`."""
    cache_layout: str = PLAIN_LAYOUT
    """The `Cache.layout` that `bedplate_allocate_cache` will return."""
    batch_invariant: bool = False
    """A token's logits are bit-identical however the steps are batched and chunked."""


@dataclass(frozen=True, kw_only=True)
class MemoryReading:
    """A device's memory at one moment."""

    total_bytes: int
    free_bytes: int
    used_bytes: int
    """Held by this process. Other processes account for the rest of what is not free."""


class Profiler(ABC):
    """Records one trace of a device's activity."""

    @abstractmethod
    def start(self) -> None:
        """Start recording."""

    @abstractmethod
    def stop(self) -> Mapping[str, Any]:
        """Return a trace in Chrome's JSON format, as `torch.profiler` exports it.

        The `ts` of each of its `traceEvents` counts microseconds from `baseTimeNanoseconds`, on the
        clock of `time.time_ns`. Without that key, it counts from 1970.
        """


class Device(ABC):
    """One initialised device. The worker calls it, and all that runs on it, from one thread.

    The device outlasts a model swap, so it should keep nothing that depends on the model.
    """

    torch_device: str = "cpu"
    """Where tensors go, such as `cuda:0`."""
    capabilities: Capabilities = Capabilities()
    collective_backend: str = "gloo"
    """The `torch.distributed` backend that joins ranks on this kind of device."""
    image_buckets: tuple[int, ...] = ()
    """For a device that compiles each shape: the tokens that an image is padded to, to be encoded.

    With any, the encoder loads and warms up at the start, and not for the first image.
    """
    profiler_activities: tuple[str, ...] = ("CPU",)
    """Names in `torch.profiler.ProfilerActivity`."""

    @abstractmethod
    def memory(self) -> MemoryReading:
        """Read the memory now. Raise `DeviceError` if the device cannot be asked."""

    def shares_host_memory(self) -> bool:
        """Whether `memory` counts the host's own, so that moving weights there would free nothing.

        By default this fills a buffer on the host, and sees whether `memory` notices.
        """
        if self.torch_device != "cpu":
            return False
        before = self.memory().used_bytes
        with mmap.mmap(-1, _TRIAL_BYTES) as buffer:
            buffer[:: mmap.PAGESIZE] = b"\1" * (_TRIAL_BYTES // mmap.PAGESIZE)
            return self.memory().used_bytes - before > _TRIAL_BYTES // 2

    def synchronize(self) -> None:
        """Return once all queued work is done."""

    def flush(self) -> None:
        """Launch the queued work, without waiting for it. Called just before each collective."""

    def trim(self) -> None:
        """Release the freed memory that an allocator holds.

        Called before the first load, and after a sleep or unload.
        """

    def profiler(self) -> Profiler | None:
        """Return a new profiler, or None for `torch.profiler` with `profiler_activities`."""
        return None

    def seed(self, seed: int) -> None:
        """Seed the device's own generator, after warm-up. Leave the host's generators alone."""

    def describe(self) -> Mapping[str, str]:
        """Return labelled facts for `bedplate plan`, such as the chip's name."""
        return {}

    def close(self) -> None:
        """Release the device. Called last, also after a start that failed."""
