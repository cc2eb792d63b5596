"""The request fields that completions and chat completions share."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from bedplate_server.api.bodies import Body, Priority, parse_object
from bedplate_server.api.errors import ApiError
from bedplate_server.api.truncation import Side, TruncationLength

NumAlternatives = Annotated[int, Field(ge=0, le=20)]


class SamplingFields(Body):
    """Fields that are passed to `SamplingParams` under the same name, and validated there."""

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
    extra: dict[str, Any] | None = None


class StreamOptions(Body):
    """Whether a stream reports token usage: in a last chunk, and in every chunk."""

    IGNORED = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    """The JSON schema of a `response_format`."""

    IGNORED = frozenset({"name", "description"})

    json_schema: dict[str, Any] = Field(alias="schema", default_factory=lambda: {"type": "object"})
    strict: bool = False


class ResponseFormat(Body):
    """Whether the reply is free text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def structure(self) -> dict[str, Any] | None:
        """Return the constraint for the `structured` plugin, or None for free text."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(
                "response_format must have json_schema if, and only if, that is its type.",
                "response_format",
            )
        if self.json_schema:
            return {"json": self.json_schema.json_schema, "strict": self.json_schema.strict}
        return {"json_object": True} if self.type == "json_object" else None


class GenerationBody(SamplingFields):
    """Base of the completion and chat completion requests."""

    IGNORED = frozenset(
        {
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_options",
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
        "prompt_logprobs": (),
        "spaces_between_special_tokens": (True,),
        "use_beam_search": (False,),
    }

    model: str | None = None
    priority: Priority = None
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

    def structure(self) -> tuple[str, dict[str, Any] | None]:
        """Return the name of the field that asks for structured output, and its constraint.

        Without such a field, the result is `("extra", None)`.
        """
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
        if len(found) > 1:
            first, second, *_ = found
            raise ApiError(f"{first} and {second} cannot be combined. Send only one.", second)
        return next(iter(found.items()), ("extra", None))

    def sampling(self) -> dict[str, Any]:
        """Return the sampling fields, under the engine's names."""
        fields = {name: getattr(self, name) for name in SamplingFields.model_fields}
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        return fields


def _parse_schema(text: str, field: str) -> dict[str, Any]:
    try:
        return parse_object(text.encode(), "schema")
    except ApiError as error:
        raise ApiError(str(error), field) from None
