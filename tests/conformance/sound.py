"""A small device that keeps the contract, with a part of each kind for `broken` to spoil.

It lives on the host or, with `simulate`, on a simulated device. Decode steps are padded to a few
sizes and run from fixed input tensors, as a captured graph would be.
"""

import weakref
from dataclasses import replace

from bedplate.plugin import (
    ALL_LAYERS,
    PLAIN_LAYOUT,
    BudgetItem,
    Cache,
    Capabilities,
    Device,
    Manifest,
    MemoryBudget,
    MemoryReading,
    Ops,
    Options,
    Probe,
    Runner,
    SequenceShape,
    UnsupportedError,
    WarmUp,
    hookimpl,
)
from bedplate_testing.simulation import active_device, install_device

TOTAL_BYTES = 32 << 20
_held_bytes = {}


def allocate(shape, dtype, device):
    """Return zeros that `Card.memory` counts for as long as they live."""
    import torch

    tensor = torch.zeros(shape, dtype=getattr(torch, dtype), device=device.torch_device)
    _held_bytes[id(tensor)] = tensor.nbytes
    weakref.finalize(tensor, _held_bytes.pop, id(tensor))
    return tensor


class Card(Device):
    capabilities = Capabilities(
        dtypes=("float32", "bfloat16"),
        kv_cache_dtypes=("float32", "bfloat16"),
        quantizations=("int8",),
        layers=ALL_LAYERS,
    )

    def __init__(self, config):
        self.torch_device = "acme" if config.settings.simulate else "cpu"

    def used_bytes(self):
        return active_device().allocated_bytes if active_device() else sum(_held_bytes.values())

    def memory(self):
        used = self.used_bytes()
        return MemoryReading(
            total_bytes=TOTAL_BYTES, free_bytes=TOTAL_BYTES - used, used_bytes=used
        )


class Kernels(Ops):
    def __init__(self, fallback, config):
        super().__init__(fallback)
        self.config = config

    def pack(self, spec, tensor):
        if self.config.settings.quantization and spec.role == "linear":
            tensor = self.quantise(tensor.float())
        return super().pack(spec, tensor)

    def quantise(self, matrix):
        scales = matrix.abs().amax(dim=1, keepdim=True) / 127
        return (matrix / scales).round() * scales


class Blocks(Cache):
    def __init__(self, config, device, num_blocks):
        blocks, slots = (num_blocks + 1, config.settings.block_size), config.num_state_slots + 1
        state_dtype = config.settings.mamba_cache_dtype
        layers = [
            (
                *(
                    allocate((*blocks, *x), config.kv_cache_dtype, device)
                    for x in spec.token_shapes
                ),
                *(allocate((slots, *x), state_dtype, device) for x in spec.state_shapes),
            )
            for spec in config.model.layers
        ]
        super().__init__(
            config,
            layout=PLAIN_LAYOUT,
            num_blocks=num_blocks,
            size_bytes=sum(tensor.nbytes for layer in layers for tensor in layer),
            layers=layers,
        )

    def read_block(self, layer, block):
        return tuple(tensor[block].to("cpu", copy=True) for tensor in self.layers[layer])

    def write_block(self, layer, block, keys, values):
        for tensor, given in zip(self.layers[layer], (keys, values), strict=True):
            tensor[block].copy_(given)


