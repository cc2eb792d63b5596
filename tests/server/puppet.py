"""An add-on that a test steers through files: it scripts answers, and holds or breaks work."""

import json
import os
import re
import time
from pathlib import Path

from bedplate.plugin import VERSION_1_FEATURES, Manifest, Runner, hookimpl
from support.scripted import Script

manifest = Manifest(contract=1, features=VERSION_1_FEATURES | {"adapters", "images"})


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
    while _file("compile").exists():
        _file("compiling").touch()
        time.sleep(0.005)
    return Steered(runner)


@hookimpl
def bedplate_logits_processor(params, sequence):
    wanted = f"{params.extra} {sequence.reply.tools if sequence.reply else ''}"
    if "slow" in wanted:  # It stands for a grammar that takes its time.
        _file(f"compiling-{hash(wanted)}").touch()
        while _file("slow").exists():
            time.sleep(0.005)
    script = _file(f"script-{params.seed}")
    text = script.read_text(encoding="utf-8") if script.exists() else _next_turn(sequence)
    scripted = params.model_copy(update={"extra": {"script": text}})
    return Script().bedplate_logits_processor(scripted, sequence)


def _next_turn(sequence):
    """Return the reply of the dialogue whose key is in the prompt, and record the prompt."""
    if not _file("dialogues").exists():
        return None
    prompt = sequence.tokenizer.decode(list(sequence.prompt_token_ids), skip_special_tokens=False)
    keys = re.findall(r"cue\d{6}", prompt)
    if not keys:
        return None
    with _file(f"dialogues/{keys[-1]}.prompts").open("a") as prompts:
        print(json.dumps(prompt), file=prompts)
    replies = json.loads(_file(f"dialogues/{keys[-1]}").read_text())
    return replies[min(keys.count(keys[-1]), len(replies)) - 1]
