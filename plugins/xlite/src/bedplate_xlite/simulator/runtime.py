"""`Runtime`, which owns the pool of activations."""

from __future__ import annotations

import itertools
import os
import weakref

from bedplate_ascend.simulator.chip import active_chip
from bedplate_testing.simulation import require
from bedplate_xlite.simulator.ranks import Ranks

_ALLOCATION_FAILED = 207001
_connections = itertools.count()


class Runtime:
    __slots__ = ("__weakref__", "_device", "_port", "expert_sizes", "pool_mib", "ranks")

    def __init__(
        self,
        devid: int,
        size: int = 0,
        rank: int = 0,
        tp_size: int = 1,
        dp_size: int = 1,
        moe_tp_size: int = 1,
        moe_ep_size: int = 1,
    ) -> None:
        chip = active_chip()
        require(not chip.is_310p, f"Xlite has no kernels for the {chip.get_device_name(devid)}.")
        self.ranks = Ranks(rank, tp_size, dp_size)
        self.expert_sizes = moe_tp_size, moe_ep_size
        self._device = devid
        self.pool_mib = 0
        self.init_tensor_pool(size)

    def init_tensor_pool(self, size: int) -> int:
        """Only the first pool counts. Like the real one, it raises rather than return an error."""
        if size and not self.pool_mib:
            chip = active_chip()
            chip.count_references(self._device, 1)
            weakref.finalize(self, chip.count_references, self._device, -1)
            is_allocated = chip.allocate_outside_torch(self, size << 20)
            require(is_allocated, f"Init:412 aclError:{_ALLOCATION_FAILED}")
            self._connect()
            self.pool_mib = size
        return 0

    def _connect(self) -> None:
        """The first rank of each replica listens. Here it only claims the port."""
        rank, size = self.ranks.rank, self.ranks.tp_size
        port = int(os.environ.get("XLITE_PORT", "10266")) + 500 * next(_connections) + rank // size
        if size > 1 and rank % size == 0:
            self._port = port > 1023 and active_chip().simulated.claim(f"xlite-{port}")
            require(bool(self._port), "XRuntime: HCCL initialization failed")
