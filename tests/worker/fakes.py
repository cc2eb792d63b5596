"""Plugin objects for one test, and a device that writes down what is done to it."""

import inspect
from types import SimpleNamespace

from bedplate.plugin import (
    BudgetItem,
    Capabilities,
    Device,
    Manifest,
    MemoryBudget,
    MemoryReading,
    Ops,
    Probe,
    Runner,
    hookimpl,
)
from bedplate.reference.cache import ReferenceCache

BLOCK_BYTES = 2 * 2 * 16 * 2 * 16 * 4
"""Of the tiny Llama: layers, keys and values, tokens, KV heads, head size, float32."""


def plugin(name, /, manifest=None, **hooks):
    """Return a plugin whose hooks are named without their prefix. Generators become wrappers."""
    marked = {
        f"bedplate_{hook}": hookimpl(wrapper=inspect.isgeneratorfunction(function))(function)
        for hook, function in hooks.items()
    }
    return SimpleNamespace(manifest=Manifest(contract=1, name=name, **manifest or {}), **marked)


def raising(error):
    def fail():
        raise error

    return fail


class Card(Device):
    """Its memory is what its weights and caches take, and `events` is its diary."""

    def __init__(self, num_blocks=32, **capabilities):
        self.capabilities = Capabilities(**capabilities)
        self.cache_bytes = (num_blocks + 1) * BLOCK_BYTES
        self.used_bytes = 0
        self.events = []
        self.steps = []
        self.model = None

    def memory(self):
        return MemoryReading(total_bytes=1 << 30, free_bytes=1 << 29, used_bytes=self.used_bytes)

    def seed(self, seed):
        self.events.append(f"seed {seed}")

    def close(self):
        self.events.append("close device")

    def plugin(self, **replaced):
        hooks = {
            "probe": lambda: Probe(present=True, detail="a fake"),
            "init_device": lambda: self,
            "ops": lambda fallback: _CountedOps(fallback, self),
            "wrap_graph": lambda runner: _LoggedRunner(runner, self),
            "determine_memory": lambda weights_bytes: MemoryBudget(
                total_bytes=self.cache_bytes + weights_bytes,
                items=(BudgetItem(name="weights", size_bytes=weights_bytes),),
            ),
            "allocate_cache": lambda config, num_blocks: _CountedCache(config, num_blocks, self),
        }
        return plugin("fake", **hooks | replaced)


class _CountedOps(Ops):
    def __init__(self, fallback, card):
        super().__init__(fallback)
        self.card = card

    def pack(self, spec, tensor):
        self.card.used_bytes += tensor.nbytes
        return super().pack(spec, tensor)


class _CountedCache(ReferenceCache):
    def __init__(self, config, num_blocks, card):
        super().__init__(config, "cpu", num_blocks)
        self.card = card
        card.used_bytes += self.size_bytes
        card.events.append(f"allocate {num_blocks}")

    def close(self):
        self.card.used_bytes -= self.size_bytes
        self.card.events.append(f"free {self.num_blocks}")


class _LoggedRunner(Runner):
    def __init__(self, inner, card):
        super().__init__(inner)
        self.card = card
        card.model = inner.model
        card.events.append("wrap")

    def run(self, step):
        self.card.steps.append(step)
        return super().run(step)

    def bind(self, cache):
        self.card.events.append(f"bind {cache.num_blocks}")
        super().bind(cache)

    def release(self, tags):
        self.card.events.append("release")
        super().release(tags)

    def close(self):
        self.card.events.append("close runner")
        super().close()
