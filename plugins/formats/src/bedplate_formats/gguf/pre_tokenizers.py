"""The rules that each name in `tokenizer.ggml.pre` stands for, for byte-level BPE.

A file holds only the name. The patterns, in Oniguruma's syntax, split text as llama.cpp does.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """How a text is split into words, and the settings that come with that."""

    patterns: tuple[str, ...]
    """Each splits the pieces that the one before left, into matches and what lies between."""
    ignores_merges: bool = False
    """Whether a word that is a token is taken whole."""
    adds_bos: bool = False
    """The default of `tokenizer.ggml.add_bos_token`."""


_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THREE_DIGITS = "[0-9]{3}"


def _gpt4(word: str = r"\p{L}+", number: str = _DIGITS, signs: str = _SIGNS) -> str:
    return "|".join((_CONTRACTION, _LEAD + word, number, signs, _SPACES))


def _gpt4o(ending: str, number: str) -> str:
    # llama.cpp knows the case of ASCII letters only.
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = (f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}")
    return "|".join((*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4O = _gpt4o(f"{_CONTRACTION}?", _DIGITS)
_QWEN2 = _gpt4(number=_DIGIT)
_QWEN35 = _gpt4(r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_BLOOM = r" ?[^(\s|.,!?" "\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HAN = (
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef"
    "\U0002f800-\U0002fa1f"
)
_KIMI = "|".join(
    (f"[{_HAN}]+", rf"{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_CONTRACTION}?", _DIGITS, _SIGNS, _SPACES)
)
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff" r"&&\S]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    r"\s?[!-/:-~" "\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"(?<!\s)\s+\z",
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

_NAMES = {
    PreTokenizer((_GPT2,)): (
        "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum "
        "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code"
    ),
    PreTokenizer((_DIGIT, _GPT2)): (
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2"
    ),
    PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS)): "falcon",
    PreTokenizer((_gpt4(),), ignores_merges=True, adds_bos=True): (
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 midm-2.0 jina-v5-nano"
    ),
    PreTokenizer((_gpt4(),), ignores_merges=True): "glm4 glm5",
    PreTokenizer((_gpt4(),)): "dbrx smaug-bpe chatglm-bpe",
    PreTokenizer((_DIGITS, _gpt4(number=r"\p{N}+")), ignores_merges=True): "minicpm5",
    PreTokenizer((_QWEN2,)): (
        "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 "
        "domyn-edge bailingmoe bailingmoe2 llada-moe"
    ),
    PreTokenizer((_QWEN35,)): "qwen35",
    PreTokenizer((r"[^\n]+|\n+", _QWEN2)): "laguna",
    PreTokenizer((_gpt4(number=_DIGIT, signs=r" ?[^\s\p{L}\p{N}]+"),)): "seed-coder",
    PreTokenizer((_GPT4O,)): "gpt-4o llama4 minimax-m2 kanana2 talkie",
    PreTokenizer((_GPT4O,), ignores_merges=True): "granite-embed-multi-97m inkling2",
    PreTokenizer((_gpt4o("", _DIGIT),), ignores_merges=True, adds_bos=True): "tekken pixtral",
    PreTokenizer((_KIMI,)): "kimi-k2",
    PreTokenizer(_DEEPSEEK_LLM): "deepseek-llm",
    PreTokenizer(_DEEPSEEK_CODER): "deepseek-coder",
    PreTokenizer(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense hy_v4 joyai-llm",
    PreTokenizer((_BLOOM,)): "bloom poro-chat gpt3-finnish",
    PreTokenizer((_BLOOM, _DIGIT)): "viking",
}
PRE_TOKENIZERS = {name: rules for rules, names in _NAMES.items() for name in names.split()}
