"""Reading, writing and naming small files, such as a checkpoint's."""

from __future__ import annotations

import hashlib
import json
import re
import secrets
from pathlib import Path


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content))


def write_text(path: Path, text: str) -> None:
    """Write it whole or not at all, even beside another writer."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_plain_name(name: object) -> bool:
    """Whether it names a visible file in the folder itself, on any system."""
    return isinstance(name, str) and re.fullmatch(r"\w[\w.+-]{0,199}", name, re.ASCII) is not None
