"""The API keys that a server takes: one from a flag or a variable, and any number from a file."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from bedplate import SettingsError
from bedplate_server.config.options import ServerOptions
from bedplate_server.config.syntax import read_text

KEY_VARIABLE = "BEDPLATE_API_KEY"
_MOST_CHARACTERS = 4 << 20
_COMMENT = re.compile(r"(^|\s)#.*")
_KEY = re.compile(r"[^\s,;\"']+")


class Key(NamedTuple):
    """What is known of a key. The key itself is not kept."""

    origin: str | None
    """What the log calls it. None if it is the only one."""
    tenant: bytes | None
    """The secret that keeps its cached prompts and stored responses apart from other keys'."""
    is_admin: bool


def digest(key: bytes) -> bytes:
    """Hash a key, so that the time to look it up says nothing of any other."""
    return hashlib.sha256(key).digest()


def read_keys(options: ServerOptions) -> dict[bytes, Key]:
    """Return the keys by their digests. Without any, the server is open."""
    path, keys = options.api_keys_file, {}
    for number, key in _read_file(path) if path else ():
        keys[digest(key)] = Key(f"line {number}", digest(b"tenant " + key), is_admin=False)
    # An empty key is most often a variable that was never set, and must not open the server.
    given = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key
    if given is not None:
        if not (key := given.strip().encode(errors="surrogateescape")):
            raise SettingsError(
                f"The API key is empty. Give one, or use neither --api-key nor {KEY_VARIABLE}."
            )
        tenant = digest(b"tenant " + key) if path else None
        keys[digest(key)] = Key("api-key" if path else None, tenant, is_admin=True)
    elif path and options.enable_admin:
        raise SettingsError(
            "The keys of --api-keys-file cannot use the admin routes. Give one that can, as "
            f"--api-key or {KEY_VARIABLE}."
        )
    return keys


def _read_file(path: Path) -> list[tuple[int, bytes]]:
    keys = []
    for number, line in enumerate(read_text(path, "file of keys", _MOST_CHARACTERS).split("\n"), 1):
        if not (key := _COMMENT.sub("", line).strip()):
            continue
        if not (_KEY.fullmatch(key) and key.isascii() and key.isprintable()):
            raise SettingsError(
                f"{path}, line {number} is not one key. Put each on a line of its own, in ASCII, "
                "without quotes, commas or spaces. A comment may follow, after #."
            )
        keys.append((number, key.encode()))
    if not keys:
        raise SettingsError(f"{path} has no key. Put one on each line.")
    return keys
