"""Registers the device with torch, in the one slot that torch keeps for an outside device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration

from bedplate.plugin import DeviceError
from bedplate_testing.simulation.calls import Call
from bedplate_testing.simulation.device import SimulatedDevice

_KEY = "PrivateUse1"
_ALLOCATIONS = ("empty.memory_format", "empty_strided", "zeros")
_TRANSFERS = ("copy_", "_to_copy")
_VIEWS = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
)
# Left to itself, torch would look for a vendor's kernel for the first, and take two ops for the
# second.
_RUN_WHOLE = ("convolution", "clone")

# A library takes its kernels back when it dies.
_libraries: list[torch.library.Library] = []


def register(device: SimulatedDevice) -> None:
    _check_torch(device.name)
    from bedplate_testing.simulation.execution import Executor

    device.generator = torch.Generator()
    _fill_module(device)
    backend_registration._setup_privateuseone_for_python_backend(device.name, device.module)

    executor = Executor(device)
    kernels: dict[str, Callable[[Call], Any]] = {
        **dict.fromkeys([*_composites_with_cpu_kernels(), *_RUN_WHOLE], executor.compute),
        **dict.fromkeys(_ALLOCATIONS, executor.allocate),
        **dict.fromkeys(_TRANSFERS, executor.transfer),
        **dict.fromkeys(_VIEWS, executor.view),
    }
    library: Any = torch.library.Library
    aten, others = library("aten", "IMPL"), library("_", "IMPL")
    _libraries.extend((aten, others))
    for name, kernel in kernels.items():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        aten.impl(op, partial(_enter, kernel, op), _KEY)
    others.fallback(partial(_enter, executor.compute), _KEY)
    _hide_from_dynamo(_enter)


def _enter(kernel: Callable[[Call], Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return kernel(Call(op, args, kwargs))


def _check_torch(name: str) -> None:
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        raise DeviceError(
            f"torch {torch.__version__} cannot host a simulated device. Upgrade torch."
        )
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone" or hasattr(torch, name):
        raise DeviceError(
            f"Cannot simulate {name!r}: torch has already loaded "
            f"{name if hasattr(torch, name) else taken!r}. Simulate in a fresh process, with "
            "TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )


def _fill_module(device: SimulatedDevice) -> None:
    def manual_seed_all(seed: int) -> None:
        device.generator.manual_seed(seed)

    def set_rng_state(state: Tensor, index: object = None) -> None:
        device.generator.set_state(state)

    vars(device.module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=manual_seed_all,
        get_rng_state=lambda index=None: device.generator.get_state(),
        set_rng_state=set_rng_state,
    )


def _composites_with_cpu_kernels() -> Iterator[str]:
    """Yield the ops that would not reach the fallback, since torch would take them apart first."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    composite = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, op = name.partition("::")
        if (
            namespace == "aten"
            and has_kernel(name, "CPU")
            and any(has_kernel(name, key) for key in composite)
        ):
            yield op


def _hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep dynamo from compiling the kernels, which run as Python between its graphs.

    `torch.compiler.disable` would import dynamo, which takes seconds, and slow every op.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
