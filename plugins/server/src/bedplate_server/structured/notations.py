"""Grammar rules for tool arguments in the two notations that are not JSON.

Both write strings raw, without escapes: one puts each argument in a tag, and the other puts strings
between quote markers.
"""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Callable, Collection, Iterator

from bedplate.plugin import Tool, split_pattern
from bedplate_server.structured import patterns
from bedplate_server.structured.lark import (
    ANY_SPACE,
    BYTES,
    NOTHING,
    SPACE,
    TEXT,
    Lark,
    all_of,
    any_of,
    json_rule,
    quote,
    without,
)
from bedplate_server.structured.schemas import CleanSchema, refuse_keyword
from bedplate_server.structured.shapes import Schema, SchemaError, Shape

_MAX_TRACKED_KEYS = 64  # A parametric rule's parameter has 64 bits.
_MAX_KEY_LENGTH = 64
_BARE_KEY = r"[\w$@./-]+"
_INTEGER = "-?(0|[1-9][0-9]{0,14})"
_LARGEST_INTEGER = 10**15
_NUMBERS = ("integer", "number")
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_WHOLE_OBJECT_KEYWORDS = ("patternProperties", "minProperties", "maxProperties", "enum", "const")

# The raw text that the parser may read as each type.
_PARSED_AS = {
    "null": f'("null" | "None") {ANY_SPACE}',
    "boolean": f'("true" | "false" | "True" | "False") {ANY_SPACE}',
    "integer": f"/-?(0|[1-9][0-9]*)/ {ANY_SPACE}",
    "number": rf"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/ {ANY_SPACE}",
    "array": f'"[" {BYTES}',
    "object": f'"{{" {BYTES}',
}


class _Notation:
    """Base of the writers of one tool's argument rules."""

    def __init__(self, lark: Lark, schema: CleanSchema) -> None:
        self._lark = lark
        self._schema = schema
        self._shapes = schema.shapes

    def _json(self, shapes: list[Shape]) -> str:
        schema = {"anyOf": [shape.schema for shape in shapes]}
        return self._lark.rule(json_rule(self._shapes.standalone(schema)))

    def _without_end(self, text: str, end: str) -> str:
        """Return the expression `text`, without the strings that contain the delimiter `end`."""
        return without(
            text, [] if self._lark.has_marker(end) else [f"{BYTES} {quote(end)} {BYTES}"]
        )

    def _members(
        self, shape: Shape, write: Callable[[str | None], str | None], separator: str = ""
    ) -> str | None:
        """Return a rule for an object's members in any order, or None if no object fits.

        `write(key)` returns one member's rule, and `write(None)` the rule for an unlisted key.
        """
        required = shape.required
        self._shapes.spend(len(keys := list(dict.fromkeys([*required, *shape.keys]))))
        rules = {key: rule for key in keys if (rule := write(key))}
        if not rules.keys() >= set(required):
            return None
        # Each key has a bit, which is set once it is written. The required ones have the lowest.
        ordered, num_tracked = list(rules.values()), max(len(required), _MAX_TRACKED_KEYS)
        tracked = ordered[:num_tracked]
        untracked = [*ordered[num_tracked:], *filter(None, [write(None)])]
        more = f"({separator} {any_of(untracked)})*" if untracked else ""
        if len(required) > _MAX_TRACKED_KEYS:
            return self._lark.rule(f" {separator} ".join(tracked), more)
        if not tracked:
            return self._lark.rule(f"({any_of(untracked)} {more})?" if untracked else '""')
        member, rest = self._lark.reserve(), self._lark.reserve()
        ways = [
            f"{rule} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, rule in enumerate(tracked)
        ]
        self._lark.define(
            f"{member}::_", "\n | ".join(ways + [f"{r} {rest}::_" for r in untracked])
        )
        may_end = f"%if is_ones([0:{len(required)}])" if required else ""
        may_go_on = "" if untracked else f"%if not(is_ones([0:{len(tracked)}]))"
        self._lark.define(f"{rest}::_", f'"" {may_end}\n | {separator} {member}::_ {may_go_on}')
        return self._lark.rule(f"{member}::0", "" if required else '| ""')


