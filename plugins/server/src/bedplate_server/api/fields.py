"""The fields that completions and chat share."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from bedplate import SamplingParams
from bedplate_server.api.bodies import Body, parse_object
from bedplate_server.api.errors import ApiError
from bedplate_server.api.sizes import count_digits, walk
from bedplate_server.api.truncation import Side, TruncationLength
from bedplate_server.structured.grammar import MOST_GRAMMAR_BYTES
from bedplate_server.structured.hooks import NAME as STRUCTURED

NumAlternatives = Annotated[int, Field(ge=0, le=20)]

_MOST_LISTED_TOKENS = 65536
_ENTRIES_AT_ONCE = 2048


class SamplingFields(Body):
    """Those that `SamplingParams` has under the same name, and checks."""

    max_tokens: SkipValidation[int | None] = None
    min_tokens: SkipValidation[int | None] = None
    temperature: SkipValidation[float | None] = None
    top_k: SkipValidation[int | None] = None
    top_p: SkipValidation[float | None] = None
    min_p: SkipValidation[float | None] = None
    seed: SkipValidation[int | None] = None
    n: SkipValidation[int | None] = None
    repetition_penalty: SkipValidation[float | None] = None
    presence_penalty: SkipValidation[float | None] = None
    frequency_penalty: SkipValidation[float | None] = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: SkipValidation[str | None] = None


class StreamOptions(Body):
    IGNORED = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    IGNORED = frozenset({"name", "description", "strict"})

    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def structure(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(
                "response_format must have json_schema if, and only if, that is its type.",
                "response_format",
            )
        if self.json_schema:
            return {"json": self.json_schema.json_schema}
        return {"json_object": True} if self.type == "json_object" else None


class GenerationBody(SamplingFields):
    IGNORED = frozenset(
        {
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_retention",
            "request_id",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "guided_grammar": (),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "priority": (0,),
        "prompt_logprobs": (),
        "spaces_between_special_tokens": (True,),
        "use_beam_search": (False,),
    }

    model: str | None = None
    max_completion_tokens: SkipValidation[int | None] = None
    truncate_prompt_tokens: TruncationLength | None = None
    truncation_side: Side = "left"
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: SkipValidation[dict[str, Any] | str | None] = None
    guided_regex: str | None = None
    guided_choice: SkipValidation[list[str] | None] = None

    def structures(self) -> dict[str, dict[str, Any]]:
        """Return what the answer's text must match, by the field that asks for it."""
        asked: dict[str, dict[str, Any] | None] = {
            "response_format": self.response_format.structure() if self.response_format else None,
            "structured_outputs": self.structured_outputs,
            "guided_json": {"json": self.guided_json},
            "guided_regex": {"regex": self.guided_regex},
            "guided_choice": {"choice": self.guided_choice},
        }
        found = {}
        for field, wanted in asked.items():
            if kept := {kind: it for kind, it in (wanted or {}).items() if it is not None}:
                if isinstance(kept.get("json"), str):
                    kept["json"] = _parse_schema(kept["json"], field)
                found[field] = kept
        return found

    def sampling(
        self, defaults: Mapping[str, Any], structures: Mapping[str, Any], **own: Any
    ) -> SamplingParams:
        """A sent field wins over `defaults`, and those of `own` that are set, over both.

        What none of them gives is left unset, for the engine to take from the checkpoint.
        """
        if len(structures) > 1:
            first, second, *_ = structures
            raise ApiError(f"{first} and {second} cannot be combined. Send only one.", second)
        for field, wanted in structures.items():
            _check_grammar_size(wanted, field)
        sent = {name: getattr(self, name) for name in SamplingFields.model_fields}
        own["max_tokens"] = self.max_completion_tokens
        if self.top_p == 0 and self.top_p is not False:  # OpenAI's way to keep only the likeliest
            own["top_p"] = sys.float_info.min
        values = dict(defaults)
        for name, value in (*sent.items(), *own.items()):
            if isinstance(value, list | dict):
                _check_entries(name, value)
            if value is not None:
                values[name] = value
        extra = {STRUCTURED: next(iter(structures.values()))} if structures else {}
        return SamplingParams(**values, extra=extra)


def _check_entries(name: str, entries: list[Any] | dict[str, Any]) -> None:
    """pydantic reports every bad entry in one call, so a long table is first tried in parts."""
    if len(entries) > _MOST_LISTED_TOKENS:
        raise ApiError(f"{name} has over {_MOST_LISTED_TOKENS} entries. Send fewer.", name)
    if len(entries) > _ENTRIES_AT_ONCE and name in ("logit_bias", "stop_token_ids"):
        remaining = iter(entries.items() if isinstance(entries, dict) else entries)
        while part := type(entries)(itertools.islice(remaining, _ENTRIES_AT_ONCE)):
            SamplingParams(**{name: part})


def _check_grammar_size(wanted: Mapping[str, Any], field: str) -> None:
    """Refuse early what is surely too large. The plugin has to write it out to know its size."""
    parts = itertools.chain.from_iterable(map(walk, wanted.values()))
    sizes = (max(len(part) if isinstance(part, str) else count_digits(part), 1) for part in parts)
    if any(total > MOST_GRAMMAR_BYTES for total in itertools.accumulate(sizes)):
        raise ApiError(
            f"The grammar in {field} has too many bytes: the limit is {MOST_GRAMMAR_BYTES}. "
            "Shorten it.",
            field,
        )


def _parse_schema(text: str, field: str) -> dict[str, Any]:
    try:
        return parse_object(text.encode(), "schema")
    except ApiError as error:
        raise ApiError(str(error), field) from None
