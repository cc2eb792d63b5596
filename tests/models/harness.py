"""Models driven by hand on the reference ops, and small edits to checkpoints."""

import itertools
import json

import torch
from safetensors.torch import load_file, save_file

from bedplate.builtin.models import BUILTIN_MODELS
from bedplate.checkpoint.describe import describe_model
from bedplate.checkpoint.loader import Loader, fill_weights
from bedplate.checkpoint.plain import PlainCheckpoint
from bedplate.plugin import Config, Settings, Step, Weight
from bedplate.reference.cache import ReferenceCache
from bedplate.reference.ops import ReferenceOps

TOKEN_IDS = torch.randint(300, (100,), generator=torch.Generator().manual_seed(0)).tolist()

TOLERANCE = 2e-4
"""For float32 logits that reach about 6."""


def ignore(*_):
    pass


def load(folder, *, dtype="float32", ops=None, progress=ignore, models=BUILTIN_MODELS, **settings):
    checkpoint = PlainCheckpoint(folder)
    model_class, spec = describe_model(checkpoint, models)
    config = Config(model=spec, settings=Settings(dtype=dtype, **settings))
    ops = ops or ReferenceOps("cpu", config)
    weights = {spec.name: Weight(spec=spec, data=None) for spec in model_class.weight_specs(config)}
    pack = Loader(checkpoint, model_class, config, ops, progress)
    fill_weights(weights, pack, ops, progress)
    return model_class(config, weights, ops)


def run(model, token_ids=TOKEN_IDS, chunk_sizes=None):
    """Return every token's logits, feeding the tokens in chunks of these sizes, over and over."""
    num_blocks = -(-len(token_ids) // model.config.settings.block_size)
    cache = ReferenceCache(model.config, "cpu", num_blocks)
    sizes = itertools.cycle(chunk_sizes or [len(token_ids)])
    logits, done = [], 0
    while chunk := token_ids[done : done + next(sizes)]:
        step = Step(
            token_ids=chunk,
            query_lens=[len(chunk)],
            cached_lens=[done],
            block_tables=[range(num_blocks)[::-1]],
            rows=range(len(chunk)),
            state_slots=[0],
        )
        logits.append(model.forward(model.ops.prepare(step, cache), cache))
        done += len(chunk)
    return torch.cat(logits).float()


def distance(first, second):
    return (first - second).abs().max().item()


def edit_config(folder, *removed, **changes):
    path = folder / "config.json"
    raw = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(raw | changes))


def edit_tensors(folder, edit):
    """Call `edit` on the checkpoint's dict of tensors, and save what it leaves."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, metadata={"format": "pt"})
