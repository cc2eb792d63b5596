"""Setting up Xlite's model, runtime and pool."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from bedplate.plugin import Config, DeviceError, OutOfMemoryError, UnsupportedError, Weight
from bedplate_xlite.description import config_attributes, most_tokens, xlite_ranks
from bedplate_xlite.lending import has_w8a8, lend_weights
from bedplate_xlite.refusals import import_acl, require_attributes

_ALLOCATION_FAILED = "207001"
_W8A8_LAYOUT = {"quant_attn_weight_transpose": True, "quant_attn_weight_nz": True}


class Binding:
    """All that Xlite holds for one placing of the weights, whose addresses it keeps."""

    def __init__(
        self, xlite: Any, config: Config, weights: Mapping[str, Weight], pool_mib: int | None
    ) -> None:
        """`pool_mib` is that of an earlier binding of the same model."""
        settings = config_attributes(config, xlite.AttnMHA)
        if has_w8a8(weights):
            if config.dtype != "bfloat16":
                raise UnsupportedError("Xlite runs W8A8 only in bfloat16. Set dtype to that.")
            settings |= _W8A8_LAYOUT
        self._lent = lend_weights(config, weights)
        require_attributes(xlite, {"ModelConfig": settings, "Model": self._lent})
        model_config, self.model = xlite.ModelConfig(), xlite.Model()
        for target, values in (model_config, settings), (self.model, self._lent):
            for name, value in values.items():
                setattr(target, name, value)
        ranks, chip = xlite_ranks(config), config.placement.local_rank
        self.model.init(model_config, ranks.rank)

        self.pool_mib = pool_mib or _ask_pool_size(self.model, chip)
        self.runtime = xlite.Runtime(chip, 0, *ranks)
        _make_pool(self.runtime, self.pool_mib)
        # The model's own table has its RoPE scaling, which `rope_theta` alone would lose.
        self.rotary_table = weights["rotary_table"].data.to(getattr(torch, config.dtype))
        self.output = self.rotary_table.new_empty(most_tokens(config), config.model.hidden_size)


def _ask_pool_size(model: Any, chip: int) -> int:
    # Xlite resets chip 0 without having set it, and CANN lets go of a chip at the last reset.
    if chip == 0:
        import_acl().rt.set_device(0)
    return int(model.get_tensor_pool_size())


def _make_pool(runtime: Any, size_mib: int) -> None:
    """The same call connects the ranks."""
    try:
        # It has a status to return, though the releases so far raise instead.
        if status := runtime.init_tensor_pool(size_mib):
            raise RuntimeError(f"status {status}")
    except RuntimeError as error:
        if _ALLOCATION_FAILED in str(error):
            raise OutOfMemoryError(
                f"Xlite cannot get its pool of {size_mib} MiB. Lower max_num_seqs or, in full "
                "mode, max_num_batched_tokens."
            ) from error
        raise DeviceError(
            f"Xlite cannot start: {str(error).rstrip('.')}. Its ranks meet on ports counted from "
            "XLITE_PORT, so choose another if those are taken. Across machines, set XLITE_NODE_IPS."
        ) from error
