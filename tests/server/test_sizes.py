"""Measuring JSON, held against what a parser finds in it."""

import json

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from bedplate_server.api import sizes

TEXT = st.text('\\"[{:,aé', max_size=6)
VALUES = st.recursive(
    TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=9
)


def flatten(value):
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return (
        [value, *(x for each in inner for x in flatten(each))] if type(inner) is list else [value]
    )


def test_counts_are_those_of_the_parsed_value(monkeypatch):
    @seed(0)
    @settings(max_examples=200, database=None, deadline=None)
    @given(VALUES, st.integers(1, 9))
    def check(value, slice_bytes):
        monkeypatch.setattr(sizes, "_SLICE_BYTES", slice_bytes)
        parts = flatten(value)
        containers = [each for each in parts if isinstance(each, list | dict)]
        assert sizes.count_punctuation(json.dumps(value).encode()) == (
            len(containers),
            sum(len(each) for each in containers if isinstance(each, dict)),
            sum(len(each) - 1 for each in containers if each),
        )
        assert sorted(map(repr, sizes.walk(value))) == sorted(map(repr, parts))

    check()


@seed(0)
@settings(max_examples=200, database=None, deadline=None)
@given(st.integers() | st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_is_never_counted_as_longer_than_it_is(number):
    assert len(json.dumps(number)) - 3 <= sizes.count_digits(number) <= len(json.dumps(number))
