"""Applies a tokenizer's config to its vocabulary.

transformers rebuilds a tokenizer from its class, which loses any rule that only `tokenizer.json`
has. Here the file's rules stay, and only the settings of the config are applied to them.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from bedplate.builtin.tokenizer.config import FILE, TokenizerConfig
from bedplate.builtin.tokenizer.vocabularies import (
    WHOLE,
    find_vocabulary,
    marked_space_decoder,
    read_vocabulary,
)
from bedplate.plugin import BedplateError, ModelError
from bedplate.plugin.experimental import LoadedTokenizer

# The tokens that an encoder's class puts around each text.
_FRAMES = {
    "Bert": ("cls_token", "sep_token"),
    "Roberta": ("cls_token", "sep_token"),
    "XLMRoberta": ("bos_token", "eos_token"),
}
_BYTE_LEVEL_KINDS = ("GPT2", "Qwen2", "Qwen3_5", "Roberta")


def load_tokenizer(folder: Path) -> LoadedTokenizer | None:
    """Return the folder's tokenizer, or None if it has no vocabulary."""
    try:
        path = find_vocabulary(folder)
        return _load(path) if path else None
    except BedplateError:
        raise
    except Exception as error:
        # The library raises nothing narrower. As a plugin's fault it would only cost a warning.
        raise ModelError(
            f"Cannot read the tokenizer in {folder}: {error}. Download or save it again."
        ) from error


def _load(path: Path) -> LoadedTokenizer:
    config = TokenizerConfig(path.parent)
    backend = read_vocabulary(path, config)
    has_own_rules = path.name == WHOLE
    _apply_settings(backend, config)
    defaults = config.default_tokens()
    named = {name: text for name, text in defaults.items() if backend.token_to_id(text) is not None}
    named |= config.stated_tokens()
    try:
        _add_tokens(backend, config, named, has_own_rules)
    except (LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"The added tokens in {path.parent / FILE} are malformed: {error!r}. "
            "Download or save it again."
        ) from error
    if config.kind in _FRAMES and set(_FRAMES[config.kind]) <= named.keys():
        first, last = _FRAMES[config.kind]
        # BERT parts a pair's texts with one token, and gives the second text a type of its own.
        is_bert = config.kind == "Bert"
        between = [] if is_bert else [named[last]]
        _frame(backend, [named[first]], [named[last]], between, second_type=int(is_bert))
    elif not has_own_rules:
        before, after = (
            [named[name]] if name in named and config.fields.flag(f"add_{name}", False) else []
            for name in ("bos_token", "eos_token")
        )
        _frame(backend, before, after, before, second_type=1)
    backend.encode_special_tokens = config.fields.flag("split_special_tokens", False)
    saved_side = (backend.truncation or {}).get("direction", "right")
    backend.no_truncation()
    backend.no_padding()
    # BPE keeps a text's own spaces, so transformers cleans up only after the other kinds.
    is_bpe = isinstance(backend.model, models.BPE)
    return LoadedTokenizer(
        backend=backend,
        named_tokens=named,
        truncates_left=config.fields.text("truncation_side", saved_side) == "left",
        cleans_up_spaces=not is_bpe and config.fields.flag("clean_up_tokenization_spaces", False),
    )


def _apply_settings(backend: Tokenizer, config: TokenizerConfig) -> None:
    fields = config.fields
    if config.kind == "Bert" and isinstance(backend.model, models.WordPiece):
        for step in _steps(backend.normalizer):
            if isinstance(step, normalizers.BertNormalizer):
                step.lowercase = fields.flag("do_lower_case", True)
                step.handle_chinese_chars = fields.flag("tokenize_chinese_chars", True)
                is_stated = "strip_accents" in fields
                step.strip_accents = fields.flag("strip_accents", False) if is_stated else None
    elif config.kind == "Llama" and _is_sentencepiece_bpe(backend):
        # Old files put a space after every special token, whatever `legacy` says.
        adds_space = fields.flag("add_prefix_space", True)
        scheme = "always" if fields.flag("legacy", False) else "first"
        kept = [step for step in _steps(backend.normalizer) if not _marks_spaces(step)]
        backend.normalizer = normalizers.Sequence(kept)
        backend.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme=scheme if adds_space else "never", split=False
        )
        backend.decoder = marked_space_decoder(adds_space=adds_space)
    elif "add_prefix_space" in fields:
        adds_space = fields.flag("add_prefix_space", False)
        for step in _steps(backend.pre_tokenizer):
            if config.kind in _BYTE_LEVEL_KINDS and isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = adds_space
            elif config.kind == "XLMRoberta" and isinstance(step, pre_tokenizers.Metaspace):
                step.prepend_scheme = "always" if adds_space else "never"
                backend.decoder = decoders.Metaspace(prepend_scheme=step.prepend_scheme)


def _steps(part: Any) -> list[Any]:
    """Return the members of a normalizer or pre-tokenizer. Changing one changes the tokenizer."""
    if isinstance(part, normalizers.Sequence | pre_tokenizers.Sequence):
        return list(part)  # type: ignore[call-overload,no-any-return]
    return [] if part is None else [part]


def _is_sentencepiece_bpe(backend: Tokenizer) -> bool:
    """Tell SentencePiece's BPE from byte-level BPE, which often names Llama's class too."""
    steps = _steps(backend.pre_tokenizer)
    return isinstance(backend.model, models.BPE) and all(
        isinstance(step, pre_tokenizers.Metaspace) for step in steps
    )


def _marks_spaces(step: Any) -> bool:
    return isinstance(step, normalizers.Prepend | normalizers.Replace)


def _add_tokens(
    backend: Tokenizer, config: TokenizerConfig, named: Mapping[str, str], has_own_rules: bool
) -> None:
    """Add the tokens and flags that only the config declares, as fine-tunes often do."""
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    overrides = "added_tokens_decoder" in config.fields or not has_own_rules
    changed = [
        token
        for token in config.added_tokens()
        if token.content not in known or (overrides and token != known[token.content])
    ]
    for token in changed:
        token.special = token.special or token.content in named.values()
    backend.add_tokens(changed)
    present = {*known, *(token.content for token in changed)}
    usual = (AddedToken(text, special=True) for text in named.values())
    for token in (*config.special_tokens(), *usual):
        if token.content not in present:
            backend.add_special_tokens([token])
            present.add(token.content)


def _frame(
    backend: Tokenizer, before: list[str], after: list[str], between: list[str], *, second_type: int
) -> None:
    """Have the tokenizer put these special tokens around each text.

    The second text of a pair has `between` in place of `before`.
    """
    # They get made-up names, since a template's syntax cannot hold every spelling.
    names = {text: f"end{at}" for at, text in enumerate(before + after)}
    opening, closing, parting = ([names[text] for text in x] for x in (before, after, between))
    single = [*opening, "$A", *closing]
    backend.post_processor = processors.TemplateProcessing(
        single=single,
        pair=[*single, *(f"{piece}:{second_type}" for piece in (*parting, "$B", *closing))],
        special_tokens=[
            {"id": name, "ids": [backend.token_to_id(text)], "tokens": [text]}
            for text, name in names.items()
        ],
    )
