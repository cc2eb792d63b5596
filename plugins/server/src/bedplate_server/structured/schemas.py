"""Rewrites a client's JSON schema to use only the keywords that a grammar can enforce."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from bedplate_server.structured import patterns
from bedplate_server.structured.shapes import (
    DEFS,
    TYPES,
    Budget,
    Node,
    Schema,
    SchemaError,
    Shape,
    Shapes,
)

_MAX_UNIQUE_VALUES = 5  # `uniqueItems` is enforced by listing every permutation.


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return all(name in (*TYPES, "integer") for name in names)


def _is_a(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties")
_SINGLES = ("items", "additionalProperties", "propertyNames")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")

# The keywords that are kept, each with a check of its value. Annotations and unknown ones are not.
_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys([*_LISTS, "enum"], _is_a(list)),
    **dict.fromkeys(_MAPS, _is_a(dict)),
    **dict.fromkeys(_SINGLES, _is_a(dict, bool)),
    **dict.fromkeys(_COUNTS, _is_count),
    **dict.fromkeys(["minimum", "maximum", "multipleOf"], _is_number),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], _is_a(int, float)),
    **dict.fromkeys(["$ref", "pattern", "format"], _is_a(str)),
    "type": _is_type,
    "const": _is_a(object),
    "uniqueItems": _is_a(bool),
    "required": lambda keys: isinstance(keys, list) and all(isinstance(k, str) for k in keys),
}
_UNENFORCEABLE = frozenset(
    [
        *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
        *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    ]
)
# llguidance enforces these only in some cases, which it alone can tell.
_PARTLY_SUPPORTED = ("multipleOf", "minProperties", "maxProperties")


def refuse_keyword(keyword: str, detail: str = "") -> SchemaError:
    return SchemaError(
        f"its keyword {keyword} cannot be enforced{detail} (without strict it is left out)"
    )


class CleanSchema:
    """A schema without annotations, whose references all point into one flat `$defs`.

    A value that fits it fits the original, except for keywords that cannot be enforced. Those are
    refused if `is_strict`, and otherwise dropped. `is_relaxed` also drops patterns and the keywords
    that llguidance supports only in part, for a second try after it refused the schema.
    """

    def __init__(
        self, schema: Node, budget: Budget, *, is_strict: bool, is_relaxed: bool = False
    ) -> None:
        self.is_strict = is_strict
        self._is_relaxed = is_relaxed
        self.shapes = Shapes(budget)
        self._references = _References(schema)
        self._nodes: list[Node] = []
        self._names: dict[int, str] = {}
        self._pending: list[Any] = []
        self.root = self._clean_node(schema)
        while self._pending:
            target = self._pending.pop()
            self.shapes.defs[self._names[id(target)]] = self._clean(target)
        for keyword, rewrite in (
            ("propertyNames", self._rewrite_property_names),
            ("uniqueItems", self._rewrite_unique_items),
            ("oneOf", self._rewrite_one_of),
        ):
            for node in self._nodes:
                if keyword in node and not rewrite(node):
                    self._leave_out(keyword)

    @property
    def whole(self) -> Node:
        """The root schema together with its `$defs`."""
        return {**self.root, "$defs": self.shapes.defs} if self.shapes.defs else self.root

    def close_objects(self) -> None:
        """Forbid extra keys in objects that list properties and say nothing about others."""
        combined: set[int] = set()  # Closing these one by one would forbid each other's keys.
        wholes = []
        for node in self._nodes:
            factors = [key for key in ("$ref", "anyOf") if key in node] + node.get("allOf", [])
            has_own = "properties" in node or "required" in node
            if has_own or len(factors) > 1:
                wholes.append((node, parts := list(self.shapes.subschemas(node))))
                combined.update(map(id, parts[1:]))
        for node, parts in wholes:
            opening = (
                "additionalProperties",
                "patternProperties",
                "minProperties",
                "enum",
                "const",
            )
            listed = [key for part in parts for key in part.get("properties", {})]
            if id(node) in combined or any(key in part for part in parts for key in opening):
                continue
            # Inside the arguments, an empty list of properties is how people write "any object".
            if listed or (node is self.root and any("properties" in part for part in parts)):
                listed += [key for part in parts for key in part.get("required", [])]
                own = node.pop("properties", {})
                node["properties"] = {key: own.get(key, True) for key in listed}
                node["additionalProperties"] = False

    def _leave_out(self, keyword: str, detail: str = "") -> None:
        """Note that a keyword is dropped, which is an error in a strict schema."""
        if self.is_strict:
            raise refuse_keyword(keyword, detail)

    def _clean(self, schema: Any) -> Schema:
        if not isinstance(schema, dict | bool):
            raise SchemaError(f"it has {reprlib.repr(schema)} where a schema should be")
        return schema if isinstance(schema, bool) else self._clean_node(schema)

    def _clean_node(self, schema: Node) -> Node:
        self.shapes.spend()
        node: Node = {}
        for keyword, value in _with_prefix_items(schema).items():
            if keyword in _UNENFORCEABLE:
                if (keyword, value) == ("not", {}):  # zod's way to write `false`
                    return {"enum": []}
                self._leave_out(keyword)
            elif _is_ignored(keyword, value) or (self._is_relaxed and keyword in _PARTLY_SUPPORTED):
                continue
            elif not _CHECKS[keyword](value):
                raise SchemaError(f"its {keyword} cannot be {reprlib.repr(value)}")
            elif keyword in _LISTS:
                node[keyword] = [self._clean(each) for each in value]
            elif keyword in _MAPS:
                node[keyword] = {key: self._clean(each) for key, each in value.items()}
            elif keyword in _SINGLES:
                node[keyword] = self._clean(value)
            elif keyword == "$ref":
                node[keyword] = DEFS + self._name(self._references.follow(schema))
            else:
                node[keyword] = value
        self._rewrite_patterns(node, schema)
        self._nodes.append(node)
        return node

    def _name(self, target: Any) -> str:
        """Return a reference target's name in `$defs`, and queue it for cleaning if it is new."""
        if id(target) not in self._names:
            self._names[id(target)] = f"d{len(self._names)}"
            self._pending.append(target)
        return self._names[id(target)]

    def _rewrite_patterns(self, node: Node, original: Node) -> None:
        """Turn `pattern` and unsupported formats into regexes that llguidance accepts."""
        found: list[str] = []
        if (pattern := node.pop("pattern", None)) is not None:
            if (regular := patterns.split_look_aheads(pattern)) is None:
                self._leave_out("pattern", " with look-around or a back-reference")
            elif not (self._is_relaxed and patterns.is_valid(pattern)):
                found += regular
        name = node.get("format")
        if name is not None and name not in patterns.NATIVE_FORMATS:
            del node["format"]
            # zod names a format of its own beside the pattern that defines it.
            beside = [original, *original.get("allOf", [])]
            is_defined = any(isinstance(each, dict) and "pattern" in each for each in beside)
            is_on_text = "string" in node.get("type", "string")
            if name in patterns.FORMATS:
                found.append(f"^({patterns.FORMATS[name]})$")
            elif is_on_text and not is_defined and name not in patterns.FREE_FORMATS:
                self._leave_out("format", f" for {reprlib.repr(name)}")
        if found:
            node["pattern"] = found[0]
        if found[1:]:
            node["allOf"] = [*node.get("allOf", []), *({"pattern": each} for each in found[1:])]
        keys = node.get("patternProperties", {})
        if keys and self._is_relaxed and all(map(patterns.is_valid, keys)):
            schemas = [*node.pop("patternProperties").values()]
            node["additionalProperties"] = {
                "anyOf": [*schemas, node.get("additionalProperties", True)]
            }

    def _rewrite_property_names(self, node: Node) -> bool:
        """Replace `propertyNames` by listed keys or a pattern. Return whether that worked."""
        shapes = [s for s in self.shapes.of(node.pop("propertyNames")) if s.type == "string"]
        if any(not shape.parts for shape in shapes):
            return True
        if "patternProperties" in node:
            return False
        listed, rest = node.get("properties", {}), node.get("additionalProperties", True)
        if (names := _listed_values(shapes)) is not None:
            node["properties"] = {name: listed.get(name, rest) for name in names}
        elif len(shapes) == 1 and not listed and (pattern := _as_one_pattern(shapes[0])):
            node["patternProperties"] = {pattern: rest}
        else:
            return False
        node["additionalProperties"] = False
        return True

    def _rewrite_unique_items(self, node: Node) -> bool:
        """Replace `uniqueItems` by an enum of all valid arrays. Return whether that worked."""
        if not node.pop("uniqueItems") or node.get("maxItems", 2) < 2:
            return True
        values = _listed_values(self.shapes.of(node.get("items", True)))
        if values is None or len(values) > _MAX_UNIQUE_VALUES:
            return False
        if node.get("type") != "array" or node.keys() & {"prefixItems", "enum"}:
            return False
        lengths = range(len(values) + 1)
        node["enum"] = [list(each) for n in lengths for each in itertools.permutations(values, n)]
        return True

    def _rewrite_one_of(self, node: Node) -> bool:
        """Replace `oneOf` by `anyOf`. Return whether they are equal: no value fits two branches."""
        branches = node.pop("oneOf")
        choices = [self.shapes.of({"allOf": [node, branch]}) for branch in branches]
        if "anyOf" in node:
            node["allOf"] = [*node.get("allOf", []), {"anyOf": branches}]
        else:
            node["anyOf"] = branches
        pairs = (itertools.product(*two) for two in itertools.combinations(choices, 2))
        tags: set[str] = set()
        for first, second in itertools.chain.from_iterable(pairs):
            if self.shapes.are_disjoint(first, second):
                continue
            self.shapes.spend(len(first.keys))
            # A tag that has a default is not required, but an object without it fits any branch.
            shared = (key for key in first.keys if first.type == "object" and key in second.keys)
            tag = next((key for key in shared if self.shapes.differ_at(key, first, second)), None)
            if tag is None:
                return False
            tags.add(tag)
        for part in self.shapes.subschemas({"anyOf": branches}):
            if missing := sorted(tags & part.get("properties", {}).keys()):
                part["required"] = list(dict.fromkeys(part.get("required", []) + missing))
        return True


