"""Finished responses, kept in memory for `previous_response_id`, item references and GET."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

MOST_STORED_BYTES = 256 << 20
MOST_STORED_RESPONSES = 10_000

# Python's own objects are counted too, generously.
_RECORD_BYTES = 512
_ITEM_BYTES = 64
_INDEX_BYTES = 256


def not_stored(response_id: str) -> str:
    """Return the end of a sentence that says why an id finds nothing."""
    return (
        f"with id {response_id[:100]!r} not found. It had store=false or another cache_salt, was "
        "deleted, or was dropped to make room or by a restart."
    )


class History:
    """A conversation's items as fragments of JSON: the latest, and a link to those before them.

    The responses of a chain share its earlier links, so its size grows in step with its length.
    """

    __slots__ = ("items", "num_items", "num_users", "own_bytes", "parent", "total_bytes")

    def __init__(self, parent: History | None, items: Sequence[bytes]) -> None:
        self.parent = parent
        self.items = items
        self.own_bytes = _RECORD_BYTES + sum(len(item) + _ITEM_BYTES for item in items)
        self.total_bytes: int = self.own_bytes + (parent.total_bytes if parent else 0)
        self.num_items: int = len(items) + (parent.num_items if parent else 0)
        self.num_users = 0
        """The stored responses and links that refer to this one."""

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
    id: str
    cache_salt: str | None
    body: bytes
    history: History
    """It ends with this response's output."""
    output: Mapping[str, bytes]
    """The last items of `history`, by id."""

    @property
    def own_bytes(self) -> int:
        salt_bytes = 4 * len(self.cache_salt or "")
        return _RECORD_BYTES + len(self.body) + salt_bytes + _INDEX_BYTES * len(self.output)


class ResponseStore:
    """A least-recently-used store, bounded in bytes and in count. Any thread may call it.

    A response is found only with the `cache_salt` that it was made with.
    """

    def __init__(
        self, most_bytes: int = MOST_STORED_BYTES, most_responses: int = MOST_STORED_RESPONSES
    ) -> None:
        self.num_bytes = 0
        self._most_bytes = most_bytes
        self._most_responses = most_responses
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._owners: dict[str, str] = {}
        """The id of each output item's response."""
        self._lock = threading.RLock()

    def add(self, response: StoredResponse) -> None:
        """Keep a response, unless it and its history alone would overfill the store."""
        if response.own_bytes + response.history.total_bytes > self._most_bytes:
            return
        with self._lock:
            self._responses[response.id] = response
            self._owners.update(dict.fromkeys(response.output, response.id))
            self.num_bytes += response.own_bytes
            # A link that was evicted while this response was being made is counted again.
            for link in response.history.links():
                link.num_users += 1
                if link.num_users > 1:
                    break
                self.num_bytes += link.own_bytes
            while self.num_bytes > self._most_bytes or len(self._responses) > self._most_responses:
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
        """Return whether there was such a response. Those that continue it keep its items."""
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
            link.num_users -= 1
            if link.num_users:
                break
            self.num_bytes -= link.own_bytes