class TaggedArguments(_Notation):
    """Arguments that each have a tag of their own: a string raw, and any other value as JSON."""

    def __init__(self, lark: Lark, schema: CleanSchema, tool: Tool, pattern: str) -> None:
        super().__init__(lark, schema)
        self._tool = tool
        self._opening, *self._middles, closing = split_pattern(pattern)[::2]
        self._tag = closing.strip()
        self._closing = closing.rstrip()

    def write(self) -> str:
        shapes = [shape for shape in self._shapes.of(self._schema.root) if shape.type == "object"]
        if not (rules := [rule for shape in shapes if (rule := self._object(shape))]):
            raise SchemaError("no arguments that fit it can be written in this model's tags")
        return self._lark.rule(any_of(rules))

    def _object(self, shape: Shape) -> str | None:
        for keyword in _WHOLE_OBJECT_KEYWORDS:
            if shape.each(keyword) and self._schema.is_strict:
                raise refuse_keyword(keyword, " on arguments that stand in this model's tags")
        has_patterns = bool(shape.each("patternProperties"))

        def write(key: str | None) -> str | None:
            if key is None:
                schema = has_patterns or shape.member(None)
                return self._parameter(_other_key(shape), self._tool.types_of(""), schema)
            if key != key.strip() or self._middles[0].strip()[0] in key:
                raise SchemaError(f"this model's tags cannot hold the key {reprlib.repr(key)}")
            return self._parameter(quote(key), self._tool.types_of(key), shape.member(key))

        return self._members(shape, write)

    def _parameter(self, key: str, types: Collection[str], schema: Schema) -> str | None:
        """Return the rule for one argument's tag. The parser reads the value as one of `types`."""
        lark, shapes = self._lark, self._shapes.of(schema)
        strings = [shape for shape in shapes if shape.type == "string"]
        others = [shape for shape in shapes if shape.type != "string"]
        last = self._middles[-1]
        before_value = f"{lark.spaced(last.rstrip())} {lark.exact(last[len(last.rstrip()) :])}"
        head = f"{SPACE} {lark.spaced(self._opening.lstrip())} {key}"
        ways = []
        if len(self._middles) > 1:  # The tag says whether its value is a string.
            head += f" {lark.spaced(self._middles[0])}"
            if strings:
                ways.append(
                    f"""{lark.terminal(head, '"true"', before_value)} {self._raw(strings)}"""
                )
            if others:
                opening = lark.terminal(head, '"false"', before_value)
                ways.append(f"{opening} {self._json_value(others)}")
        elif values := list(self._bare_values(strings, others, types, is_free=schema is True)):
            ways.append(f"{lark.terminal(head, before_value)} {any_of(values)}")
        return lark.rule(any_of(ways)) if ways else None

    def _bare_values(
        self, strings: list[Shape], others: list[Shape], types: Collection[str], *, is_free: bool
    ) -> Iterator[str]:
        """Yield the alternatives for a value whose tag does not say whether it is a string.

        Strings that the parser would read as another type are excluded.
        """
        if strings and (is_free or set(types) == {"string"}):
            yield self._raw(strings)
            return
        misread = [
            _PARSED_AS[name] for name in _PARSED_AS if name in types or "string" not in types
        ]
        # A raw string would swallow the end of a number, unless that is in a terminal like its own.
        words, rest = [], []
        for shape in (shape for shape in others if _is_parsed_as_json(shape, types)):
            if (word := _word(shape)) and (strings or shape.type not in _NUMBERS):
                words.append(word)
            else:
                rest.append(shape)
        if words:
            yield self._lark.terminal(any_of(words), self._lark.exact(self._closing))
        if rest:
            yield self._json_value(rest)
        if any(shape.type in _NUMBERS for shape in rest):
            misread.append(f"/[-0-9]/ {BYTES}")
        if strings:
            yield self._raw(strings, f"{ANY_SPACE} {any_of(misread)}")

    def _json_value(self, shapes: list[Shape]) -> str:
        return f"{self._json(shapes)} {self._lark.terminal(self._lark.exact(self._closing))}"

    def _raw(self, strings: list[Shape], misread: str = "") -> str:
        """Return a terminal for a raw string and its closing tag, excluding `misread`."""
        lark, text = self._lark, any_of(map(_raw_string, strings))
        # The parser does not need the padding before the tag, so unconstrained text may omit it.
        closing = self._closing if all(shape.parts for shape in strings) else self._tag
        value = without(self._without_end(text, self._tag), [misread] if misread else [])
        return lark.terminal(value, lark.exact(closing))


