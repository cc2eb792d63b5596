"""Copies of a checkpoint that compute the same function through far larger activations."""

import shutil

import torch
from safetensors.torch import load_file, save_file

CHANNELS = [3, 17, 40]


def in_norms(layer, size):
    """Some channels of both norms are huge, and the columns that read them tiny."""
    for norm in "input_layernorm", "post_attention_layernorm":
        layer[f"{norm}.weight"][CHANNELS] *= size
    for name in "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up":
        layer[f"{name}_proj.weight"][:, CHANNELS] /= size


def in_keys(layer, size):
    layer["self_attn.k_proj.weight"] *= size
    layer["self_attn.q_proj.weight"] /= size


def in_values(layer, size):
    layer["self_attn.v_proj.weight"] *= size
    layer["self_attn.o_proj.weight"] /= size


def in_one_key_channel(layer, size):
    """For heads of 16. Rotation mixes a channel with the one that is half a head on."""
    layer["self_attn.k_proj.weight"][3::8] *= size
    layer["self_attn.q_proj.weight"][3::8] /= size


def in_one_value_channel(layer, size):
    layer["self_attn.v_proj.weight"][3::16] *= size
    layer["self_attn.o_proj.weight"][:, 3::16] /= size


def in_down(layer, size):
    """Some inputs of `down` are huge, and no norm says so."""
    layer["mlp.up_proj.weight"][CHANNELS] *= size
    layer["mlp.down_proj.weight"][:, CHANNELS] /= size


def everywhere(layer, size):
    for change in in_norms, in_keys, in_values, in_down:
        change(layer, size)


def with_outliers(source, folder, change, size):
    """Copy a Llama in bfloat16 to `folder`, and change each layer. `size` is a power of two."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "onnx", "runs"))
    tensors = load_file(source / "model.safetensors")
    layers = {}
    for name, tensor in tensors.items():
        if name.startswith("model.layers."):
            number, _, rest = name.removeprefix("model.layers.").partition(".")
            tensors[name] = layers.setdefault(number, {})[rest] = tensor.clone()
    with torch.no_grad():
        for layer in layers.values():
            change(layer, size)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
