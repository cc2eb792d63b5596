"""The torch process groups of one replica, or of all replicas if they are in lockstep."""

from __future__ import annotations

import gc
import os
import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from bedplate.plugin import Config, Device, DeviceError
from bedplate.reference.ops import TensorGroup
from bedplate.worker.ranks import LOOPBACK, Rendezvous

# The driver must time out before torch does, since only it knows which rank to blame.
_SPARE_TIME = timedelta(minutes=30)


class Groups:
    """A rank's groups: one for tensor collectives, and one for passing states between stages."""

    def __init__(
        self, config: Config, device: Device, rendezvous: Rendezvous, listener: socket.socket | None
    ) -> None:
        """The first rank brings a `listener`, because torch's own would be on every interface."""
        settings = config.settings
        self._device = device
        self._size, self._rank = rendezvous.size, config.placement.rank % rendezvous.size
        self._has_stages = settings.pipeline_parallel_size > 1
        self._timeout = timedelta(seconds=settings.distributed_timeout_seconds) + _SPARE_TIME
        self._num_joins = 0
        self._stages: dist.ProcessGroup | None = None
        self._sending: dist.Work | None = None
        self.tensor = TensorGroup(settings.tensor_parallel_size, device.flush)
        if rendezvous.address == LOOPBACK:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        self._store = dist.TCPStore(  # type: ignore[attr-defined]
            rendezvous.address,
            rendezvous.port,
            is_master=listener is not None,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )

    def join(self) -> None:
        self._num_joins += 1
        store = dist.PrefixStore(str(self._num_joins), self._store)  # type: ignore[attr-defined]
        dist.init_process_group(
            self._device.collective_backend,
            store=store,
            rank=self._rank,
            world_size=self._size,
            timeout=self._timeout,
        )
        self._check()
        self.tensor.process_group = dist.group.WORLD
        if 1 < self.tensor.size < self._size:
            self.tensor.process_group, _ = dist.new_subgroups(  # type: ignore[no-untyped-call]
                self.tensor.size, timeout=self._timeout
            )
        if self._has_stages:
            self._stages = dist.new_group(backend="gloo", timeout=self._timeout)

    def leave(self) -> None:
        """Close this rank's connections, which makes the others' waiting collectives fail."""
        self.tensor.process_group = self._stages = self._sending = None
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()

    def receive_states(self, num_tokens: int, hidden_size: int) -> Tensor:
        states = torch.empty(num_tokens, hidden_size, dtype=torch.float32)
        dist.recv(states, self._rank - self.tensor.size, self._stages)
        return states

    def send_states(self, states: Tensor) -> None:
        """Start sending to the next stage, without waiting, so that this one can take a step."""
        if self._sending:
            self._sending.wait()
        copy = states.clone(memory_format=torch.contiguous_format)
        self._sending = dist.isend(copy, self._rank + self.tensor.size, self._stages)

    def _check(self) -> None:
        total = torch.ones(1, dtype=torch.float32).to(self._device.torch_device)
        self._device.flush()
        dist.all_reduce(total)
        if (found := total.cpu().item()) != self._size:
            raise DeviceError(
                f"An all-reduce of 1 over {self._size} ranks gave {found}, so the backend "
                f"{self._device.collective_backend!r} is faulty. Check the devices' links."
            )
