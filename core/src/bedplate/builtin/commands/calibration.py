"""The text on which `bedplate save` calibrates: the user's, or some that the model writes."""

from __future__ import annotations

from itertools import cycle, islice
from pathlib import Path

from bedplate import Engine, RequestError, SamplingParams
from bedplate.plugin import Progress

_NUM_TEXTS, _TOKENS_EACH = 32, 512
_MOST_CHARACTERS = 1_000_000
_TASK = "Writing text to calibrate on"
_OPENINGS = (
    "It was nearly dark when",
    "Abstract. We study",
    "import argparse\nimport json\n",
    "The town lies on",
    "Dear colleagues,",
    "Theorem 1. Let",
    "The government said on Tuesday that",
    "#include <stdio.h>\n",
    "Step 1: Before you begin,",
    "“I never said that,” she",
    "In the nineteenth century,",
    "Die Geschichte der",
    "When a program starts, the operating system",
    "Patients with",
    "El problema principal es",
    "我们首先需要",
)
_REQUESTS = (
    "Write a short story.",
    "Teach me something from physics.",
    "Write a JavaScript class of your choice, with tests.",
    "Make up a word problem, and solve it step by step.",
    "Plan a week's journey, with a table of the costs.",
    "Invent a customer's record as JSON, and the SQL that stores it.",
    "Argue both sides of a question of ethics.",
    "Explique-moi une recette que tu aimes.",
)


def read_text(path: Path) -> str:
    """Return the start of a file."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Name a text file.") from error
    except UnicodeError as error:
        raise RequestError(f"{path} is not UTF-8 text. Save it as that.") from error
    if not text.strip():
        raise RequestError(f"{path} has no text. Use --calibrate, and the model writes some.")
    return text


def calibration_texts(
    engine: Engine, text: str | None, progress: Progress | None
) -> list[list[int]]:
    """Return the token ids of pieces from all over `text` or, without it, of the model's own."""
    if engine.plan.config.settings.quantization not in ("int4", "int6"):
        raise RequestError("Calibration needs --quantization int4 or int6.")
    size = min(_TOKENS_EACH, engine.plan.max_model_len - 1)
    if text is None:
        return _write_texts(engine, size, progress or (lambda *_: None))
    start, ids = engine.tokenize("")[:1], engine.tokenize(text, add_special_tokens=False)
    stride = max(size, len(ids) // _NUM_TEXTS)
    return [(start + ids[n : n + size])[:size] for n in range(0, len(ids), stride)][:_NUM_TEXTS]


def _write_texts(engine: Engine, size: int, progress: Progress) -> list[list[int]]:
    """Sample varied texts, the same ones every time."""
    kinds = [engine.tokenize(opening) for opening in _OPENINGS]
    if engine.has_chat_template and size == _TOKENS_EACH:  # Its template needs room.
        kinds += (engine.chat_prompt([{"role": "user", "content": each}]) for each in _REQUESTS)
    texts = [list(prompt[: size // 2]) for prompt in islice(cycle(kinds), _NUM_TEXTS)]
    num_rounds = 4  # only so that there is progress to show
    for done in range(num_rounds):
        progress(_TASK, done, num_rounds)
        params = [
            SamplingParams(
                max_tokens=max(1, (size - len(text)) // (num_rounds - done)),
                temperature=1,
                seed=done * _NUM_TEXTS + number,
                ignore_eos=True,
            )
            for number, text in enumerate(texts)
        ]
        for text, output in zip(texts, engine.generate(texts, params), strict=True):
            text += output.token_ids
    return texts