class Graphs(Runner):
    def __init__(self, inner, config):
        super().__init__(inner)
        most = config.settings.max_num_seqs
        self.sizes = sorted({min(size, most) for size in (1, 2, 4, most)})
        self.width = config.max_blocks_per_seq
        self.cache = None
        self.captured = {}
        self.compiles = 0

    def run(self, step):
        count = len(step.query_lens)
        if not step.is_decode:
            return self.inner.run(step)
        size = next(size for size in self.sizes if size >= count)
        batch = self.model.ops.prepare(self.pad(step, size), self.cache)
        if size not in self.captured:
            self.capture(size, batch)
        self.refill(self.captured[size], batch)
        return self.model.forward(self.captured[size], self.cache).cpu()[list(step.rows)]

    def pad(self, step, size):
        extra, block = size - len(step.query_lens), self.padding_block(step)
        tables = [*step.block_tables, *[[]] * extra]
        return replace(
            step,
            token_ids=[*step.token_ids, *[0] * extra],
            query_lens=[1] * size,
            cached_lens=[*step.cached_lens, *[0] * extra],
            block_tables=[[*table, *[block] * (self.width - len(table))] for table in tables],
            rows=range(size),
            state_slots=[*step.state_slots, *[self.padding_slot()] * extra],
            adapter_slots=step.adapter_slots and [*step.adapter_slots, *[-1] * extra],
            rope_rows=step.rope_rows and [*step.rope_rows, *[0] * extra],
        )

    def padding_slot(self):
        return self.cache.scratch_slot

    def padding_block(self, step):
        return self.cache.scratch_block

    def capture(self, size, batch):
        self.captured[size] = batch
        self.compiles += 1
        if active_device():
            active_device().compiles += 1

    def refill(self, captured, batch):
        for fixed, new in zip(captured.tensors(), batch.tensors(), strict=True):
            fixed.copy_(new)

    def bind(self, cache):
        self.cache = cache
        super().bind(cache)

    def release(self, tags):
        self.cache, self.captured = None, {}
        super().release(tags)

    def counters(self):
        return {**super().counters(), "compiles": self.compiles}


class AcmeOptions(Options):
    only_head_size: int | None = None


class Acme:
    manifest = Manifest(contract=1, options=AcmeOptions, simulator=f"{__name__}:simulator")
    card, kernels, blocks, graphs = Card, Kernels, Blocks, Graphs

    def probe(self):
        return Probe(present=True, detail="a test's device", priority=-1)

    def adjust(self, config):
        allowed = config.options(AcmeOptions).only_head_size
        if allowed not in (None, getattr(config.model.layers[0], "head_size", allowed)):
            raise UnsupportedError(f"Device 'acme' has kernels only for heads of {allowed}.")

    def budget(self, config, device):
        spare = TOTAL_BYTES - int(TOTAL_BYTES * config.settings.memory_utilization)
        sizes = {"in use": device.memory().used_bytes, "spare": spare, "steps": TOTAL_BYTES // 2}
        items = tuple(BudgetItem(name=name, size_bytes=size) for name, size in sizes.items())
        return MemoryBudget(total_bytes=TOTAL_BYTES, items=items)

    def warm_up(self, graphs, run_step):
        for size in graphs.sizes:
            if size not in graphs.captured:
                run_step([SequenceShape(query_len=1)] * size)

    @hookimpl
    def bedplate_probe(self):
        return self.probe()

    @hookimpl
    def bedplate_adjust_config(self, config):
        return self.adjust(config)

    @hookimpl
    def bedplate_init_device(self, config):
        return self.card(config)

    @hookimpl
    def bedplate_ops(self, config, fallback):
        return self.kernels(fallback, config)

    @hookimpl
    def bedplate_wrap_graph(self, config, runner):
        return None if config.settings.enforce_eager else self.graphs(runner, config)

    @hookimpl
    def bedplate_determine_memory(self, config, device):
        return self.budget(config, device)

    @hookimpl
    def bedplate_allocate_cache(self, config, device, num_blocks):
        return self.blocks(config, device, num_blocks)

    @hookimpl
    def bedplate_warm_up(self, config, runner, run_step):
        if config.settings.enforce_eager or not config.settings.warm_up:
            return None
        runner = runner.find(Graphs)
        self.warm_up(runner, run_step)
        return WarmUp(summary=f"captured {len(runner.captured)} graphs")


class Simulator:
    manifest = Manifest(contract=1)

    @hookimpl(wrapper=True)
    def bedplate_init_device(self):
        install_device("acme", 8 * TOTAL_BYTES)
        return (yield)


acme, simulator = Acme(), Simulator()
