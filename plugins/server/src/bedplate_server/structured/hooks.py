"""The plugin's entry point. Every engine imports it, so llguidance is imported on first use."""

from __future__ import annotations

from bedplate.plugin import (
    LogitsProcessor,
    Manifest,
    ReplySpec,
    RequestError,
    SamplingParams,
    SequenceStart,
    hookimpl,
)

NAME = "structured"

manifest = Manifest(contract=1, enforces_tools=True)


@hookimpl
def bedplate_logits_processor(
    params: SamplingParams, sequence: SequenceStart
) -> LogitsProcessor | None:
    """Return a grammar's processor, if the request has structured output or enforced tools."""
    wanted, reply = params.extra.get(NAME), sequence.reply
    if wanted is None and not (reply and reply.needs_grammar):
        return None
    if sequence.tokenizer is None:
        raise RequestError("Structured output needs a model that has a tokenizer.", "extra")
    is_forced = reply is not None and reply.is_call_forced
    if is_forced or wanted is not None:
        _check_can_end(params, sequence, "a forced call" if is_forced else "structured output")

    from bedplate_server.structured.grammar import write_grammar
    from bedplate_server.structured.matchers import new_matcher
    from bedplate_server.structured.processor import GrammarProcessor
    from bedplate_server.structured.structures import JsonStructure, read_structure
    from bedplate_server.structured.vocabulary import index_vocabulary

    is_continued = wanted is not None and reply and reply.is_prefilled and not is_forced
    if is_continued and isinstance(read_structure(wanted), JsonStructure):
        raise RequestError(
            "JSON output cannot continue an assistant's message, since its grammar would start "
            "the JSON again after that text. Leave out the message, or the JSON format.",
            "continue_final_message",
        )
    if reply and not _has_parts(reply):
        reply = None
    vocabulary = index_vocabulary(sequence.tokenizer, reply)
    grammar = write_grammar(
        wanted, reply, may_reason_later=vocabulary.may_reason_later, cache_salt=params.cache_salt
    )
    matcher = new_matcher(grammar, vocabulary, params.cache_salt)
    param = "tools" if wanted is None or is_forced else "extra"
    return GrammarProcessor(matcher, sequence, params.stop_token_ids, param)


def _has_parts(reply: ReplySpec) -> bool:
    """Return whether a reply may hold more than bare content: calls, reasoning or a wrapper."""
    return bool(reply.tools or reply.format.reasoning) or reply.format.content != ("$content",)


def _check_can_end(params: SamplingParams, sequence: SequenceStart, noun: str) -> None:
    """Refuse sampling parameters that would keep the sequence from ending with its grammar."""
    if params.min_tokens:
        raise RequestError(
            f"min_tokens cannot go with {noun}, whose grammar decides where the answer ends. "
            "Leave it out.",
            "min_tokens",
        )
    if not sequence.end_token_ids:
        raise RequestError(
            f"{noun.capitalize()} needs a token that ends the answer. Leave out ignore_eos, or "
            "give stop_token_ids.",
            "ignore_eos" if params.ignore_eos else "stop_token_ids",
        )
