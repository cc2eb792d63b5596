"""Mutates the tutorials' plugins mechanically, and counts how many mutants the kit rejects.

    PYTHONPATH=tests python -m conformance.mutation [--sample N]

A mutant counts if it changes what a user gets: on checkpoints that transformers made, and that the
kit has never seen, an answer differs from the unchanged plugin's, or a call fails.
"""

import argparse
import ast
import copy
import os
import random
import re
import signal
import sys
import tempfile
import warnings
from collections import Counter
from importlib import invalidate_caches
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[2] / "docs"
PLUGINS = {
    "slate": ("tutorial.md", "bedplate_slate.hooks"),
    "flint": ("runtime.md", "bedplate_flint.hooks"),
}
LEAST_SHARE = 0.95
TIME_LIMIT_S = 120
SWAPS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult,
    ast.LtE: ast.Lt,
    ast.GtE: ast.Gt,
    ast.NotIn: ast.In,
    ast.In: ast.NotIn,
    ast.Is: ast.IsNot,
    ast.And: ast.Or,
    ast.Or: ast.And,
}
# What a runner might assume, in place of reading it from the model.
ASSUMED = {"norm_eps": 1e-6, "eps": 1e-6, "scale": 0.125, "head_size": 64, "num_kv_heads": 2}


class Mutant(NamedTuple):
    plugin: str
    files: dict
    change: str


def read_sources(plugin):
    """Return the tutorial's Python files as they are at its end."""
    files, page = {}, (DOCS / PLUGINS[plugin][0]).read_text("utf-8")
    blocks = re.findall(r"(?s)(Save as|Add to) `([^`]+\.py)`:\n\n```python\n(.*?)```", page)
    for verb, path, body in blocks:
        files[path] = (files[path] if verb == "Add to" else "") + body
    return files


def variants(node):
    """Yield nodes that a slip could have put in this one's place."""
    match node:
        case ast.BinOp() | ast.AugAssign() | ast.BoolOp():
            if swap := SWAPS.get(type(node.op)):
                yield type(node)(**{**vars(node), "op": swap()})
            if isinstance(node, ast.BinOp):
                yield from (node.left, node.right)
        case ast.Compare(ops=[op]) if type(op) in SWAPS:
            yield ast.Compare(node.left, [SWAPS[type(op)]()], node.comparators)
        case ast.UnaryOp():
            yield node.operand
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.Expr(value=ast.Call()) | ast.Delete() | ast.Assign(targets=[ast.Subscript()]):
            yield ast.Pass()
        case ast.Call(args=[only], keywords=[]) if isinstance(node.func, ast.Name):
            yield only
        case ast.Attribute(attr=name, ctx=ast.Load()) | ast.Name(id=name, ctx=ast.Load()):
            if name in ASSUMED:
                yield ast.Constant(ASSUMED[name])
            if name in ("positions", "cached", "count", "slots", "block", "tokens"):
                yield ast.BinOp(node, ast.Add(), ast.Constant(1))


def mutants(plugin):
    files = read_sources(plugin)
    for path, source in files.items():
        tree = ast.parse(source)
        for index, node in enumerate(ast.walk(tree)):
            for variant in variants(node):
                mutated = copy.deepcopy(tree)
                target = list(ast.walk(mutated))[index]

                class Replace(ast.NodeTransformer):
                    def visit(self, each, target=target, variant=variant):
                        return variant if each is target else self.generic_visit(each)

                text = ast.unparse(ast.fix_missing_locations(Replace().visit(mutated)))
                change = f"{path}:{node.lineno}: {ast.unparse(node)} -> {ast.unparse(variant)}"
                yield Mutant(plugin, {**files, path: text}, change)


def install(plugin, files, folder):
    for path, source in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(source)
    info = folder / f"bedplate_{plugin}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: bedplate-{plugin}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[bedplate.devices]\n{plugin} = {PLUGINS[plugin][1]}\n")
    sys.path.insert(0, str(folder))
    invalidate_caches()


