"""The add-on that `simulate` loads, which runs the plugin on the simulated device."""

from __future__ import annotations

from collections.abc import Generator

from bedplate.plugin import Config, Device, Manifest, hookimpl
from bedplate_testing.simulation import SimulatorOptions, install_device


class CudaSimulatorOptions(SimulatorOptions):
    pass


manifest = Manifest(contract=1, options=CudaSimulatorOptions)


@hookimpl
def bedplate_environment() -> dict[str, str]:
    # Another vendor's extension would take torch's one slot for an outside device.
    return {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


@hookimpl(wrapper=True)
def bedplate_init_device(config: Config) -> Generator[None, Device, Device]:
    from bedplate_cuda.simulator.stand_in import replace_torch_cuda

    options = config.options(CudaSimulatorOptions)
    # torch keeps the name "cuda" for its own device type.
    simulated = install_device("simulated_cuda", options.memory)
    replace_torch_cuda(simulated, busy=options.busy)
    device = yield
    device.torch_device = simulated.name
    device.profiler_activities = ("CPU",)  # That is where its ops run.
    if config.placement.world_size > 1:
        device.collective_backend = "simulated_nccl"
        simulated.offer_collectives(device.collective_backend)
    return device
