"""The tensors of each tiny checkpoint, as transformers names them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

_Config = Mapping[str, Any]
# A tensor's name and shape, and the mean and the spread of its values.
_Recipe = tuple[str, tuple[int, ...], float, float]

# Gemma 4 leaves the scale of its scores to these.
_MEAN_OF_HEAD_NORMS = {"Qwen3": 1, "Qwen3Moe": 1, "Qwen3_5": 0, "Gemma3": 0, "Gemma4": 0.3}


def list_tensors(config: _Config) -> Iterator[_Recipe]:
    others = {
        "GPT2LMHeadModel": _gpt2,
        "BertModel": _bert,
        "MPNetModel": _bert,
        "ModernBertModel": _modernbert,
        "Lfm2ForCausalLM": _lfm2,
    }
    return others.get(config["architectures"][0], _decoder)(config)


def _linear(name: str, *shape: int, bias: bool = False) -> Iterator[_Recipe]:
    yield f"{name}.weight", shape, 0, shape[-1] ** -0.5
    if bias:
        yield f"{name}.bias", shape[:1], 0, 0.2


def _decoder(config: _Config) -> Iterator[_Recipe]:
    hidden, family = config["hidden_size"], config["architectures"][0].removesuffix("ForCausalLM")
    centre = 0 if family in ("Qwen3_5", "Gemma2", "Gemma3") else 1
    yield from _linear("model.embed_tokens", config["vocab_size"], hidden)
    if not config.get("tie_word_embeddings"):
        yield from _linear("lm_head", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if "layer_types" in config and config["layer_types"][index] == "linear_attention":
            mixer = _delta_net(config) if family == "Qwen3_5" else _mamba(config)
        elif family == "DeepseekV2":
            mixer = _latent_attention(config)
        else:
            mixer = _attention(config, family)
        if family.startswith("Gemma"):
            norms |= {f"{side}_feedforward_layernorm": hidden for side in ("pre", "post")}
        own: list[_Recipe] = [(f"{n}.weight", (size,), centre, 0.2) for n, size in norms.items()]
        if family == "Gemma4":
            own.append(("layer_scalar", (1,), 0.7, 0.1))
        for name, shape, mean, spread in (*own, *mixer, *_feed_forward(config, family, index)):
            yield f"model.layers.{index}.{name}", shape, mean, spread
    yield "model.norm.weight", (hidden,), centre, 0.2
    for name in config.get("added_biases", {}).values():
        yield name, (hidden,), 0, 0.3


def _attention(config: _Config, family: str) -> Iterator[_Recipe]:
    hidden, head = config["hidden_size"], config["head_dim"]
    query, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    has_bias = config.get("attention_bias", False)
    for name, size in {"q": query * (1 + (family == "Qwen3_5")), "k": kv, "v": kv}.items():
        yield from _linear(
            f"self_attn.{name}_proj", size, hidden, bias=has_bias or family == "Qwen2"
        )
    yield from _linear("self_attn.o_proj", hidden, query, bias=has_bias)
    if family in _MEAN_OF_HEAD_NORMS:
        for name in "qk":
            yield f"self_attn.{name}_norm.weight", (head,), _MEAN_OF_HEAD_NORMS[family], 0.2
    if family == "GptOss":
        yield "self_attn.sinks", (config["num_attention_heads"],), 2, 1


def _latent_attention(config: _Config) -> Iterator[_Recipe]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    latent, value = config["kv_lora_rank"], config["v_head_dim"]
    key, rope = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    yield from _linear("self_attn.q_proj", heads * (key + rope), hidden)
    yield from _linear("self_attn.kv_a_proj_with_mqa", latent + rope, hidden)
    yield "self_attn.kv_a_layernorm.weight", (latent,), 1, 0.2
    yield from _linear("self_attn.kv_b_proj", heads * (key + value), latent)
    yield from _linear("self_attn.o_proj", hidden, heads * value)


def _recurrence(module: str, conv_size: int, heads: int) -> Iterator[_Recipe]:
    yield from _linear(f"{module}.conv1d", conv_size, 1, 4, bias=module == "mamba")
    # The state fades slowly, so that a fault in it shows many tokens later.
    yield f"{module}.A_log", (heads,), -4, 0.5
    yield f"{module}.dt_bias", (heads,), 0, 0.5


def _delta_net(config: _Config) -> Iterator[_Recipe]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    conv_size = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    for name, size in {"qkv": conv_size, "z": values, "a": heads, "b": heads}.items():
        yield from _linear(f"linear_attn.in_proj_{name}", size, hidden)
    yield from _recurrence("linear_attn", conv_size, heads)
    yield "linear_attn.norm.weight", (values // heads,), 1, 0.2
    yield from _linear("linear_attn.out_proj", hidden, values)


def _mamba(config: _Config) -> Iterator[_Recipe]:
    hidden, heads = config["hidden_size"], config["mamba_n_heads"]
    conv_size = 2 * hidden + 2 * config["mamba_n_groups"] * config["mamba_d_state"]
    yield from _linear("mamba.in_proj", 2 * hidden + conv_size + heads, hidden)
    yield from _recurrence("mamba", conv_size, heads)
    yield "mamba.D", (heads,), 1, 0.2
    yield "mamba.norm.weight", (2 * hidden,), 1, 0.2
    yield from _linear("mamba.out_proj", hidden, 2 * hidden)


def _feed_forward(config: _Config, family: str, index: int) -> Iterator[_Recipe]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    modules = ["mlp"]
    if family == "GraniteMoeHybrid":
        count, shared = config["num_local_experts"], config["shared_intermediate_size"]
        yield from _linear("shared_mlp.input_linear", 2 * shared, hidden)
        yield from _linear("shared_mlp.output_linear", hidden, shared)
        if count:
            yield from _linear("block_sparse_moe.router.layer", count, hidden)
            yield from _linear("block_sparse_moe.input_linear", count, 2 * inner, hidden)
            yield from _linear("block_sparse_moe.output_linear", count, hidden, inner)
        return
    if family == "GptOss":
        count = config["num_local_experts"]
        yield from _linear("mlp.router", count, hidden, bias=True)
        for name, inputs, outputs in ("gate_up", hidden, 2 * inner), ("down", inner, hidden):
            yield f"mlp.experts.{name}_proj", (count, inputs, outputs), 0, inputs**-0.5
            yield f"mlp.experts.{name}_proj_bias", (count, outputs), 0, 0.2
        return
    if family == "DeepseekV2" and index >= config["first_k_dense_replace"]:
        count, inner = config["n_routed_experts"], config["moe_intermediate_size"]
        modules = ["mlp.shared_experts", *(f"mlp.experts.{n}" for n in range(count))]
        yield from _linear("mlp.gate", count, hidden)
    if family == "Qwen3Moe" and index not in config["mlp_only_layers"]:
        count, inner = config["num_experts"], config["moe_intermediate_size"]
        modules = [f"mlp.experts.{n}" for n in range(count)]
        yield from _linear("mlp.gate", count, hidden)
    bias = config.get("mlp_bias", False)
    for module in modules:
        yield from _linear(f"{module}.gate_proj", inner, hidden, bias=bias)
        yield from _linear(f"{module}.up_proj", inner, hidden, bias=bias)
        yield from _linear(f"{module}.down_proj", hidden, inner, bias=bias)


def _lfm2(config: _Config) -> Iterator[_Recipe]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    yield from _linear("model.embed_tokens", config["vocab_size"], hidden)
    norms = {"model.embedding_norm": hidden}
    for index, kind in enumerate(config["layer_types"]):
        layer = f"model.layers.{index}"
        norms |= {f"{layer}.{name}_norm": hidden for name in ("operator", "ffn")}
        shapes: dict[str, tuple[int, ...]] = {"feed_forward.w2": (hidden, inner)}
        shapes |= {f"feed_forward.{name}": (inner, hidden) for name in ("w1", "w3")}
        if kind == "conv":
            shapes |= {"conv.in_proj": (3 * hidden, hidden), "conv.conv": (hidden, 1, 3)}
            shapes["conv.out_proj"] = hidden, hidden
        else:
            norms |= {f"{layer}.self_attn.{x}_layernorm": config["head_dim"] for x in "qk"}
            for name, shape, _, _ in _attention(config, "Lfm2"):
                shapes[name.removesuffix(".weight").replace("o_proj", "out_proj")] = shape
        for name, shape in shapes.items():
            yield from _linear(f"{layer}.{name}", *shape)
    for name, size in norms.items():
        yield f"{name}.weight", (size,), 1, 0.2


def _bert(config: _Config) -> Iterator[_Recipe]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    tables = {"word": config["vocab_size"], "position": config["max_position_embeddings"]}
    linears = ["self.query", "self.key", "self.value", "output.dense"]
    attention_norm = "attention.output"
    if config["architectures"] == ["MPNetModel"]:
        linears, attention_norm = [f"attn.{name}" for name in "qkvo"], "attention"
        yield "encoder.relative_attention_bias.weight", (32, config["num_attention_heads"]), 0, 2
    else:
        tables["token_type"] = 2
    for name, entries in tables.items():
        yield from _linear(f"embeddings.{name}_embeddings", entries, hidden)
    norms = ["embeddings"]
    for index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{index}"
        norms += [f"{layer}.{attention_norm}", f"{layer}.output"]
        for name in linears:
            yield from _linear(f"{layer}.attention.{name}", hidden, hidden, bias=True)
        yield from _linear(f"{layer}.intermediate.dense", inner, hidden, bias=True)
        yield from _linear(f"{layer}.output.dense", hidden, inner, bias=True)
    for name in norms:
        yield f"{name}.LayerNorm.weight", (hidden,), 1, 0.2
        yield f"{name}.LayerNorm.bias", (hidden,), 0, 0.2


def _modernbert(config: _Config) -> Iterator[_Recipe]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    yield from _linear("embeddings.tok_embeddings", config["vocab_size"], hidden)
    norms = ["embeddings.norm", "final_norm"]
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        norms += [f"{layer}.mlp_norm", f"{layer}.attn_norm"] if index else [f"{layer}.mlp_norm"]
        yield from _linear(f"{layer}.attn.Wqkv", 3 * hidden, hidden)
        yield from _linear(f"{layer}.attn.Wo", hidden, hidden)
        yield from _linear(f"{layer}.mlp.Wi", 2 * inner, hidden)
        yield from _linear(f"{layer}.mlp.Wo", hidden, inner)
    for name in norms:
        yield f"{name}.weight", (hidden,), 1, 0.2


def _gpt2(config: _Config) -> Iterator[_Recipe]:
    hidden = config["hidden_size"]
    yield "wte.weight", (config["vocab_size"], hidden), 0, hidden**-0.5
    yield "wpe.weight", (config["max_position_embeddings"], hidden), 0, hidden**-0.5
    norms = ["ln_f"]
    linears = {
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "mlp.c_fc": (hidden, 4 * hidden),
        "mlp.c_proj": (4 * hidden, hidden),
    }
    for index in range(config["num_hidden_layers"]):
        norms += [f"h.{index}.ln_1", f"h.{index}.ln_2"]
        for name, (inputs, outputs) in linears.items():
            yield f"h.{index}.{name}.weight", (inputs, outputs), 0, inputs**-0.5
            yield f"h.{index}.{name}.bias", (outputs,), 0, 0.2
    for name in norms:
        yield f"{name}.weight", (hidden,), 1, 0.2
        yield f"{name}.bias", (hidden,), 0, 0.2
