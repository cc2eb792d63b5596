"""A foreign runtime as the first release let a vendor write one. Never update it.

It declares no features, trusts a list of architectures, and is told of no dropped weight.
"""

import numpy as np

from bedplate.plugin import (
    Adjustment,
    Capabilities,
    Device,
    Manifest,
    MemoryBudget,
    MemoryReading,
    Ops,
    Probe,
    Runner,
    UnsupportedError,
    hookimpl,
)

manifest = Manifest(contract=1, name="basalt")
TOTAL_BYTES = 16 << 20


class Card(Device):
    capabilities = Capabilities(dtypes=("float32",), kv_cache_dtypes=("float32",))

    def memory(self):
        return MemoryReading(total_bytes=TOTAL_BYTES, free_bytes=TOTAL_BYTES, used_bytes=0)


class Opaque(Ops):
    """The reference would fail on these weights, so any op that reaches it shows."""

    def pack(self, spec, tensor):
        return {"values": tensor.double().numpy().copy()}

    def unpack(self, weight):
        import torch

        return torch.tensor(weight.data["values"]).float()


class Runtime(Runner):
    def bind(self, cache):
        self.cache = cache
        super().bind(cache)

    def release(self, tags):
        if "kv_cache" in tags:
            self.cache = None
        super().release(tags)

    def run(self, step):
        import torch

        size = self.cache.block_size
        owners = [n for n, count in enumerate(step.query_lens) for _ in range(count)]
        states = [
            self.token(
                token, [step.block_tables[n][p // size] * size + p % size for p in range(at + 1)]
            )
            for token, at, n in zip(step.token_ids, step.positions(), owners, strict=True)
        ]
        return torch.tensor(np.stack(states)[list(step.rows)] @ self.weight("head").T).float()

    def weight(self, name):
        return self.model.weights[name].data["values"]

    def token(self, token, slots):
        spec = self.model.config.model
        angles = (len(slots) - 1) * spec.rope.theta ** -np.arange(0, 1, 2 / spec.rope.size)

        def norm(x, name):
            return x * (np.mean(x**2) + spec.norm_eps) ** -0.5 * self.weight(name)

        def rotate(heads):
            first, second = np.split(heads, 2, axis=1)
            turned = (first + 1j * second) * np.exp(1j * angles)
            return np.hstack([turned.real, turned.imag])

        x = self.weight("head" if spec.tied_embeddings else "embedding")[token]
        for index, layer in enumerate(spec.layers):
            at, kv = f"layers.{index}.", layer.num_kv_heads
            heads = (self.weight(at + "qkv") @ norm(x, at + "attention_norm")).reshape(
                -1, layer.head_size
            )
            keys, values = (
                t.numpy().reshape(-1, kv, layer.head_size) for t in self.cache.layers[index]
            )
            keys[slots[-1]], values[slots[-1]] = rotate(heads[-2 * kv : -kv]), heads[-kv:]
            query = rotate(heads[: -2 * kv]).reshape(kv, -1, layer.head_size)
            shares = np.exp(np.einsum("kgd,tkd->kgt", query, keys[slots]) * layer.scale)
            mixed = np.einsum("kgt,tkd->kgd", shares / shares.sum(2, keepdims=True), values[slots])
            x = x + self.weight(at + "attention_output") @ mixed.ravel()
            gate, up = np.split(self.weight(at + "gate_up") @ norm(x, at + "mlp_norm"), 2)
            x = x + self.weight(at + "down") @ (gate / (1 + np.exp(-gate)) * up)
        return norm(x, "final_norm")


@hookimpl
def bedplate_probe():
    return Probe(present=True, detail="numpy")


@hookimpl
def bedplate_adjust_config(config):
    model, settings = config.model, config.settings
    is_plain = model.activation == "silu" and model.rope and model.rope.scaling == "default"
    if model.architecture != "LlamaForCausalLM" or not is_plain:
        raise UnsupportedError("basalt runs only a plain Llama.")
    if settings.tensor_parallel_size * settings.pipeline_parallel_size > 1:
        raise UnsupportedError("basalt runs on one rank.")
    return [Adjustment(setting="dtype", value="float32", reason="basalt has no other")]


@hookimpl
def bedplate_init_device():
    return Card()


@hookimpl
def bedplate_ops(fallback, weights):
    if any(weight.role == "bias" for weight in weights):
        raise UnsupportedError("basalt has no biases.")
    return Opaque(fallback)


@hookimpl
def bedplate_wrap_graph(runner):
    return Runtime(runner)


@hookimpl
def bedplate_determine_memory():
    return MemoryBudget(total_bytes=TOTAL_BYTES, items=())
