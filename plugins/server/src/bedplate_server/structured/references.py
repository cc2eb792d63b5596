"""Finds what a schema's `$ref` points to."""

from __future__ import annotations

import reprlib
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from bedplate_server.structured.shapes import Node, SchemaError


class References:
    def __init__(self, root: Node) -> None:
        self._bases: dict[int, str] = {}
        self._named: dict[str, Node] = {"https://schema.invalid/": root}
        pending: list[tuple[Any, str]] = [(root, next(iter(self._named)))]
        while pending:
            node, base = pending.pop()
            if isinstance(node, dict):
                if isinstance(name := node.get("$id", node.get("id")), str):
                    base, anchor = _join(base, name)
                    self._named.setdefault(f"{base}#{anchor}" if anchor else base, node)
                if isinstance(name := node.get("$anchor"), str):
                    self._named[f"{base}#{name}"] = node
                self._bases[id(node)] = base
                pending += [(each, base) for each in node.values()]
            elif isinstance(node, list):
                pending += [(each, base) for each in node]

    def follow(self, node: Node) -> Any:
        """Return the target of a node's `$ref`, which must be within the root."""
        base, fragment = _join(self._bases[id(node)], node["$ref"])
        with suppress(LookupError, TypeError, ValueError):
            if fragment and not fragment.startswith("/"):
                return self._named[f"{base}#{fragment}"]
            target: Any = self._named[base]
            for step in fragment.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            return target
        raise SchemaError(f"its $ref {reprlib.repr(node['$ref'])} points to nothing in it")


def _join(base: str, reference: str) -> tuple[str, str]:
    path, _, fragment = reference.partition("#")
    with suppress(ValueError):
        path = urljoin(base, path)
    return path, unquote(fragment)
