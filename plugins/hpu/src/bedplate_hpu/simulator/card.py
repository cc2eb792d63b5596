"""The SDK's calls that take, measure and drive the card."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from bedplate_testing.simulation import SimulatedDevice


class LazyQueue:
    """Counts a compile for each run of ops that has not been launched at these shapes before."""

    def __init__(self, device: SimulatedDevice) -> None:
        self._device = device
        self._pending: list[Hashable] = []
        self._compiled: set[tuple[Hashable, ...]] = set()

    def queued(self, work: Hashable) -> None:
        self._pending.append(work)

    def awaited(self) -> None:
        graph = tuple(self._pending)
        self._pending.clear()
        if graph and graph not in self._compiled:
            self._compiled.add(graph)
            self._device.compiles += 1


class Card:
    """The methods after `reset` have the SDK's names and signatures."""

    def __init__(self, simulated: SimulatedDevice) -> None:
        self.simulated = simulated
        self._queue = LazyQueue(simulated)
        self._busy = False
        self._lazy = False
        simulated.out_of_memory = self._allocation_failure

    def reset(self, *, busy: bool) -> None:
        """Read the mode, as the real bridge does only once, when it is imported."""
        self._busy = busy
        self._lazy = os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"
        self.simulated.watcher = self._queue if self._lazy else None
        if busy:
            # The first tensor takes the card too, if `init` has not.
            self.simulated.capacity_bytes = 0

    def is_lazy(self) -> bool:
        return self._lazy

    def is_available(self) -> bool:
        return True

    def device_count(self) -> int:
        return 1

    def init(self) -> None:
        if self._busy:
            raise RuntimeError("synStatus=8 [Device not found] Device acquire failed.")

    def get_device_name(self, device: object = None) -> str:
        self.init()
        return "GAUDI2"

    def mark_step(self, device_str: str = "", sync: bool = False) -> None:
        if self._lazy:
            self._queue.awaited()

    def synchronize(self) -> None:
        self.init()
        self.mark_step()

    def memory_stats(self, device: object = None) -> dict[str, int]:
        self.init()
        return {
            "Limit": self.simulated.capacity_bytes,
            "InUse": self.simulated.allocated_bytes,
            "MaxInUse": self.simulated.peak_bytes,
        }

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        stats = self.memory_stats()
        return stats["Limit"] - stats["InUse"], stats["Limit"]

    def memory_allocated(self, device: object = None) -> int:
        return self.memory_stats()["InUse"]

    def max_memory_allocated(self, device: object = None) -> int:
        return self.memory_stats()["MaxInUse"]

    def reset_peak_memory_stats(self, device: object = None) -> None:
        self.init()
        self.simulated.reset_peak()

    def manual_seed_all(self, seed: int) -> None:
        self.simulated.generator.manual_seed(seed)

    @contextmanager
    def env_setting(self, var: str, val: bool) -> Iterator[None]:
        if var.upper() != "PT_COMPILE_ONLY_MODE":
            raise KeyError(f"get_{var.lower()}")
        launching = self.simulated.launching
        self.simulated.launching = not val
        # No `finally`: after an exception the real one leaves the setting changed too.
        yield
        self.simulated.launching = launching

    def initialize_distributed_hpu(
        self, world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
    ) -> tuple[int, int, int]:
        self.simulated.offer_collectives("hccl")
        given = {"WORLD_SIZE": world_size, "RANK": rank, "LOCAL_RANK": local_rank}
        if None not in given.values():
            os.environ.update({name: str(value) for name, value in given.items()})
        world_size = int(os.environ.get("WORLD_SIZE", "1"))
        rank, local_rank = (int(os.environ.get(name, "-1")) for name in ("RANK", "LOCAL_RANK"))
        if world_size > 1 and local_rank >= 0 and "HLS_MODULE_ID" not in os.environ:
            modules = os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
            if local_rank >= len(modules):
                raise AssertionError(f"HABANA_VISIBLE_MODULES has no card for rank {local_rank}.")
            os.environ["HLS_MODULE_ID"] = modules[local_rank]
        return world_size, rank, local_rank

    def _allocation_failure(self, size_bytes: int) -> Exception:
        self.init()
        return RuntimeError(
            f"[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::{size_bytes} "
            f"({size_bytes / 2**20:g})MB"
        )
