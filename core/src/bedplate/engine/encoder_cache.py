"""`EncoderCache`: which images' rows a replica's workers hold, and how steps get at them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bedplate.engine.images import PlacedSpan, overlapping, rope_position
from bedplate.engine.request import Sequence
from bedplate.plugin import ImageRows, ImageSpec


class EncoderCache:
    """Has a span encoded when a chunk first reaches it, and evicts the least recently used."""

    def __init__(self, spec: ImageSpec, capacity: int, call: Callable[..., object]) -> None:
        """`capacity` counts tokens. `call` is `ModelExecutor.call` for this replica."""
        self.encoded_tokens = 0
        self._spec, self._capacity, self._call = spec, capacity, call
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first
        self._in_step: set[bytes] = set()
        self._has_encoded = False
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="bedplate-images")

    def clear(self) -> None:
        self._sizes.clear()

    def begin_step(self) -> None:
        self._in_step, self._has_encoded = set(), False

    def reach(self, sequence: Sequence, end: int, most: int, *, is_paced: bool) -> int:
        """Return where its next chunk ends: at about `end`, and at `most` at the latest.

        The rows of its images are then there. If it must wait for pixels, it gets no tokens, and
        something to await. A paced step encodes only one span, since decodes wait for it.
        """
        start, spans = sequence.num_computed, sequence.request.spans
        for each in overlapping(spans, start, end):
            if self._spec.is_bidirectional and end < each.end:
                end = each.end if each.end <= most else max(start, each.start)
        needed = list(overlapping(spans, start, end)) if start < end else []
        for span, _, _ in needed:
            if span.key not in self._sizes and span.key not in sequence.pixels:
                sequence.pixels[span.key] = self._loader.submit(span.load)
        if waiting := [future for future in sequence.pixels.values() if not future.done()]:
            sequence.awaited = waiting
            return start
        for each in needed:
            if not self._hold(each, sequence, may_encode=not (is_paced and self._has_encoded)):
                return max(start, each.start)
        return end

    def step_fields(self, chunks: Iterable[tuple[Sequence, int, int]]) -> dict[str, Any]:
        """Return what a `Step` says of images, given each sequence's start and end."""
        images: list[ImageRows] = []
        rope_rows: list[int] = []
        last_visible: list[int] = []
        for sequence, start, end in chunks:
            spans, offset = sequence.request.spans, len(rope_rows) - start
            rope_rows += (rope_position(spans, position) for position in range(start, end))
            last_visible += range(start, end)
            for span, span_start, span_end in overlapping(spans, start, end):
                own = range(max(start, span_start), min(end, span_end))
                last_visible[offset + own.start : offset + own.stop] = [span_end - 1] * len(own)
                images.append(
                    ImageRows(
                        key=span.key,
                        rows=range(own.start - span_start, own.stop - span_start),
                        first_token=offset + own.start,
                        corner=rope_position(spans, span_start),
                        width=span.width,
                    )
                )
        return {
            "images": images,
            "rope_rows": rope_rows if self._spec.rope_sections else (),
            "last_visible": last_visible if self._spec.is_bidirectional and images else (),
        }

    def _hold(self, placed: PlacedSpan, sequence: Sequence, *, may_encode: bool) -> bool:
        """Keep a span's rows for this step, encoding them if need be. Return whether it could."""
        key, size, sizes = placed.span.key, placed.span.num_tokens, self._sizes
        if key not in sizes:
            has_room = size + sum(sizes[each] for each in self._in_step) <= self._capacity
            if not (may_encode and has_room and key in sequence.pixels):
                return False
            while size + sum(sizes.values()) > self._capacity:
                sizes.popitem(last=False)  # Those of this step are the most recently used.
            self._call("encode_image", key, sequence.pixels[key].result(), size, frozenset(sizes))
            sizes[key], self._has_encoded = size, True
            self.encoded_tokens += size
        sequence.pixels.pop(key, None)
        sizes.move_to_end(key)
        self._in_step.add(key)
        return True
