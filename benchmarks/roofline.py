"""The highest rate that a machine's bandwidth and arithmetic allow a workload."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from bedplate.builtin.commands.workloads import Timing, Workload
from benchmarks.contenders.process import Process
from benchmarks.models import config_of


@dataclass(frozen=True)
class Demands:
    """The least that a step needs of a decoder whose layers are all alike."""

    layers: int
    attention_weights: int
    """Of all the layers, as are the next and the width."""
    weights_per_expert: int
    attention_width: int
    experts: int
    experts_per_token: int
    head_weights: int
    layers_bytes: int
    head_bytes: int
    cache_bytes_per_token: float

    @classmethod
    def of(cls, model: str, engine: Process) -> Demands:
        """Take the sizes of the weights and the cache from a process of Bedplate."""
        config = config_of(model)
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
        queries = config["num_attention_heads"] * head_size
        keys = config["num_key_value_heads"] * head_size
        inner = config.get("moe_intermediate_size", config["intermediate_size"])
        # A cache of any size also has a scratch block.
        shorter, longer = (engine.call("cache_bytes", tokens) for tokens in (1024, 2048))
        return cls(
            layers=layers,
            attention_weights=layers * 2 * hidden * (queries + keys),
            weights_per_expert=layers * 3 * hidden * inner,
            attention_width=layers * queries,
            experts=config.get("num_experts") or config.get("num_local_experts", 1),
            experts_per_token=config.get("num_experts_per_tok", 1),
            head_weights=config["vocab_size"] * hidden,
            layers_bytes=engine.call("weights_bytes", ["linear", "stack"]),
            head_bytes=engine.call("weights_bytes", ["head"]),
            cache_bytes_per_token=(longer - shorter) / 1024,
        )

    def layer_weights(self, experts: float) -> float:
        return self.attention_weights + experts * self.weights_per_expert

    def weights_bytes(self, tokens: int) -> float:
        """Return what a step of so many tokens reads, if they choose their experts at random."""
        chosen = self.experts * (1 - (1 - self.experts_per_token / self.experts) ** tokens)
        share = self.layer_weights(chosen) / self.layer_weights(self.experts)
        return share * self.layers_bytes + self.head_bytes


@dataclass(frozen=True)
class Limits:
    bytes_per_s: float
    weight_ops_per_s: float
    attention_ops_per_s: float

    @classmethod
    def of(cls, width: int, gb_per_s: float, gop_per_s: Mapping[str, float]) -> Limits:
        """Take the fastest instruction that is wide enough. Attention needs 16 bits.

        A kernel that trades multiplications for additions can pass this limit.
        """
        wide = max(rate for name, rate in gop_per_s.items() if not name.startswith("int8"))
        fastest = wide if width == 16 else max(gop_per_s.values())
        return cls(1e9 * gb_per_s, 1e9 * fastest, 1e9 * wide)


def highest_rate(workload: Workload, demands: Demands, limits: Limits) -> float:
    """Return tokens per second, if every pass took only the longer of its reading and its sums."""

    def seconds(tokens: int, cached: int) -> float:
        # Only the last token goes through all of the last layer. The others need just their keys.
        whole = tokens - (tokens - 1) / demands.layers
        layer_weights = demands.layer_weights(demands.experts_per_token)
        products = whole * layer_weights + demands.head_weights
        scores = whole * (cached + (tokens + 1) / 2) * demands.attention_width
        arithmetic = 2 * products / limits.weight_ops_per_s
        arithmetic += 4 * scores / limits.attention_ops_per_s
        read = demands.weights_bytes(workload.requests * tokens)
        read += workload.requests * cached * demands.cache_bytes_per_token
        return max(workload.requests * arithmetic, read / limits.bytes_per_s)

    prompt = workload.prompt_tokens
    first = seconds(prompt, 0)
    later = sum(seconds(1, prompt + step) for step in range(workload.new_tokens - 1))
    return workload.rate(Timing(first, first + later))
