"""The least that a device plugin can be: the host, on the reference ops and cache."""

from bedplate.plugin import (
    ALL_LAYERS,
    Capabilities,
    Device,
    Manifest,
    MemoryBudget,
    MemoryReading,
    Probe,
    hookimpl,
)


class FixedMemoryDevice(Device):
    capabilities = Capabilities(layers=ALL_LAYERS)

    def __init__(self, total_bytes):
        self.total_bytes = total_bytes

    def memory(self):
        return MemoryReading(
            total_bytes=self.total_bytes, free_bytes=self.total_bytes, used_bytes=0
        )


class ReferenceDevice:
    """Use it as `Engine(model, plugins=[ReferenceDevice()])`."""

    manifest = Manifest(contract=1, name="reference")

    def __init__(self, total_bytes=64 << 20):
        self.total_bytes = total_bytes

    @hookimpl
    def bedplate_probe(self):
        return Probe(present=True, detail="the host, on plain torch")

    @hookimpl
    def bedplate_init_device(self):
        return FixedMemoryDevice(self.total_bytes)

    @hookimpl
    def bedplate_determine_memory(self):
        return MemoryBudget(total_bytes=self.total_bytes, items=())
