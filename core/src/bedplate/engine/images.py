"""Where a prompt's images lie among its tokens, and what that means for positions and hashes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bedplate.plugin import Config, RequestError
from bedplate.plugin.config import MOST_UNCUT_TOKENS
from bedplate.plugin.experimental import ImageSpan, PromptImage


class PlacedSpan(NamedTuple):
    """A span, and its positions in the prompt."""

    span: ImageSpan
    start: int
    end: int


def place_spans(
    token_ids: Sequence[int], images: Sequence[PromptImage], config: Config
) -> list[PlacedSpan]:
    """Give the prompt's image tokens to the spans, in order. Raise if they are not all there."""
    spans = [span for image in images for span in image.spans]
    token_id = config.images.token_id if config.images else None
    positions = [at for at, token in enumerate(token_ids) if token == token_id]
    placed, taken = [], 0
    for span in spans:
        own = positions[taken : (taken := taken + span.num_tokens)]
        if len(own) == span.num_tokens and own[-1] - own[0] < span.num_tokens:
            placed.append(PlacedSpan(span, own[0], own[-1] + 1))
    if len(placed) < len(spans) or taken < len(positions):
        raise RequestError(
            "The prompt's image tokens do not match its images. Do not truncate a prompt through "
            "an image, or use it with another model.",
            "messages",
        )
    settings, longest = config.settings, max(span.num_tokens for span in spans)
    # Decodes take their tokens first, and might never leave more.
    room = settings.max_num_batched_tokens - settings.max_num_seqs + 1
    if "image-attention" in config.features and longest > (most := min(room, MOST_UNCUT_TOKENS)):
        raise RequestError(
            f"This model takes an image's {longest} tokens in one step, which is sure to have room "
            f"for only {most}. Raise max_num_batched_tokens, or lower max_num_seqs.",
            "messages",
        )
    return placed


def overlapping(spans: Sequence[PlacedSpan], start: int, end: int) -> Iterator[PlacedSpan]:
    return (each for each in spans if each.start < end and start < each.end)


def rope_position(spans: Sequence[PlacedSpan], position: int) -> int:
    """Return a token's position in three axes, where an image takes only its longer side."""
    before = (each.span for each in spans if each.end <= position)
    return position - sum(span.num_tokens - max(span.height, span.width) for span in before)
