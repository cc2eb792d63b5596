"""The plugin's entry. Every engine imports it, so llguidance waits until a request needs it."""

from __future__ import annotations

from bedplate.plugin import (
    LogitsProcessor,
    Manifest,
    RequestError,
    SamplingParams,
    SequenceStart,
    hookimpl,
)

NAME = "structured"

manifest = Manifest(contract=1)


@hookimpl
def bedplate_logits_processor(
    params: SamplingParams, sequence: SequenceStart
) -> LogitsProcessor | None:
    wanted = params.extra.get(NAME)
    if wanted is None:
        return None
    if sequence.tokenizer is None:
        raise RequestError("Structured output needs a model that has a tokenizer.", "extra")
    if params.min_tokens:
        raise RequestError(
            "min_tokens cannot go with structured output, whose grammar decides where the answer "
            "ends. Leave it out.",
            "min_tokens",
        )
    if not sequence.end_token_ids:
        raise RequestError(
            "Structured output needs a token that ends the answer. Leave out ignore_eos, or give "
            "stop_token_ids.",
            "ignore_eos" if params.ignore_eos else "stop_token_ids",
        )

    from bedplate_server.structured.grammar import write_grammar
    from bedplate_server.structured.matchers import new_matcher
    from bedplate_server.structured.processor import GrammarProcessor

    matcher = new_matcher(write_grammar(wanted), sequence.tokenizer, params.cache_salt)
    return GrammarProcessor(matcher, sequence, params.stop_token_ids)
