"""Which of a repository's GGUF files the user means."""

from __future__ import annotations

import re
from pathlib import Path

from bedplate.plugin import ModelError
from bedplate.plugin.experimental import Repository

MAGIC = b"GGUF"

_SPLIT = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII)
# Image encoders, calibration data, draft heads, and the hidden twins that macOS leaves on a copy.
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)(imatrix|mtp-|\._)|\.imatrix\.gguf$", re.IGNORECASE)
_MOST_LISTED = 40


def choose_files(repository: Repository) -> list[str]:
    """Return the files of one model in their order, or none if the user means another format."""
    files, choice = repository.files, repository.choice
    if choice and choice in files:
        # Ollama keeps its models under their digests.
        return _splits(choice) if _is_gguf(choice) or _has_magic(repository.folder / choice) else []
    firsts = {_splits(name, most=1)[0] for name in files if _is_gguf(name)}
    models = sorted(name for name in firsts if not _NOT_A_MODEL.search(name))
    if not models or (choice is None and any(name.endswith(".safetensors") for name in files)):
        return []
    matches = models if choice is None else _matching(choice, models)
    if len(matches) == 1:
        return _splits(matches[0])

    offered = matches or models
    listed = "".join(f"\n  {name}" for name in offered[:_MOST_LISTED])
    more = f"\n  and {len(offered) - _MOST_LISTED} more" if len(offered) > _MOST_LISTED else ""
    found = "several GGUF files" if matches else "no GGUF file"
    raise ModelError(
        f"{repository.name} has {found}{f' of {choice!r}' if choice else ''}. Put the type or the "
        f"name of one after a colon, as in {repository.name}:{_tag(offered[0])}. "
        f"It has:{listed}{more}"
    )


def _matching(tag: str, models: list[str]) -> list[str]:
    """Return the files whose names end in the tag or, failing that, have it as a whole word."""
    word = rf"(^|[-_./]){re.escape(tag)}"
    for pattern in rf"{word}(-\d+-of-\d+)?\.gguf$", rf"{word}[-./]":
        if found := [name for name in models if re.search(pattern, name, re.IGNORECASE)]:
            return found
    return []


def _splits(name: str, most: int | None = None) -> list[str]:
    """Return the names of all the files that this one is a part of."""
    if not (found := _SPLIT.fullmatch(name)):
        return [name]
    stem, _, count, suffix = found.groups()
    numbers = range(1, (most or max(1, int(count))) + 1)
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in numbers]


def _tag(name: str) -> str:
    found = _SPLIT.fullmatch(name)
    return re.split("[-./]", found[1] if found else name[: -len(".gguf")])[-1]


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _has_magic(path: Path) -> bool:
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False
