"""One 310P chip."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from bedplate.plugin import (
    AttentionSpec,
    Capabilities,
    Config,
    EncoderAttentionSpec,
    GatedDeltaSpec,
    Mamba2Spec,
    MemoryReading,
    Placement,
)
from bedplate_ascend.device import SOC_VERSIONS_310P, AscendDevice
from bedplate_ascend.discovery import find_hardware
from bedplate_ascend.errors import explaining_memory
from bedplate_npu310p.host_memory import read_host_memory
from bedplate_npu310p.options import Npu310pOptions

if TYPE_CHECKING:
    from bedplate_npu310p.masks import FixedMasks


class Npu310pDevice(AscendDevice):
    def __init__(self, config: Config, placement: Placement) -> None:
        options, hardware = config.options(Npu310pOptions), find_hardware()
        is_on_board = bool(hardware.chips and not hardware.pci_ids)
        self.is_rc_mode = is_on_board if options.rc_mode is None else options.rc_mode
        super().__init__(config, placement, SOC_VERSIONS_310P)
        # These import torch_npu, which is now known to load.
        from bedplate_ascend import w8a8
        from bedplate_npu310p import compressed
        from bedplate_npu310p.cache import LAYOUT
        from bedplate_npu310p.trials import choose_masks

        self.capabilities = Capabilities(
            dtypes=("float16",),
            kv_cache_dtypes=("float16",),
            quantizations=("int8",),
            schemes=(w8a8.PUBLISHED, compressed.SCHEME),
            layers=(AttentionSpec, EncoderAttentionSpec, GatedDeltaSpec, Mamba2Spec),
            cache_layout=LAYOUT,
        )
        with explaining_memory("for the attention masks", "Set npu310p.masks to tiled."):
            self.fixed_masks: FixedMasks | None = choose_masks(
                options.masks, self.cann_version, self.torch_device
            )

    def memory(self) -> MemoryReading:
        memory = super().memory()
        if self.is_rc_mode:
            return replace(memory, free_bytes=min(memory.total_bytes, read_host_memory()[0]))
        return memory

    def describe(self) -> Mapping[str, str]:
        return {
            **super().describe(),
            "memory": "the host's (RC mode)" if self.is_rc_mode else "the card's",
            "masks": "fixed" if self.fixed_masks else "tiled, made for each step",
        }

    def close(self) -> None:
        self.fixed_masks = None
        super().close()