class QuotedArguments(_Notation):
    """Arguments like JSON, but with bare keys and raw strings between quote markers.

    The parser also accepts plain JSON values, which are used for what this cannot express.
    """

    def __init__(self, lark: Lark, schema: CleanSchema, quote: str) -> None:
        super().__init__(lark, schema)
        self._quote = quote
        self._rules: dict[str, str | None] = {}

    def write(self) -> str:
        if not (rule := self._value(self._schema.root)):
            raise SchemaError("nothing fits it")
        return rule

    def _value(self, schema: Schema) -> str | None:
        """Return the rule for the values that fit a schema, or None if none does."""
        if (key := json.dumps(schema)) not in self._rules:
            self._shapes.spend(len(key) // 64)
            name = self._rules[key] = self._lark.reserve()
            ways = list(filter(None, map(self._shape, self._shapes.of(schema))))
            self._lark.define(name, any_of(ways) if ways else self._lark.terminal(NOTHING))
            self._rules[key] = name if ways else None
        return self._rules[key]

    def _shape(self, shape: Shape) -> str | None:
        if shape.type == "string":
            return self._lark.terminal(self._string(_raw_string(shape)))
        if shape.type == "array":
            if (values := shape.values) is not None and all(
                isinstance(item, str) for value in values for item in value
            ):
                return self._listed_arrays(shape, values)
            if values is None:
                return self._array(shape)
        if shape.type == "object" and not any(map(shape.each, _WHOLE_OBJECT_KEYWORDS)):
            members = self._members(shape, lambda key: self._member(shape, key), '","')
            return members and f'"{{" {members} "}}"'
        return self._json([shape])

    def _string(self, text: str) -> str:
        mark = self._lark.exact(self._quote)
        return f"{mark} {self._without_end(text, self._quote)} {mark}"

    def _member(self, shape: Shape, key: str | None) -> str | None:
        if not (value := self._value(shape.member(key))):
            return None
        if key is None:
            name = any_of([_other_key(shape), self._string(_other_key(shape, "(?s:.)"))])
        else:
            name = quote(key) if re.fullmatch(_BARE_KEY, key) else self._string(quote(key))
        return self._lark.rule(self._lark.terminal(name, '":"'), value)

    def _array(self, shape: Shape) -> str | None:
        least, most = shape.bounds("minItems", "maxItems")
        num_fixed = max([1, *map(len, shape.each("prefixItems"))])
        items: list[str] = []
        while len(items) <= num_fixed and len(items) != most:
            if not (item := self._value(shape.item(len(items)))):
                most = len(items)
                break
            items.append(item)
        if most is not None and least > most:
            return None
        rest = ""
        if len(items) > num_fixed:
            limit = "" if most is None else most - num_fixed
            rest = f'("," {items.pop()}){{{max(least - num_fixed, 0)},{limit}}}'
        for index in reversed(range(len(items))):
            rest = self._lark.rule('","' * bool(index), items[index], rest) + "?" * (index >= least)
        return f'"[" {rest} "]"'

    def _listed_arrays(self, shape: Shape, values: list[list[str]]) -> str | None:
        """Return an expression for an `enum` or `const` of arrays of strings."""
        rest = [{k: part[k] for k in part if k not in ("enum", "const")} for part in shape.parts]
        ways = []
        for value in values:
            items = [{"const": item} for item in value]
            exactly = {"prefixItems": items, "items": False, "minItems": len(items)}
            ways.append(self._array(Shape("array", (*rest, exactly))))
        return any_of(filter(None, ways)) if any(ways) else None


def _raw_string(shape: Shape) -> str:
    """Return an expression for the unescaped strings that fit a shape."""
    conditions = [patterns.containing(pattern) for pattern in shape.each("pattern")]
    conditions += [patterns.matching(patterns.FORMATS[name]) for name in shape.each("format")]
    if (values := shape.values) is not None:
        conditions.append(any_of(map(quote, values)))
    least, most = shape.bounds("minLength", "maxLength")
    if most is not None and least > most:
        return NOTHING
    if (least, most) != (0, None):
        conditions.append(f"/(?su:.{{{least},{'' if most is None else most}}})/")
    return all_of(conditions) if conditions else TEXT


def _other_key(shape: Shape, character: str = _BARE_KEY[:-1]) -> str:
    """Return an expression for any key that the shape does not list."""
    any_key = patterns.matching(f"{character}{{1,{_MAX_KEY_LENGTH}}}", use_ascii="w")
    return without(any_key, map(quote, shape.keys))


def _is_parsed_as_json(shape: Shape, types: Collection[str]) -> bool:
    """Return whether the parser reads this shape's values as JSON, rather than as strings."""
    kinds = {shape.type, "number"} if shape.type == "integer" else {shape.type}
    is_whole = shape.values is not None and all(type(value) is int for value in shape.values)
    return "string" not in types or not kinds.union(["integer"] * is_whole).isdisjoint(types)


def _word(shape: Shape) -> str | None:
    """Return an expression for a simple scalar, or None for a container or a constrained number."""
    if shape.type in ("array", "object") or shape.each("multipleOf"):
        return None
    is_bounded = any(
        bound > -_LARGEST_INTEGER if keyword.endswith("inimum") else bound < _LARGEST_INTEGER
        for keyword in _BOUNDS
        for bound in shape.each(keyword)
    )
    if is_bounded and shape.type in _NUMBERS:
        return None
    values = shape.values
    if values is None and shape.type in _NUMBERS:
        return f"/{_INTEGER}/" if shape.type == "integer" else rf"/{_INTEGER}(\.[0-9]+)?/"
    if values is None:
        values = [None] if shape.type == "null" else [True, False]
    # Some templates print `True` and `None` as Python does, and so do their models.
    return any_of(quote(spell(value)) for value in values for spell in (json.dumps, repr))
