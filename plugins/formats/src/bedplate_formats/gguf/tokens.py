"""Reads a GGUF file's tokens, with the types and roles that llama.cpp gives them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from bedplate.plugin import ModelError, UnsupportedError
from bedplate_formats.gguf.header import damaged

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ADDED_KINDS = frozenset((UNKNOWN, CONTROL, USER_DEFINED))
"""The types whose spellings are found in a text before the rest is split."""

# The largest vocabularies have a quarter as many tokens and characters.
MOST_TOKENS = 1 << 20
MOST_CHARACTERS = 1 << 23
MOST_TOKEN_CHARACTERS = 1 << 12

_Value = TypeVar("_Value", bool, int, str)

# Each role's keys, of which the last one present counts.
_ROLE_KEYS = {
    "bos": ("bos",),
    "eos": ("eos",),
    "eot": ("eot",),
    "eom": ("eom",),
    "unk": ("unknown",),
    "sep": ("seperator",),
    "pad": ("padding",),
    "mask": ("mask",),
    "fim_pre": ("fim_pre", "prefix"),
    "fim_suf": ("fim_suf", "suffix"),
    "fim_mid": ("fim_mid", "middle"),
    "fim_pad": ("fim_pad",),
    "fim_rep": ("fim_rep",),
    "fim_sep": ("fim_sep",),
}
_DEFAULT_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
}
_FALCON_END_ID = 11
# A role that has no key goes to a token with one of these spellings.
_ROLE_SPELLINGS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> "
    "<|code_middle|> <|middle|> <|plamo:fim_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_SPELLINGS = (
    "<|eot_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> "
    "<|endoftext|> </s> <|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> "
    "<eos> <turn|> <|tool_response> <\uff5cend▁of▁sentence\uff5c> [e~[ <|ifm|im_end|>"
)
# These stay in decoded text, for a parser to find.
_HARMONY_MARKERS = "<|channel|> <|message|> <|start|> <|constrain|>"


class Tokens:
    """A file's tokens, checked, and typed access to the other keys of its tokenizer."""

    def __init__(self, metadata: Mapping[str, Any], path: Path) -> None:
        self.path = path
        self._metadata = metadata
        self.model = self.value("model", "")
        self.texts = self._read_texts()
        self.ids = dict(zip(self.texts, range(len(self.texts)), strict=True))
        if len(self.ids) < len(self.texts):
            twice = next(text for id_, text in enumerate(self.texts) if self.ids[text] != id_)
            raise self.damaged("tokens", f"has {twice[:100]!r} twice")
        self.kinds: list[int] = self.per_token("token_type", NORMAL, int)
        self.roles = self._read_roles()
        """Ids by such names as "bos"."""
        self.end_ids = self._find_ends()
        self._drop_padding()

    def value(self, key: str, default: _Value) -> _Value:
        found = self._metadata.get(PREFIX + key, default)
        if type(found) is not type(default):
            raise self.damaged(key, f"is not of the type {type(default).__name__}")
        return found

    def array(self, key: str, *types: type, is_required: bool = True) -> list[Any]:
        found = self._metadata.get(PREFIX + key, None if is_required else [])
        if not isinstance(found, list) or not set(map(type, found)) <= set(types):
            raise self.damaged(key, f"is missing, or is not an array of {types[0].__name__}")
        return found

    def per_token(self, key: str, default: float, *types: type) -> list[Any]:
        """Return a copy of an array that has a value for each token."""
        if PREFIX + key not in self._metadata:
            return [default] * len(self.texts)
        found = self.array(key, *types)
        if len(found) < len(self.texts):
            raise self.damaged(key, f"has {len(found):,} values for {len(self.texts):,} tokens")
        return found[: len(self.texts)]

    def required_id(self, role: str) -> int:
        if role not in self.roles:
            raise self.damaged(f"{_ROLE_KEYS[role][0]}_token_id", "is needed, but names no token")
        return self.roles[role]

    def damaged(self, key: str, problem: str) -> ModelError:
        return damaged(self.path, f"{PREFIX}{key} {problem}")

    def unsupported(self, what: str) -> UnsupportedError:
        return unsupported(self.path, what)

    def _read_texts(self) -> list[str]:
        texts = self.array("tokens", str)
        if not 0 < len(texts) <= MOST_TOKENS:
            raise self.damaged("tokens", f"has {len(texts):,} tokens, not 1 to {MOST_TOKENS:,}")
        lengths = list(map(len, texts))
        if max(lengths) > MOST_TOKEN_CHARACTERS or sum(lengths) > MOST_CHARACTERS:
            raise self.damaged(
                "tokens",
                f"has over {MOST_TOKEN_CHARACTERS:,} characters in one token, or over "
                f"{MOST_CHARACTERS:,} in all",
            )
        return [text or f"[EMPTY_{id_}]" for id_, text in enumerate(texts)]

    def _read_roles(self) -> dict[str, int]:
        valid = range(len(self.texts))
        roles = {
            role: id_ for role, id_ in _DEFAULT_IDS.get(self.model, {}).items() if id_ in valid
        }
        # llama.cpp's default for byte-level BPE suits Falcon. Elsewhere that token is a comma.
        if self.model == "gpt2" and self.kinds[_FALCON_END_ID : _FALCON_END_ID + 1] == [CONTROL]:
            roles = {"bos": _FALCON_END_ID, "eos": _FALCON_END_ID}
        # Its default for Unigram suits T5. In XLM-R that token ends the text.
        if self.model == "t5" and UNKNOWN in self.kinds:
            roles["unk"] = self.kinds.index(UNKNOWN)
        for role, keys in _ROLE_KEYS.items():
            for key in keys:
                # Published files say "none" with an id that is out of range.
                if (id_ := self.value(f"{key}_token_id", -1)) in valid:
                    roles[role] = id_
        for role, spellings in _ROLE_SPELLINGS.items():
            if role not in roles and (found := self._spelt(spellings)):
                roles[role] = found[0]
                self.kinds[found[0]] = CONTROL
        return roles

    def _find_ends(self) -> list[int]:
        """Return the ids that end generation, and correct the types of the tokens concerned."""
        spelt = self._spelt(_END_SPELLINGS)
        for id_ in spelt:
            self.kinds[id_] = CONTROL
        for id_ in self._spelt(_HARMONY_MARKERS):
            self.kinds[id_] = USER_DEFINED
        ids = [*spelt, *(self.roles[role] for role in _END_ROLES if role in self.roles)]
        ends = {self.texts[id_]: id_ for id_ in ids}
        # In gpt-oss and Solar Open, this ends one message of a turn.
        has_calls = ends.keys() & {"<|call|>", "<|calls|>"}
        if "<|end|>" in ends and has_calls and ends.keys() & {"<|return|>", "<|flush|>"}:
            self.kinds[ends.pop("<|end|>")] = USER_DEFINED
        # In Gemma 4, PLaMo and Beam, this is an HTML tag.
        is_beam = '<rfl:parameter name="' in self.ids
        if "</s>" in ends and (is_beam or ends.keys() & {"<|tool_response>", "<|plamo:eos|>"}):
            self.kinds[ends.pop("</s>")] = NORMAL
        return sorted(ends.values())

    def _drop_padding(self) -> None:
        """Forget the made-up tokens that fill the embedding's last rows, so they spell nothing."""
        last_needed = max(self.roles.values(), default=0)
        while len(self.texts) - 1 > last_needed and self.kinds[-1] == UNUSED:
            self.kinds.pop()
            del self.ids[self.texts.pop()]

    def _spelt(self, spellings: str) -> list[int]:
        return [self.ids[text] for text in spellings.split() if text in self.ids]


def unsupported(path: Path, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path} has {what}, so Bedplate cannot be sure of its token ids. Use a newer conversion "
        "of the model, or its original checkpoint."
    )
