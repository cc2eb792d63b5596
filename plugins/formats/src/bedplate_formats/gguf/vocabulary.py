"""Turns a GGUF file's tokenizer into the files of a transformers checkpoint."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bedplate_formats.gguf.header import damaged
from bedplate_formats.gguf.tokenizer_models import MODELS, Json, Rules
from bedplate_formats.gguf.tokens import PREFIX, USER_DEFINED, Tokens, unsupported

_TEMPLATE_KEY = re.compile(r"tokenizer\.chat_template(?:\.([A-Za-z0-9_][A-Za-z0-9_-]{0,63}))?")
_MOST_TEMPLATES = 64
_NAMED_ROLES = ("bos", "eos", "unk", "sep", "pad", "mask")


def tokenizer_files(metadata: Mapping[str, Any], path: Path) -> dict[str, str]:
    """Return the tokenizer's and chat templates' files by name, or none if there is no tokenizer.

    Raise `ModelError` if the tokenizer is damaged, and `UnsupportedError` if its rules are unknown.
    """
    tokens = _read_tokens(metadata, path)
    if tokens is None:
        return {}
    rules = MODELS[tokens.model](tokens)
    tokenizer = {
        "version": "1.0",
        "added_tokens": _added_tokens(metadata, tokens, rules),
        "normalizer": _in_sequence("normalizers", rules.normalizers),
        "pre_tokenizer": _in_sequence("pretokenizers", rules.pre_tokenizers),
        "post_processor": _frame(tokens, rules),
        "decoder": _in_sequence("decoders", rules.decoders),
        "model": rules.model,
    }
    return {
        "tokenizer.json": _dump(tokenizer),
        "tokenizer_config.json": _dump(_config(tokens, rules)),
        **_chat_templates(metadata, path),
    }


def end_token_ids(metadata: Mapping[str, Any], path: Path) -> list[int]:
    """Return the ids at which llama.cpp ends generation, in ascending order."""
    tokens = _read_tokens(metadata, path)
    return [] if tokens is None else tokens.end_ids


def _read_tokens(metadata: Mapping[str, Any], path: Path) -> Tokens | None:
    model = metadata.get(f"{PREFIX}model", "none")
    if not isinstance(model, str):
        raise damaged(path, f"{PREFIX}model is not of the type str")
    if model in ("none", "no_vocab"):
        return None
    if model not in MODELS:
        raise unsupported(
            path, f"{model[:100]!r} in {PREFIX}model, which is none of {', '.join(MODELS)}"
        )
    return Tokens(metadata, path)


def _added_tokens(metadata: Mapping[str, Any], tokens: Tokens, rules: Rules) -> list[Json]:
    # No key says which tokens swallow the spaces beside them. llama.cpp goes by these names.
    name, architecture, pre = (
        text if isinstance(text := metadata.get(key), str) else ""
        for key in ("general.name", "general.architecture", f"{PREFIX}pre")
    )
    strips_left, strips_right = None, False
    if re.search("jina-v2-(de|es|code)", pre) or architecture in ("nomic-bert-moe", "jina-bert-v3"):
        strips_left = "<mask>"
    elif re.search("phi-?3", name.lower()):
        strips_right = True
    elif "modern-bert" in name.lower():
        strips_left = "[MASK]"
    return [
        {
            "id": id_,
            "content": (text := tokens.texts[id_]),
            "single_word": False,
            "lstrip": text == strips_left,
            "rstrip": strips_right and text not in ("<unk>", "<s>", "<|endoftext|>"),
            "normalized": False,
            "special": tokens.kinds[id_] != USER_DEFINED,
        }
        for id_ in rules.added_ids
    ]


def _in_sequence(key: str, steps: list[Json]) -> Json | None:
    return {"type": "Sequence", key: steps} if len(steps) > 1 else next(iter(steps), None)


def _frame(tokens: Tokens, rules: Rules) -> Json | None:
    """Return the post-processor that puts such tokens as BOS around each text."""
    if not rules.before and not rules.after:
        return None
    ends = {"before": rules.before, "after": rules.after}
    before, after = ({"SpecialToken": {"id": name, "type_id": 0}} for name in ends)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [before, first, after],
        "pair": [before, first, after, second, after],  # The format needs one. Nothing uses it.
        "special_tokens": {
            name: {"id": name, "ids": ids, "tokens": [tokens.texts[id_] for id_ in ids]}
            for name, ids in ends.items()
        },
    }


def _config(tokens: Tokens, rules: Rules) -> Json:
    # Naming a token makes it special, and some files give a comma as their BOS.
    added = set(rules.added_ids)
    texts = {role: tokens.texts[id_] for role, id_ in tokens.roles.items() if id_ in added}
    return {
        # This class has no rules of its own, and a null overrides another class's default.
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{f"{role}_token": texts.get(role) for role in _NAMED_ROLES},
        "cls_token": texts.get("bos") if "sep" in texts else None,
    }


def _chat_templates(metadata: Mapping[str, Any], path: Path) -> dict[str, str]:
    files = {}
    for key, source in metadata.items():
        if found := _TEMPLATE_KEY.fullmatch(key):
            if not isinstance(source, str):
                raise damaged(path, f"{key} is not of the type str")
            stem = f"additional_chat_templates/{found[1]}" if found[1] else "chat_template"
            if source:
                files[f"{stem}.jinja"] = source
    if len(files) > _MOST_TEMPLATES:
        raise damaged(path, f"it has {len(files):,} chat templates, over {_MOST_TEMPLATES}")
    return files


def _dump(content: Json) -> str:
    return json.dumps(content, ensure_ascii=False, check_circular=False, separators=(",", ":"))
