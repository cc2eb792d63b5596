"""`Runtime`, which owns the pool of activations."""

from __future__ import annotations

from bedplate_ascend.simulator.chip import active_chip
from bedplate_testing.simulation import require
from bedplate_xlite.simulator.ranks import Ranks


class Runtime:
    __slots__ = ("__weakref__", "pool_mib", "ranks")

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
        if (moe_tp_size, moe_ep_size) != (1, 1):
            raise NotImplementedError("The stand-in Xlite runs no experts.")
        chip = active_chip()
        require(not chip.is_310p, f"Xlite has no kernels for the {chip.get_device_name(devid)}.")
        self.ranks = Ranks(rank, tp_size, dp_size)
        self.pool_mib = 0
        self.init_tensor_pool(size)

    def init_tensor_pool(self, size: int) -> int:
        """Only the first pool counts. Like the real one, it raises rather than return an error."""
        if size and not self.pool_mib:
            require(
                active_chip().allocate_outside_torch(self, size << 20),
                "XRuntime: tensor pool initialization failed",
            )
            self.pool_mib = size
        return 0
