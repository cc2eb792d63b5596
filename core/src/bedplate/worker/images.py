"""`ImageStore`: one rank's image encoder, the rows that it has made, and their way into a step."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from bedplate.modeling.images import first_image_id, image_specs
from bedplate.modeling.rope import rows_in_three_axes
from bedplate.plugin import (
    BudgetItem,
    Config,
    Device,
    ImageRows,
    MemoryBudget,
    Progress,
    Step,
    WarmUp,
)
from bedplate.plugin.experimental import ImageEncoder, Vision
from bedplate.worker.weights import WeightStore


class ImageStore:
    """The rows stay on the host. The scheduler's `EncoderCache` decides which are kept.

    Each tensor rank encodes by itself. A pipeline's later stages need only the positions.
    """

    def __init__(
        self, config: Config, vision: Vision, weights: WeightStore, device: Device
    ) -> None:
        self._config, self._vision, self._weights, self._device = config, vision, weights, device
        self._inflows = [weights.weights[spec.name] for spec in image_specs(config)]
        self._encoder: ImageEncoder | None = None
        self._rows: dict[bytes, Tensor] = {}

    def reserve(self, budget: MemoryBudget) -> MemoryBudget:
        """Return the budget, with room for what the first image will load."""
        if not self._inflows:
            return budget
        items = [BudgetItem(name="image encoder", size_bytes=self._vision.encoder_bytes)]
        if self._device.shares_host_memory():
            row_bytes = 4 * self._config.model.hidden_size * len(self._inflows)
            size_bytes = self._vision.cache_tokens * row_bytes
            items.append(BudgetItem(name="encoder cache", size_bytes=size_bytes))
        return replace(budget, items=(*budget.items, *items))

    def warm_up(self, progress: Progress) -> list[WarmUp]:
        settings, started = self._config.settings, time.perf_counter()
        is_wanted = self._device.image_buckets and settings.warm_up and not settings.enforce_eager
        if not (self._inflows and is_wanted):
            return []
        count = self._load().warm_up(progress)
        rows = torch.zeros(len(self._inflows), 1, self._config.model.hidden_size, device="cpu")
        self._fill(rows, [ImageRows(key=b"", rows=range(1), first_token=0, corner=0, width=1)])
        summary = f"ran the encoder in {count} bucket{'s' * (count > 1)}"
        return [WarmUp(summary=summary, seconds=time.perf_counter() - started, by="images")]

    def keep(self, keys: Collection[bytes]) -> None:
        self._rows = {key: rows for key, rows in self._rows.items() if key in keys}

    def encode(self, key: bytes, pixels: object, num_tokens: int) -> None:
        if not self._inflows:
            return
        rows = self._load().encode(pixels)
        # Found in a step, this would close the engine.
        wanted = len(self._inflows), num_tokens, self._config.model.hidden_size
        if rows.shape != wanted or not rows.isfinite().all():
            raise ValueError(f"expected finite rows of {list(wanted)}, and got {list(rows.shape)}")
        self._rows[key] = rows

    def place(self, step: Step) -> Step:
        """Put the step's rows on the device, and return it with the indices that reach them."""
        config, rows = self._config, []
        tokens = [x.first_token + n for x in step.images for n in range(len(x.rows))]
        if self._inflows:
            parts = [self._rows[x.key][:, x.rows.start : x.rows.stop] for x in step.images]
            rows = list(torch.cat(parts, dim=1))
            token_ids = _numbered(step.token_ids, tokens, first_image_id(config))
            step = replace(step, token_ids=token_ids)
        self._fill(rows, step.images)
        if config.has_rope_rows:
            step = replace(step, rope_rows=_numbered(step.rope_rows, tokens, config.max_model_len))
        return step

    def release(self) -> None:
        encoder, self._encoder, self._rows = self._encoder, None, {}
        if encoder:
            encoder.close()

    def _fill(self, rows: Iterable[Tensor], images: Iterable[ImageRows]) -> None:
        config, ops = self._config, self._weights.ops
        for inflow, own in zip(self._inflows, rows, strict=True):
            ops.fill(inflow, own)
        if config.has_rope_rows:
            table = self._weights.weights["rotary_table"]
            angles = rows_in_three_axes(config, torch.cat([*map(_axes, images)]))
            # Always as many, for a device that compiles each shape.
            spare = table.spec.shape[0] - config.max_model_len - len(angles)
            ops.fill_end(table, functional.pad(angles, (0, 0, 0, spare)))

    def _load(self) -> ImageEncoder:
        if self._encoder is None:
            self._weights.refuse_changes()
            self._encoder = self._vision.load_encoder(self._weights.ops, self._device.image_buckets)
            self._device.synchronize()  # Or a lazy device would make this part of its first graph.
        return self._encoder


def _numbered(values: Collection[int], places: list[int], first: int) -> list[int]:
    """Return the values, with those at these places counting up from `first`."""
    changed = list(values)
    for number, place in enumerate(places, start=first):
        changed[place] = number
    return changed


def _axes(image: ImageRows) -> Tensor:
    """Return each token's time, height and width."""
    rows = torch.arange(image.rows.start, image.rows.stop, device="cpu")
    return image.corner + torch.stack([rows * 0, rows // image.width, rows % image.width], dim=1)
