"""Splits a cleaned schema into its alternatives, called shapes, each of one JSON type."""

from __future__ import annotations

from collections.abc import Iterator, KeysView
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

Node: TypeAlias = dict[str, Any]
Schema: TypeAlias = Node | bool

TYPES = ("string", "number", "boolean", "null", "array", "object")
DEFS = "#/$defs/"
TOO_COMPLEX = "it is too complex"

_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")
_MAX_STEPS = 500_000
_MAX_PROOF_DEPTH = 4


class SchemaError(ValueError):
    """A schema cannot be used. The message is a clause, for the caller to put in a sentence."""

    @property
    def is_too_complex(self) -> bool:
        return str(self).startswith(TOO_COMPLEX)

    @property
    def may_pass_relaxed(self) -> bool:
        """Whether to retry with a relaxed schema. An unsatisfiable or huge one stays refused."""
        return not (self.is_too_complex or "Unsatisfiable" in str(self))


@contextmanager
def limit_nesting() -> Iterator[None]:
    """Turn a `RecursionError` into a `SchemaError`."""
    try:
        yield
    except RecursionError:
        raise SchemaError("it nests too deep, or refers to nothing but itself") from None


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}
    return "null" if value is None else kinds.get(type(value), "number")


def _intersect(schemas: list[Schema]) -> Schema:
    """Return a schema for the values that fit all of `schemas`."""
    asking = [schema for schema in schemas if schema not in (True, {})]
    return {"allOf": asking} if len(asking) > 1 else next(iter(asking), True)


@dataclass(frozen=True)
class Shape:
    """One alternative of a schema: the values of one JSON type that fit all of `parts`.

    The parts have no `$ref`, `allOf`, `anyOf` or `oneOf` at their top level.
    """

    type: str
    parts: tuple[Node, ...] = ()

    def each(self, keyword: str) -> list[Any]:
        """Return a keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def bounds(self, lower: str, upper: str) -> tuple[int, int | None]:
        """Return the tightest values of a pair of keywords, such as `minItems` and `maxItems`."""
        return max(self.each(lower), default=0), min(self.each(upper), default=None)

    @property
    def schema(self) -> Node:
        return {"type": self.type, "allOf": list(self.parts)} if self.parts else {"type": self.type}

    @cached_property
    def values(self) -> list[Any] | None:
        """The values that `enum` and `const` allow, or None if the shape has neither."""
        lists = [[value] for value in self.each("const")] + self.each("enum")
        if not lists:
            return None
        fits = {"integer", "number"} if self.type in ("integer", "number") else {self.type}
        found = [value for value in lists[0] if type_of(value) in fits]
        for others in lists[1:]:
            known = set(map(_identity, others))
            found = [value for value in found if _identity(value) in known]
        return found

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.each("required") for key in keys))

    @cached_property
    def keys(self) -> KeysView[str]:
        listed = [key for properties in self.each("properties") for key in properties]
        return dict.fromkeys(listed + self.required).keys()

    def member(self, key: str | None) -> Schema:
        """Return the schema of the property `key`, or of any unlisted property if it is None."""
        return _intersect(
            [
                part.get("properties", {}).get(key, part.get("additionalProperties", True))
                for part in self.parts
            ]
        )

    def item(self, index: int) -> Schema:
        """Return the schema of an array's item at `index`."""
        schemas = []
        for part in self.parts:
            prefix = part.get("prefixItems", [])
            schemas.append(prefix[index] if index < len(prefix) else part.get("items", True))
        return _intersect(schemas)


class Budget:
    """Limits the work on a request's schemas, which is done in the engine's own process."""

    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise SchemaError(TOO_COMPLEX)