class _References:
    """Resolves a schema's `$ref`s, by JSON pointer, `$id` or `$anchor`. Nothing is fetched."""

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


def _is_ignored(keyword: str, value: Any) -> bool:
    """Return whether a keyword constrains nothing: an annotation, or a tolerated mistake.

    Some clients send null for what is unset, and people write `"required": true` on a string.
    """
    if keyword not in _CHECKS:
        return True
    return (value is None and keyword != "const") or (keyword == "required" and type(value) is bool)


def _with_prefix_items(schema: Node) -> Node:
    """Rewrite the older drafts' tuple form, a list in `items`, as `prefixItems`."""
    if not isinstance(schema.get("items"), list):
        return schema
    names = {"items": "prefixItems", "additionalItems": "items"}
    return {names.get(keyword, keyword): value for keyword, value in schema.items()}


def _listed_values(shapes: list[Shape]) -> list[Any] | None:
    """Return the strings and numbers that fit, if the shapes are plain enums. Otherwise None."""
    values = []
    for shape in shapes:
        is_only_listed = all(part.keys() <= {"enum", "const"} for part in shape.parts)
        if shape.values is None or not is_only_listed:
            return None
        if shape.type not in ("string", "integer", "number"):
            return None
        values += shape.values
    return list(dict.fromkeys(values))


def _as_one_pattern(shape: Shape) -> str | None:
    """Return a string shape's only constraint as a regex, or None if it is not that simple."""
    if shape.values is not None:
        return None
    found = shape.each("pattern") + [f"^({patterns.FORMATS[n]})$" for n in shape.each("format")]
    if (bounds := shape.bounds("minLength", "maxLength")) != (0, None):
        found.append(f"^(?s:.{{{bounds[0]},{'' if bounds[1] is None else bounds[1]}}})$")
    return found[0] if len(found) == 1 else None
