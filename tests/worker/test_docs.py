"""The reference pages name what exists, and their examples run."""

import inspect
import json
import re
import tomllib
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import save_file
from torch.nn import functional

from bedplate import Engine, SamplingParams
from bedplate.builtin.models import BUILTIN_MODELS
from bedplate.hooks.loader import GROUPS, HOOK_NAMES
from bedplate.plugin import FEATURES, Ops, hookspecs
from support.reference_device import ReferenceDevice

DOCS = Path(__file__).parents[2] / "docs"
HOOKS, MODELS = ((DOCS / name).read_text(encoding="utf-8") for name in ("hooks.md", "models.md"))


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page)


def examples(page, *names):
    """Return each of the page's Python examples as a module."""
    modules = [ModuleType(name) for name in names]
    for module, source in zip(modules, blocks(page, "python"), strict=True):
        exec(source, vars(module))
    return modules


def test_every_hook_has_a_section_with_its_arguments_and_the_order_is_given():
    expected = [
        (name, ", ".join(inspect.signature(getattr(hookspecs, name)).parameters))
        for name in HOOK_NAMES
    ]
    assert sorted(re.findall(r"### `(\w+)`\n\n`\((.*?)\) ->", HOOKS)) == sorted(expected)
    order = re.search(r"(?s)in this order: (.*?) in the worker's", HOOKS)[1]
    assert [f"bedplate_{name}" for name in re.findall(r"`(\w+)`", order)] == list(HOOK_NAMES[:-2])


def test_every_group_op_and_family_is_named():
    ops = [name for name in vars(Ops) if not name.startswith("_")]
    assert [name for name in [*GROUPS.values(), *ops, *FEATURES] if f"`{name}`" not in HOOKS] == []
    assert [name for name in BUILTIN_MODELS if f"`{name}`" not in MODELS] == []


def test_the_example_device_and_add_on_run(checkpoint):
    (project,) = (tomllib.loads(block)["project"] for block in blocks(HOOKS, "toml"))
    (name,) = project["entry-points"][GROUPS["device"]]
    toy, counter = examples(HOOKS, name, "counter")
    settings = {"device": "toy", "options": {"toy.memory_mib": 128}, "memory_utilization": 0.5}
    with Engine(checkpoint, plugins=[toy, counter], **settings) as engine:
        engine.generate([[5, 6, 7, 8]], SamplingParams(max_tokens=3, ignore_eos=True))
        assert engine.plan.cache_bytes == 32 << 20
    assert counter.tokens_per_step == [4, 1, 1]


def test_the_example_model_computes_what_it_should(tmp_path):
    generator = torch.Generator().manual_seed(0)
    shapes = {"tokens.weight": (50, 16), "qkv.weight": (48, 16), "norm.weight": (16,)}
    tensors = {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"hidden_size": 16, "vocab_size": 50, "max_position_embeddings": 32}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "attender"}))
    token_ids = list(range(20))

    table, qkv, norm = tensors.values()
    hidden = table[token_ids]
    heads = (hidden @ qkv.T)[None].chunk(3, dim=-1)
    hidden = hidden + functional.scaled_dot_product_attention(*heads, is_causal=True)[0]
    expected = functional.rms_norm(hidden, [16], norm, eps=1e-6) @ table.T
    _, attender = examples(MODELS, "arcee", "attender")
    with Engine(tmp_path, plugins=[ReferenceDevice(), attender]) as engine:
        torch.testing.assert_close(engine.logits(token_ids), expected)