class Shapes:
    """Analyses schemas that share one `$defs`, within a budget."""

    def __init__(self, budget: Budget) -> None:
        self.defs: dict[str, Schema] = {}
        self.spend = budget.spend

    def of(self, schema: Schema) -> list[Shape]:
        """Return a schema's alternatives. `oneOf` is read as `anyOf`."""
        found = []
        for parts in self._expand(schema):
            self.spend(len(parts) + len(repr(parts)) // 32)
            types = dict.fromkeys([*TYPES, "integer"])
            for part in parts:
                named = part.get("type", TYPES)
                named = [named] if isinstance(named, str) else named
                named = [*named, "integer"] if "number" in named else named
                types = {name: None for name in types if name in named}
            if "number" in types:
                del types["integer"]
            rest = ({k: v for k, v in part.items() if k != "type"} for part in parts)
            asking = tuple(filter(None, rest))
            found += [Shape(name, asking) for name in types]
        return [shape for shape in found if shape.values != []]

    def subschemas(self, schema: Schema) -> Iterator[Node]:
        """Yield a schema, and those that apply to the same value through `$ref` or `*Of`."""
        pending, seen = [schema], set()
        while pending:
            self.spend()
            node = pending.pop()
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                for keyword in ("oneOf", "anyOf", "allOf"):
                    pending += reversed(node.get(keyword, []))
                if "$ref" in node:
                    pending.append(self._target(node))

    def standalone(self, schema: Schema) -> Node:
        """Return a schema together with the definitions that it needs."""
        needed: dict[str, Schema] = {}
        pending: list[Any] = [schema]
        while pending:
            self.spend()
            node = pending.pop()
            if isinstance(node, list):
                pending += [each for each in node if isinstance(each, dict | list)]
            elif isinstance(node, dict):
                pending += [each for each in node.values() if isinstance(each, dict | list)]
                name = str(node.get("$ref")).removeprefix(DEFS)
                if name in self.defs and name not in needed:
                    needed[name] = self.defs[name]
                    pending.append(needed[name])
        node = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return {**node, "$defs": needed} if needed else node

    def are_disjoint(self, first: Shape, second: Shape, depth: int = 0) -> bool:
        """Whether it can be shown that no value fits both."""
        self.spend()
        if first.type != second.type and {first.type, second.type} != {"integer", "number"}:
            return True
        if (ours := first.values) is not None and (theirs := second.values) is not None:
            self.spend((len(ours) + len(theirs)) // 16)
            is_scalar = first.type not in ("array", "object")
            return is_scalar and set(ours).isdisjoint(theirs)
        if first.type != "object" or depth == _MAX_PROOF_DEPTH:
            return False
        keys = first.required + second.required
        self.spend(len(keys) // 16)
        return any(self.differ_at(key, first, second, depth) for key in dict.fromkeys(keys))

    def differ_at(self, key: str, first: Shape, second: Shape, depth: int = 0) -> bool:
        """Whether it can be shown that no object with this key fits both."""
        if first.each("patternProperties") or second.each("patternProperties"):
            return False
        theirs = self.of(second.member(key))
        return all(
            self.are_disjoint(ours, other, depth + 1)
            for ours in self.of(first.member(key))
            for other in theirs
        )

    def _target(self, node: Node) -> Schema:
        return self.defs[node["$ref"].removeprefix(DEFS)]

    def _expand(self, schema: Schema) -> list[tuple[Node, ...]]:
        """Return a schema as a union of intersections."""
        self.spend()
        if isinstance(schema, bool):
            return [()] if schema else []
        factors = [self._expand(each) for each in schema.get("allOf", [])]
        if "$ref" in schema:
            factors.append(self._expand(self._target(schema)))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                factors.append([way for each in schema[keyword] for way in self._expand(each)])
        ways: list[tuple[Node, ...]] = [({k: schema[k] for k in schema if k not in _APPLICATORS},)]
        for factor in factors:
            self.spend(sum(len(way) + 1 for way in ways) * len(factor))
            ways = [way + more for way in ways for more in factor]
        return ways


def _identity(value: Any) -> Any:
    """Return something hashable that is equal for values which JSON Schema holds equal."""
    if isinstance(value, dict):
        return frozenset((key, _identity(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    return isinstance(value, bool), value
