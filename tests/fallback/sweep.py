"""Runs every causal architecture of transformers through the fallback, and writes the docs' table.

PYTHONPATH=tests python -m fallback.sweep [--write] [MODEL_TYPE ...]
"""

import argparse
import gc
import re
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
import transformers

import bedplate
from bedplate.plugin import Manifest, hookimpl
from fallback.architectures import MODEL_TYPES, make_architecture, plain_logits
from support.checkpoints import VOCAB_SIZE
from support.oracle import mean_kl

MOST_KL = 1e-4
WAYS = ("traced", "paged", "stateful", "recomputed")
DOCS = Path(__file__).parents[2] / "docs" / "transformers.md"

_DRAWS = torch.Generator().manual_seed(0)
TEXTS = [torch.randint(3, VOCAB_SIZE, (count,), generator=_DRAWS).tolist() for count in (90, 53)]
_PROMPT_LENGTHS = (71, 27)
_LABELS = {
    **{way: f"Matches, `{way}`" for way in WAYS},
    "refused": "Refused",
    "wrong": "Wrong",
    "unrunnable": "transformers does not run the tiny model",
}


class Outcome(NamedTuple):
    """How one architecture fared."""

    verdict: str
    """One of `WAYS` if it matches; or else refused, wrong or unrunnable."""
    detail: str = ""
    divergence: float = 0


class Dictation:
    """A plugin that makes each request continue its text, and keeps the logits on the way."""

    manifest = Manifest(contract=1, name="dictation")

    def __init__(self):
        self.logits = {}

    @hookimpl
    def bedplate_logits_processor(self, sequence):
        prompt = list(sequence.prompt_token_ids)
        number, text = next((n, x) for n, x in enumerate(TEXTS) if x[: len(prompt)] == prompt)
        rows = self.logits[number] = []

        def dictate(generated, logits):
            rows.append(logits.copy())
            logits[text[len(prompt) + len(generated)]] = 1e9

        return dictate


def start_engine(folder, *plugins, way="auto", **settings):
    """Return an engine that goes through the fallback, in chunks of 13 tokens."""
    settings = {"dtype": "float32", "max_num_batched_tokens": 13, "block_size": 16} | settings
    options = {"transformers.force": True, "transformers.way": way}
    return bedplate.Engine(folder, plugins=plugins, options=options, **settings)


def way_of(engine):
    return engine.plan.facts["through transformers"].partition(":")[0]


def worst_divergence(engine, dictation, expected):
    """Decode both texts in one batch, then score one. Return the highest mean KL divergence."""
    pairs = list(zip(TEXTS, _PROMPT_LENGTHS, strict=True))
    params = [
        bedplate.SamplingParams(temperature=0, max_tokens=len(text) - length, ignore_eos=True)
        for text, length in pairs
    ]
    engine.generate([text[:length] for text, length in pairs], params)
    divergences = [
        mean_kl(expected[n][length - 1 : -1], torch.from_numpy(np.stack(dictation.logits[n])))
        for n, length in enumerate(_PROMPT_LENGTHS)
    ]
    return float(np.max([*divergences, mean_kl(expected[0], engine.logits(TEXTS[0]))]))


def judge(folder, expected):
    dictation = Dictation()
    try:
        engine = start_engine(folder, dictation)
    except bedplate.UnsupportedError as error:
        return Outcome("refused", str(error))
    with engine:
        divergence = worst_divergence(engine, dictation, expected)
        verdict = way_of(engine) if divergence <= MOST_KL else "wrong"
        return Outcome(verdict, engine.plan.facts.get("no faster, because", ""), divergence)


def try_architecture(model_type, folder):
    try:
        expected = plain_logits(make_architecture(folder, model_type), TEXTS)
    except Exception as error:
        return Outcome("unrunnable", " ".join(repr(error).split())[:200])
    try:
        return judge(folder, expected)
    except Exception as error:  # A failure that is no refusal is as bad as a wrong answer.
        return Outcome("wrong", repr(error))


def make_table(outcomes):
    names = defaultdict(list)
    for model_type, outcome in outcomes.items():
        names[outcome.verdict].append(f"`{model_type}`")
    matches = [each for each in outcomes.values() if each.verdict in WAYS]
    num_runnable = len(outcomes) - len(names["unrunnable"])
    worst = max((each.divergence for each in matches), default=0)
    rows = (
        f"| {label} | {len(names[verdict])} | {', '.join(names[verdict])} |\n"
        for verdict, label in _LABELS.items()
    )
    return (
        f"With transformers {transformers.__version__}, {len(matches)} of the {num_runnable} that "
        f"it runs match. The highest mean KL divergence among them is {worst:.0e}.\n\n"
        f"| Outcome | Count | `model_type` |\n|---|---|---|\n{''.join(rows)}"
    )


def write_table(table):
    marks = r"(?<=<!-- sweep -->\n).*(?=<!-- end of sweep -->)"
    text = DOCS.read_text(encoding="utf-8")
    DOCS.write_text(re.sub(marks, lambda _: table, text, flags=re.DOTALL), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--write", action="store_true", help=f"put the table in {DOCS.name}")
    options = parser.parse_args()
    if unknown := set(options.model_types) - set(MODEL_TYPES):
        parser.error(f"transformers has no causal model of the type {min(unknown)}")
    if options.write and options.model_types:
        parser.error("--write needs every model type")
    transformers.logging.set_verbosity_error()
    outcomes = {}
    for model_type in options.model_types or MODEL_TYPES:
        with TemporaryDirectory() as folder:
            outcome = outcomes[model_type] = try_architecture(model_type, Path(folder))
        print(f"{model_type}: {outcome.verdict}, {outcome.divergence:.0e}. {outcome.detail}")
        gc.freeze()  # Each engine collects garbage, which the imported models would slow.
    print(table := make_table(outcomes))
    if options.write:
        write_table(table)
    sys.exit(any(outcome.verdict == "wrong" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
