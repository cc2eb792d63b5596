"""One GPU."""

from __future__ import annotations

from collections.abc import Sequence

from torch import cuda

from bedplate.plugin import (
    ALL_LAYERS,
    Capabilities,
    Device,
    DeviceError,
    MemoryReading,
    RunStep,
    SequenceShape,
    ShortConvSpec,
)


class CudaDevice(Device):
    capabilities = Capabilities(layers=(*ALL_LAYERS, ShortConvSpec))
    collective_backend = "nccl"
    profiler_activities = ("CPU", "CUDA")

    def __init__(self, index: int) -> None:
        self.torch_device = f"cuda:{index}"
        try:
            cuda.synchronize(index)  # This takes the GPU. A CPU-only torch fails an assertion.
            cuda.set_device(index)
        except (AssertionError, RuntimeError) as error:
            raise DeviceError(
                f"Cannot take GPU {index}: {str(error).splitlines()[0].rstrip('.')}. "
                "Check nvidia-smi, and that torch was built with CUDA."
            ) from error

    def memory(self) -> MemoryReading:
        free, total = cuda.mem_get_info()
        used = cuda.memory_allocated()
        # What torch's allocator holds unused is ours to take.
        free += cuda.memory_reserved() - used
        return MemoryReading(total_bytes=total, free_bytes=free, used_bytes=used)

    def measure(self, run_step: RunStep, shapes: Sequence[SequenceShape] | None = None) -> int:
        """Return the most bytes that a step takes while it runs, and then gives back."""
        cuda.reset_peak_memory_stats()
        run_step(shapes)
        return cuda.max_memory_allocated() - cuda.memory_allocated()

    def synchronize(self) -> None:
        cuda.synchronize()

    def seed(self, seed: int) -> None:
        cuda.manual_seed(seed)

    def trim(self) -> None:
        cuda.empty_cache()

    close = trim
