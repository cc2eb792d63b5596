"""An add-on that a test steers through files: it scripts answers, and holds or breaks work."""

import os
import time
from pathlib import Path

import numpy as np

from bedplate.plugin import Manifest, Runner, hookimpl

manifest = Manifest(contract=1)


def _file(name):
    return Path(os.environ["PUPPET_FOLDER"], name)


class Steered(Runner):
    def run(self, step):
        while _file("hold").exists():
            _file("held").touch()
            time.sleep(0.005)
        if _file("crash").exists():
            raise RuntimeError("the card fell out")
        return self.inner.run(step)


@hookimpl
def bedplate_wrap_graph(runner):
    return Steered(runner)


@hookimpl
def bedplate_logits_processor(params, sequence):
    if "slow" in (wanted := str(params.extra)):  # It stands for a grammar that takes its time.
        _file(f"compiling-{hash(wanted)}").touch()
        while _file("slow").exists():
            time.sleep(0.005)
    script = _file(f"script-{params.seed}")
    if not script.exists():
        return None
    text = script.read_text(encoding="utf-8")
    tokens = [*sequence.tokenizer.encode(text).ids, min(sequence.end_token_ids)]

    def recite(generated, logits):
        logits[np.arange(len(logits)) != tokens[len(generated)]] = -np.inf

    return recite
