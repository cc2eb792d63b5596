"""Checks SentencePiece's precompiled normalisation table.

The tokenizers library trusts the table, and panics on a bad one: as it loads, or only when some
text reaches the bad entry.
"""

from __future__ import annotations

import numpy as np

_SIZE_BYTES = 4
_BLOCK_BYTES = 256 * 4
_MOST_REPLACEMENT_BYTES = 256  # Unicode's longest has 33.


def is_sound(table: bytes) -> bool:
    """Return whether every lookup stays inside the table, and finds a short text.

    The table is a size, a double-array trie of that size, and NUL-terminated replacements.
    """
    trie_bytes = int.from_bytes(table[:_SIZE_BYTES], "little")
    replacements = table[_SIZE_BYTES + trie_bytes :]
    if not trie_bytes or trie_bytes % _BLOCK_BYTES or not replacements.endswith(b"\0"):
        return False
    try:
        replacements.decode()
    except UnicodeDecodeError:
        return False
    if max(map(len, replacements.split(b"\0"))) > _MOST_REPLACEMENT_BYTES:
        return False

    units = np.frombuffer(table, "<u4", trie_bytes // 4, _SIZE_BYTES).astype(np.int64)
    is_node = units >> 31 == 0  # The others hold a replacement's position.
    # A node's children lie in the block of its base, and its own value at the base itself.
    bases = np.arange(len(units)) ^ (units >> 10 << (units >> 6 & 8))
    if not is_node[0] or (bases[is_node] >= len(units)).any():
        return False
    starts = units[bases[is_node & (units >> 8 & 1 == 1)]] & 0x7FFFFFFF
    if (starts >= len(replacements)).any():
        return False
    is_mid_character = np.frombuffer(replacements, np.uint8)[starts] >> 6 == 2
    return not is_mid_character.any()
