"""Finished responses, kept in memory for `previous_response_id`, item references and GET."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

MAX_STORED_BYTES = 256 << 20
MAX_STORED_RESPONSES = 10_000

# Generous estimates of Python's overhead, which counts towards the limit too.
_RECORD_BYTES = 512
_ITEM_BYTES = 64
_INDEX_BYTES = 256


def not_stored(response_id: str) -> str:
    """Return the end of the error message for a response id that is not found."""
    return (
        f"with id {response_id[:100]!r} not found. It had store=false or another cache_salt, was "
        "deleted, or was dropped to make room or by a restart."
    )


class History:
    """A conversation as a linked list: the latest items' fragments, and a link to earlier ones.

    The responses of a chain share their earlier links, so memory grows linearly with its length.
    """

    __slots__ = ("items", "num_items", "own_bytes", "parent", "ref_count", "total_bytes")

    def __init__(self, parent: History | None, items: Sequence[bytes]) -> None:
        self.parent = parent
        self.items = items
        self.own_bytes = _RECORD_BYTES + sum(len(item) + _ITEM_BYTES for item in items)
        self.total_bytes: int = self.own_bytes + (parent.total_bytes if parent else 0)
        self.num_items: int = len(items) + (parent.num_items if parent else 0)
        self.ref_count = 0
        """How many stored responses and links refer to this link."""

    def links(self) -> Iterator[History]:
        """Yield this link and each one before it."""
        link: History | None = self
        while link is not None:
            yield link
            link = link.parent

    def all_items(self) -> list[bytes]:
        return [item for link in reversed(list(self.links())) for item in link.items]


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """A finished response: its JSON, and the conversation that a later request may continue."""

    id: str
    cache_salt: str | None
    body: bytes
    history: History
    """The conversation, up to and including this response's output."""
    output: Mapping[str, bytes]
    """The fragments of the output items, by item id."""

    @property
    def own_bytes(self) -> int:
        salt_bytes = 4 * len(self.cache_salt or "")
        return _RECORD_BYTES + len(self.body) + salt_bytes + _INDEX_BYTES * len(self.output)


class ResponseStore:
    """A least-recently-used store, bounded in bytes and in count. Any thread may call it.

    A response is found only with the `cache_salt` that it was made with.
    """

    def __init__(
        self, max_bytes: int = MAX_STORED_BYTES, max_responses: int = MAX_STORED_RESPONSES
    ) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._max_responses = max_responses
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._owners: dict[str, str] = {}
        """Maps each output item's id to its response's id."""
        self._lock = threading.RLock()

    def add(self, response: StoredResponse) -> None:
        """Keep a response, unless it and its history alone would overfill the store."""
        if response.own_bytes + response.history.total_bytes > self._max_bytes:
            return
        with self._lock:
            self._responses[response.id] = response
            self._owners.update(dict.fromkeys(response.output, response.id))
            self.num_bytes += response.own_bytes
            # A link that was evicted while this response was being made is counted again.
            for link in response.history.links():
                link.ref_count += 1
                if link.ref_count > 1:
                    break
                self.num_bytes += link.own_bytes
            while self.num_bytes > self._max_bytes or len(self._responses) > self._max_responses:
                self._evict(next(iter(self._responses)))

    def find(self, response_id: str, cache_salt: str | None) -> StoredResponse | None:
        with self._lock:
            response = self._responses.get(response_id)
            if response is None or response.cache_salt != cache_salt:
                return None
            self._responses.move_to_end(response_id)
            return response

    def find_item(self, item_id: str, cache_salt: str | None) -> bytes | None:
        with self._lock:
            response = self.find(self._owners.get(item_id, ""), cache_salt)
            return response.output[item_id] if response else None

    def delete(self, response_id: str, cache_salt: str | None) -> bool:
        """Delete a response, and return whether it existed. Its continuations keep its items."""
        with self._lock:
            if self.find(response_id, cache_salt) is None:
                return False
            self._evict(response_id)
            return True

    def _evict(self, response_id: str) -> None:
        response = self._responses.pop(response_id)
        for item_id in response.output:
            del self._owners[item_id]
        self.num_bytes -= response.own_bytes
        for link in response.history.links():
            link.ref_count -= 1
            if link.ref_count:
                break
            self.num_bytes -= link.own_bytes
