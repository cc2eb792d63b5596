"""Turns JSON Schema's `pattern` and `format` into regexes that llguidance supports."""

from __future__ import annotations

import re

from llguidance import regex_to_lark

from bedplate_server.structured.lark import TEXT, any_of

_HEX = "[0-9a-fA-F]"
_DATE = (
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [
        f"({_GROUP}:){{7}}{_GROUP}|:(:|(:{_GROUP}){{1,7}})|({_GROUP}:){{1,7}}:",
        *(f"({_GROUP}:){{{count}}}(:{_GROUP}){{1,{7 - count}}}" for count in range(1, 7)),
    ]
)
_IN_HOST = f"([a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_IN_PATH = f"({_IN_HOST}|[:@])"
_AUTHORITY = rf"(({_IN_HOST}|:)*@)?({_IN_HOST}*|\[({_IPV6})\])(:[0-9]*)?"
_URI = (
    f"[a-zA-Z][a-zA-Z0-9+.-]*:(//{_AUTHORITY}(/{_IN_PATH}*)*|/?({_IN_PATH}+(/{_IN_PATH}*)*)?)"
    rf"(\?({_IN_PATH}|[/?])*)?(#({_IN_PATH}|[/?])*)?"
)
_BASE64 = "[A-Za-z0-9+/]"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


NATIVE_FORMATS = {
    "date-time": f"({_DATE})T{_TIME}",
    "date": _DATE,
    "time": _TIME,
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_SPAN})?|{_SPAN}"
    "|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(_HEX, _HEX),
    "uri": _URI,
}
"""The formats that llguidance supports in JSON. Raw strings need these regexes for them."""

FORMATS = {
    **NATIVE_FORMATS,
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "url": _URI,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "base64": f"({_BASE64}{{4}})*({_BASE64}{{2}}==|{_BASE64}{{3}}=)?",
    "json-pointer": "(/([^/~]|~[01])*)*",
}

FREE_FORMATS = frozenset(["path", "file-path", "directory-path", "binary", "password", "unknown"])
"""Formats that only say what a string is for, so any text fits them."""

# The look-aheads that start pydantic's pattern for a Decimal and zod's for an email address, each
# with an equivalent plain pattern.
_LOOK_AHEADS = {
    r"(?!^[-+.]*$)": r"[^-+.]",
    r"(?!\.)": r"^[^.]|^$",
    r"(?!.*\.\.)": r"^([^.]|\.[^.])*\.?$",
}
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
_NOT_REGULAR = re.compile(r"\\[1-9kbB]|\(\?<?[=!]")


def split_look_aheads(pattern: str) -> list[str] | None:
    """Return plain patterns that together equal `pattern`, or None if it is not regular."""
    others = []
    for look_ahead, same in _LOOK_AHEADS.items():
        if pattern.startswith(f"^{look_ahead}") and len(_branches(pattern)) == 1:
            pattern = "^" + pattern.removeprefix(f"^{look_ahead}")
            others.append(same)
    is_regular = not any(map(_NOT_REGULAR.fullmatch, _PIECE.findall(pattern)))
    return [pattern, *others] if is_regular else None


def is_valid(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def matching(pattern: str, use_ascii: str = "dw") -> str:
    """Return a Lark expression for the text that a regex matches whole."""
    return f"/(?u){regex_to_lark(pattern, use_ascii=use_ascii)}/"


def containing(pattern: str) -> str:
    """Return a Lark expression for the text in which a regex finds a match."""
    options = []
    for pieces in _branches(pattern):
        # An anchor inside a group cannot have text beside it, and a whole match is a match too.
        before = "" if "^" in pieces else TEXT
        after = "" if "$" in pieces else TEXT
        options.append(f"{before} {matching(''.join(pieces))} {after}")
    return any_of(options)


def _branches(pattern: str) -> list[list[str]]:
    """Return the pieces of each of a regex's outermost alternatives."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return branches
