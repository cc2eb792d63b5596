"""From a request's sampling fields to the engine's `SamplingParams`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from bedplate import RequestError, SamplingParams
from bedplate_server.api.sizes import count_digits, walk
from bedplate_server.structured.grammar import MOST_GRAMMAR_BYTES
from bedplate_server.structured.hooks import NAME as STRUCTURED

_MOST_LISTED_TOKENS = 65536
_ENTRIES_AT_ONCE = 2048


def make_sampling_params(
    fields: Mapping[str, Any], defaults: Mapping[str, Any], structure: Mapping[str, Any] | None
) -> SamplingParams:
    """`fields` win over `defaults` unless they are None. Both have `SamplingParams`' names.

    What neither gives is left unset, for the engine to take from the checkpoint.
    """
    if structure:
        check_grammar_size(structure.values(), "extra")
    values = dict(defaults)
    for name, value in fields.items():
        if isinstance(value, list | dict):
            _check_entries(name, value)
        if name == "top_p" and value == 0 and value is not False:
            value = sys.float_info.min  # OpenAI's way to keep only the likeliest token
        if value is not None:
            values[name] = value
    return SamplingParams(**values, extra={STRUCTURED: structure} if structure else {})


def _check_entries(name: str, entries: list[Any] | dict[str, Any]) -> None:
    """pydantic reports every bad entry in one call, so a long table is first tried in parts."""
    if len(entries) > _MOST_LISTED_TOKENS:
        raise RequestError(f"{name} has over {_MOST_LISTED_TOKENS} entries. Send fewer.", name)
    if len(entries) > _ENTRIES_AT_ONCE and name in ("logit_bias", "stop_token_ids"):
        remaining = iter(entries.items() if isinstance(entries, dict) else entries)
        while part := type(entries)(itertools.islice(remaining, _ENTRIES_AT_ONCE)):
            SamplingParams(**{name: part})


def check_grammar_size(sources: Iterable[Any], param: str) -> None:
    """Refuse early what is surely too large. The plugin has to write it out to know its size."""
    parts = itertools.chain.from_iterable(map(walk, sources))
    sizes = (max(len(part) if isinstance(part, str) else count_digits(part), 1) for part in parts)
    if any(total > MOST_GRAMMAR_BYTES for total in itertools.accumulate(sizes)):
        raise RequestError(
            f"The grammar has too many bytes: the limit is {MOST_GRAMMAR_BYTES}. Shorten it.",
            param,
        )
