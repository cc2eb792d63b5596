"""The least that a device plugin can be: the host, on the reference ops and cache."""

from bedplate.plugin import (
    ALL_LAYERS,
    VERSION_1_FEATURES,
    Capabilities,
    Device,
    Manifest,
    MemoryBudget,
    MemoryReading,
    Probe,
    ShortConvSpec,
    hookimpl,
)

_FEATURES = {
    *("soft-capping", "attention-sinks", "shared-kv", "clamped-experts", "learned-scales"),
    *("encoder-window", "relative-bias", "state-snapshots", "sequence-ids", "torch-models"),
    *("adapters", "images", "image-attention", "added-biases"),
}


class FixedMemoryDevice(Device):
    capabilities = Capabilities(layers=(*ALL_LAYERS, ShortConvSpec))

    def __init__(self, total_bytes):
        self.total_bytes = total_bytes

    def memory(self):
        return MemoryReading(
            total_bytes=self.total_bytes, free_bytes=self.total_bytes, used_bytes=0
        )


class ReferenceDevice:
    """Use it as `Engine(model, plugins=[ReferenceDevice()])`."""

    manifest = Manifest(contract=1, name="reference", features=VERSION_1_FEATURES | _FEATURES)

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
