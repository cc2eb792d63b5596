"""Features: the parts of the contract that a plugin may or may not understand.

The core uses one only if the device and every runner declare it in `Manifest.features`.
"""

from __future__ import annotations

from collections.abc import Mapping

FEATURES: Mapping[str, str] = {
    "ops": "a model that only its own code describes, and that computes through Ops",
    "tied-embeddings": "a head that is also the embedding",
    "qkv-bias": "a bias on the query, key and value",
    "output-bias": "a bias on attention's output",
    "mlp-bias": "biases in the MLP",
    "head-norms": "norms on the query and key heads",
    "activations": "an activation other than SiLU",
    "multipliers": "factors on the embedding, the residual stream or the logits",
    "scaled-rope": "scaled RoPE",
    "sliding-window": "a sliding window that is shorter than the context",
    "tensor-parallel": "several tensor ranks",
    "pipeline-parallel": "a pipeline of several stages",
    "sequence-ids": "steps that name their sequences, and those that have ended",
    "sampling": "sampling on the device",
    "soft-capping": "scores or logits that a tanh keeps within a bound",
    "attention-sinks": "a learned score for each head that takes part in the softmax",
    "shared-kv": "layers that attend to an earlier layer's keys and values",
    "clamped-experts": "experts with biases and a clamped gate",
    "learned-scales": "a learned factor for each feature",
    "encoder-window": "an encoder whose tokens see only those near them",
    "relative-bias": "a bias on an encoder's scores, by the distance between two tokens",
    "cache-groups": "a block table for each group of layers, so that windows free their blocks",
    "state-snapshots": "copies of recurrent state, for prefix caching",
    "added-biases": "biases that a quantiser has given to norms and matrices",
    "experts": "a mixture of experts in a standard model",
    "torch-models": "a model that is written in torch, and cannot be run layer by layer",
    "adapters": "LoRA adapters, with one or none for each sequence of a step",
    "images": "rows from an image encoder in place of some tokens, with positions of their own",
    "image-attention": "tokens of an image that also see its later tokens",
}
"""What each feature is, by its name. Later releases add to it."""

VERSION_1_FEATURES = frozenset(
    {
        "ops",
        "tied-embeddings",
        "qkv-bias",
        "output-bias",
        "mlp-bias",
        "head-norms",
        "activations",
        "multipliers",
        "scaled-rope",
        "sliding-window",
        "tensor-parallel",
        "pipeline-parallel",
    }
)
"""What a plugin that declares nothing is taken to understand. It never grows."""
