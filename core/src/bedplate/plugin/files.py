"""Writing a file so that no reader ever sees a part of it."""

from __future__ import annotations

import os
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Write a file whole or not at all, even if another process is writing it too."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
