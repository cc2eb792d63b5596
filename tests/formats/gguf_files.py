"""GGUF files: converted by llama.cpp, or written by the `gguf` package."""

import json
import random
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file, save_file

from bedplate import BedplateError, Engine
from bedplate_formats.gguf.header import read_header
from support.blocks import random_bytes
from support.published import llama_cpp_folder


def convert(*command_lines, are_tiny=False):
    arguments = json.dumps([[str(word) for word in line] for line in command_lines])
    script = Path(__file__).with_name("convert.py")
    command = [sys.executable, "-P", script, llama_cpp_folder(), arguments, *["tiny"] * are_tiny]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]


def make_exact_in_q8_0(folder):
    """Leave each matrix three values, which any run of it holds exactly, along either axis."""
    tensors = load_file(folder / "model.safetensors")
    for name, x in tensors.items():
        if x.ndim > 1 and "conv1d" not in name and "conv.conv" not in name:
            size = 127 * (x.std() / 100).half().float()  # which keeps the deviation
            tensors[name] = x.sign() * (x.abs() > x.std() / 2) * size
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def check_mutants(sources, folder, count, culprits=("mutant.gguf", "max_model_len")):
    """Change a byte in the header of one of these files, so many times. Each runs or is refused."""
    generator, path, outcomes = random.Random(count), folder / "mutant.gguf", set()
    for _ in range(count):
        source = generator.choice(sources)
        content, header = bytearray(source.read_bytes()), read_header(source)
        # Most of a header is names and tokens, so aim at what follows a name.
        name = generator.choice([*header.metadata, *header.metadata, *header.tensors]).encode()
        end = content.index(len(name).to_bytes(8, "little") + name) + 8 + len(name)
        at = end + generator.choice([-2, 0, 4, 4, 4, 4, 5, 7, 8, 12, 12, 16, 20, 24])
        content[at] = generator.choice([0, 1, 2, 255, content[at] ^ 1, generator.randrange(256)])
        path.write_bytes(content)
        try:
            with Engine(path, max_model_len=16, max_num_seqs=1, warm_up=False):
                outcomes.add("runs")
        except BedplateError as error:
            assert any(culprit in str(error) for culprit in culprits)  # noqa: PT017
            outcomes.add("refused")
    assert outcomes == {"runs", "refused"}


HIDDEN, VOCAB_SIZE = 256, 64
METADATA = {
    "llama.block_count": 2,
    "llama.context_length": 128,
    "llama.embedding_length": HIDDEN,
    "llama.feed_forward_length": 768,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}
_LAYER = {
    "attn_q": (256, 256),
    "attn_k": (128, 256),
    "attn_v": (128, 256),
    "attn_output": (256, 256),
    "ffn_gate": (768, 256),
    "ffn_up": (768, 256),
    "ffn_down": (256, 768),
}
MIX = {"attn_v": "Q6_K", "ffn_up": "IQ4_XS", "ffn_down": "Q5_K", "token_embd": "Q8_0"}


def random_tensors(kinds=MIX, seed=0):
    """Return a Llama's tensors, each as its bytes or floats and its type. The rest are Q4_K."""
    shapes = {f"blk.{n}.{name}": shape for n in range(2) for name, shape in _LAYER.items()}
    shapes |= dict.fromkeys(("token_embd", "output"), (VOCAB_SIZE, HIDDEN))
    tensors, draws = {}, np.random.default_rng(seed)
    for number, (name, shape) in enumerate(shapes.items()):
        kind = kinds.get(name.rpartition(".")[2], "Q4_K")
        try:
            data = gguf.quantize(draws.normal(0, 0.1, shape), gguf.GGMLQuantizationType[kind])
        except NotImplementedError:
            data = random_bytes(kind, *shape, seed=seed + number, size=0.1)
        tensors[f"{name}.weight"] = data, kind
    norms = [f"blk.{n}.{name}_norm" for n in range(2) for name in ("attn", "ffn")]
    for name in [*norms, "output_norm"]:
        tensors[f"{name}.weight"] = draws.normal(1, 0.2, HIDDEN).astype(np.float32), "F32"
    return tensors


def dequantised(tensors):
    kinds = gguf.GGMLQuantizationType
    return {name: (gguf.dequantize(x, kinds[kind]), "F32") for name, (x, kind) in tensors.items()}


def write_gguf(path, tensors=None, metadata=(), architecture="llama", **options):
    """Write a Llama with no tokenizer. A None in `metadata` leaves that key out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (METADATA | dict(metadata)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in (random_tensors() if tensors is None else tensors).items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