def use(plugin, checkpoints):
    """Return the log probabilities that a user gets, through batches, a sleep and a swap."""
    import numpy as np

    from bedplate import Engine, SamplingParams

    draws = random.Random(1)
    stem = [draws.randrange(3, 300) for _ in range(40)]
    prompts = [stem, [*stem[:35], 9], stem[::-1][:17], [5], stem[3:30]]
    params = [
        SamplingParams(max_tokens=5 + 3 * n, temperature=0, ignore_eos=True, logprobs=5)
        for n in range(len(prompts))
    ]
    limits = {"max_model_len": 64, "max_num_batched_tokens": 24, "max_num_seqs": 4}
    found = []
    with Engine(checkpoints[0], device=plugin, kv_cache_memory_bytes="4MiB", **limits) as engine:
        for action in (engine.memory, lambda: (engine.sleep(), engine.wake()), None):
            action() if action else engine.load(checkpoints[1])
            outputs = engine.generate(prompts, params)
            found += [x for each in outputs for entry in each.logprobs for x in entry.top.values()]
    return np.array(found)


def first_failure(plugin, folder):
    """Return the first check that fails. Those that need a process of their own are left out."""
    from bedplate_testing.kit.catalog import CHECKS
    from bedplate_testing.kit.lab import Lab
    from bedplate_testing.kit.target import Target
    from bedplate_testing.kit.verdict import run_check

    lab = Lab(Target(device=plugin), folder)
    try:
        lab.open()
    except Exception:
        return "start"
    checks = [check for check in CHECKS.values() if check.name != "probe" and not check.is_alone]
    return next((check.name for check in checks if run_check(check, lab).failure), "")


def forked(function, plugin, files):
    """Return the text that `function` gives with these files installed, or None if it fails."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if (pid := os.fork()) == 0:
            try:
                signal.alarm(TIME_LIMIT_S)
                warnings.simplefilter("ignore")
                install(plugin, files, folder)
                (folder / "result").write_text(function(plugin, folder))
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        return (folder / "result").read_text() if (folder / "result").exists() else None


def score(chosen, checkpoints):
    """Print each survivor, and return the counts of how the mutants ended."""
    import numpy as np

    def answers(plugin, files):
        text = forked(lambda name, _: " ".join(map(str, use(name, checkpoints))), plugin, files)
        return None if text is None else np.array(text.split(), float)

    truth = {plugin: answers(plugin, read_sources(plugin)) for plugin in PLUGINS}
    for plugin, expected in truth.items():
        assert expected is not None, f"{plugin} fails unchanged"
        assert forked(first_failure, plugin, read_sources(plugin)) == "", f"the kit fails {plugin}"
    counts = Counter()
    for plugin, files, change in chosen:
        found, expected = answers(plugin, files), truth[plugin]
        if found is not None and np.allclose(found, expected, rtol=0, atol=1e-4):
            counts["no change"] += 1
            continue
        kind = "fails" if found is None else "wrong"
        # A run of the kit that dies or hangs gives no verdict, and gets no credit.
        if not forked(first_failure, plugin, files):
            print(f"Survived ({kind}): {change}", flush=True)
            counts[f"{kind}, survived"] += 1
        else:
            counts[f"{kind}, caught"] += 1
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sample", type=int, help="Try only this many, chosen with a fixed seed.")
    options = parser.parse_args()
    # Thread pools do not survive a fork.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import bedplate.engine.engine
    import bedplate.worker.loaded_model  # noqa: F401 (once, and not in every fork)
    from support.checkpoints import make_checkpoint

    chosen = [mutant for plugin in PLUGINS for mutant in mutants(plugin)]
    chosen = random.Random(0).sample(chosen, options.sample) if options.sample else chosen
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 3}
        checkpoints = [
            make_checkpoint(Path(folder, "a"), tokenizer=False, rms_norm_eps=1e-3),
            make_checkpoint(Path(folder, "b"), "qwen2", tokenizer=False, **sizes),
        ]
        counts = score(chosen, checkpoints)
    caught = counts["fails, caught"] + counts["wrong, caught"]
    changing = len(chosen) - counts["no change"]
    print(f"{len(chosen)} mutants: {dict(sorted(counts.items()))}")
    print(f"The kit caught {caught} of the {changing} that change a result.")
    # Those that only give wrong numbers are the hard ones, so they are judged by themselves too.
    wrong = counts["wrong, caught"] + counts["wrong, survived"]
    sys.exit(caught < LEAST_SHARE * changing or counts["wrong, caught"] < LEAST_SHARE * wrong)


if __name__ == "__main__":
    main()
