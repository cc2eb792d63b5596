"""`tokenizer_config.json` and the older files that complete it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from bedplate.modeling import Fields, read_json

FILE = "tokenizer_config.json"

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# The class that transformers takes where the checkpoint names none.
_USUAL_CLASSES = {
    "bert": "Bert",
    "gpt2": "GPT2",
    "qwen3": "Qwen2",
    "qwen3_moe": "Qwen2",
    "qwen3_5_text": "Qwen3_5",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
}
# The class that transformers takes whatever the checkpoint names. "" reads tokenizer.json as it is.
_FORCED_CLASSES = {
    **dict.fromkeys(
        (
            *("beam", "bigbird_pegasus", "ernie4_5", "ernie4_5_moe", "flex_olmo", "fuyu", "glm"),
            *("glm4", "glm4_moe", "glm4_moe_lite", "got_ocr2", "gpt_bigcode", "granite"),
            *("granitemoe", "granitemoehybrid", "granitemoeshared", "hyperclovax", "internlm3"),
            *("iquestcoder", "jamba", "kimi_linear", "mimo_v2_flash", "minicpm3", "minimax_m2"),
            *("ministral", "ministral3", "mistral", "mistral3", "mixtral", "modernbert"),
            *("modernbert-decoder", "nemotron", "olmo2", "olmo3", "olmo_hybrid", "persimmon"),
            *("phi3", "phimoe", "stablelm", "xlm-roberta-xl"),
        ),
        "",
    ),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5"),
    "qwen2": "Qwen2",
}

_END_OF_TEXT = "<|endoftext|>"
_SENTENCE = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA = _SENTENCE | {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
_QWEN = dict.fromkeys(("eos", "unk", "pad"), _END_OF_TEXT)
_DEFAULT_TOKENS = {
    "Bert": {name: f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
    "GPT2": dict.fromkeys(("bos", "eos", "unk"), _END_OF_TEXT),
    "Llama": _SENTENCE,
    "Qwen2": _QWEN,
    "Qwen3_5": _QWEN,
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
}


class TokenizerConfig:
    """A tokenizer's class, settings and declared tokens."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        raw = _read_optional(folder / FILE)
        # As in transformers, the older files count only beside an old config.
        self._is_old = "added_tokens_decoder" not in raw
        if self._is_old:
            raw |= _read_optional(folder / "special_tokens_map.json")
        self.fields = Fields(raw, file=FILE)
        model = Fields(_read_optional(folder / "config.json"))
        model_type = model.text("model_type", "")
        named = self.fields.text("tokenizer_class", model.text("tokenizer_class", ""))
        named = named.removesuffix("Fast").removesuffix("Tokenizer")
        self.kind = _FORCED_CLASSES.get(model_type, named or _USUAL_CLASSES.get(model_type, ""))
        """transformers' class, without "Tokenizer" in its name."""
        self.declared_kind = named

    def stated_tokens(self) -> dict[str, str]:
        """Return the spellings that the files give for such names as `eos_token`."""
        extra = self.fields.raw.get("extra_special_tokens")
        named = {name: token for name, token in self.fields.raw.items() if name.endswith("_token")}
        spellings = {
            name: _spelling(token)
            for name, token in (named | (extra if isinstance(extra, dict) else {})).items()
        }
        return {name: text for name, text in spellings.items() if text}

    def default_tokens(self) -> dict[str, str]:
        """Return the class's spellings for the names that the files leave out."""
        usual = {f"{name}_token": text for name, text in _DEFAULT_TOKENS.get(self.kind, {}).items()}
        return {name: text for name, text in usual.items() if name not in self.fields.raw}

    def special_tokens(self) -> Iterator[AddedToken]:
        """Yield the named tokens, then the unnamed special ones."""
        raw = self.fields.raw
        named = [raw.get(name, text) for name, text in self.stated_tokens().items()]
        listed = raw.get("extra_special_tokens")
        if not listed or isinstance(listed, dict):  # A dict's tokens are among the named.
            listed = raw.get("additional_special_tokens")
        for token in named + (listed if isinstance(listed, list) else []):
            flags = token if isinstance(token, dict) else {"content": token}
            yield _added_token({**flags, "special": True})

    def added_tokens(self) -> list[AddedToken]:
        """Return the tokens that are declared with an id, in the order of their ids."""
        if not self._is_old:
            declared = self.fields.raw["added_tokens_decoder"] or {}
            return [_added_token(declared[id_]) for id_ in sorted(declared, key=int)]
        ids = _read_optional(self._folder / "added_tokens.json")
        special = {token.content for token in self.special_tokens()}
        return [
            AddedToken(text, special=text in special, normalized=text not in special)
            for text in sorted(ids, key=ids.__getitem__)
        ]


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _spelling(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _added_token(token: dict[str, Any]) -> AddedToken:
    return AddedToken(token["content"], **{key: token[key] for key in _TOKEN_FLAGS if key in token})
