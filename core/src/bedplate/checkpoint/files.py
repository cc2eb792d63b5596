"""Which files make up a checkpoint, in a folder or on the hub."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from bedplate.checkpoint.manifest import MANIFEST, read_manifest
from bedplate.modeling.headers import read_index
from bedplate.plugin import BedplateError, ModelError, UnsupportedError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
POOLING = "1_Pooling/config.json"
# The files of sentence-transformers' modules, such as 2_Dense. Module 0 is the model itself.
MODULE_FILE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors)", re.ASCII)

NEEDS_PLUGIN = "Other formats need a plugin that reads them, such as bedplate-formats."

_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_OLDER_TOKENIZER_FILES = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)

_PICKLED = (
    "pickled weights",
    "Unpickling can run code, so Bedplate never does it. Load a model that you trust in "
    "transformers and call save_pretrained, which writes safetensors.",
)
_USE_ORIGINAL = "Use the safetensors checkpoint that it was made from."
_OTHER_FORMATS = {
    **dict.fromkeys((".bin", ".pt", ".pth", ".ckpt"), _PICKLED),
    ".onnx": ("ONNX weights", _USE_ORIGINAL),
    ".h5": ("TensorFlow weights", _USE_ORIGINAL),
    ".msgpack": ("Flax weights", _USE_ORIGINAL),
}


def check_contents(label: str, names: Collection[str]) -> None:
    """Raise unless these files are a checkpoint that we can read. The error says what they are."""
    if not {WEIGHTS, INDEX, MANIFEST}.intersection(names):
        raise _explain_missing_weights(label, names)
    if CONFIG not in names:
        raise ModelError(f"{label} has no {CONFIG}. Copy it from where the weights came from.")


def other_format(label: str, name: str) -> UnsupportedError | None:
    """Return the error for a file in a known weight format that we do not read, or else None."""
    if known := _OTHER_FORMATS.get(PurePosixPath(name).suffix.lower()):
        kind, advice = known
        return UnsupportedError(f"{label} holds {kind} ({name}) and no safetensors. {advice}")
    return None


def small_files(names: Collection[str]) -> list[str]:
    """Return the files of a repository that we read, except for the weights."""
    listings = [MANIFEST] if WEIGHTS in names else [MANIFEST, INDEX]
    return text_files(names) + [name for name in listings if name in names]


def text_files(names: Collection[str]) -> list[str]:
    """Return the config, tokenizer, chat template and pooling files among `names`."""
    wanted = {CONFIG, *_TEXT_FILES}
    if "tokenizer.json" not in names:
        wanted.update(_OLDER_TOKENIZER_FILES)
    return [
        name
        for name in names
        if name in wanted
        or name.startswith("additional_chat_templates/")
        or MODULE_FILE.fullmatch(name)
    ]


def list_text_files(folder: Path) -> list[str]:
    """Return the `text_files` that a folder has."""
    patterns = ("*", "additional_chat_templates/*", "[1-9]*_*/*")
    found = [path for pattern in patterns for path in folder.glob(pattern)]
    return text_files([path.relative_to(folder).as_posix() for path in found if path.is_file()])


def weight_files(folder: Path) -> list[str]:
    """Return the names of the files that hold the weights. They need not exist yet."""
    if manifest := read_manifest(folder):
        return list(manifest.parts)
    index = folder / INDEX
    if (folder / WEIGHTS).exists() or not index.exists():
        return [WEIGHTS]
    return read_index(index)


def _explain_missing_weights(label: str, names: Collection[str]) -> BedplateError:
    if "adapter_config.json" in names:
        return UnsupportedError(
            f"{label} is a LoRA or other PEFT adapter, not a whole model. Load its base model, "
            "and give this in `adapters`, or with --adapter."
        )
    if strays := sorted(name for name in names if name.endswith(".safetensors")):
        return ModelError(
            f"{label} has {strays[0]}, but neither {WEIGHTS} nor {INDEX} nor {MANIFEST}. "
            "Use a complete checkpoint, as transformers or `bedplate save` writes it."
        )
    # Trainers leave their arguments in a pickle, beside weights of any kind.
    for name in sorted(set(names) - {"training_args.bin"}, key=lambda name: ("/" in name, name)):
        if refusal := other_format(label, name):
            return refusal
    return ModelError(
        f"{label} has no {WEIGHTS} or {INDEX}. Give the folder that holds {CONFIG} and the "
        f"weights. {NEEDS_PLUGIN}"
    )
