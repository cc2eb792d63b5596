import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from bedplate.engine.stops import StopFilter, StopMatcher


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    tokens=st.lists(st.text("abc", max_size=3), max_size=12),
    min_tokens=st.integers(0, 4),
)
def test_text_ends_before_the_first_stop_and_waits_only_while_it_must(stops, tokens, min_tokens):
    stop_filter, sent, text = StopFilter(StopMatcher(stops)), "", ""
    for count, token in enumerate(tokens, 1):
        old, text = len(text), text + token
        sent += stop_filter.push(token, may_stop=count > min_tokens)
        starts = [
            start
            for stop in stops
            for start in range(len(text))
            if text.startswith(stop, start) and start + len(stop) > old and count > min_tokens
        ]
        if starts:
            assert sent + stop_filter.flush() == text[: min(starts)]
            assert text.startswith(stop_filter.found, min(starts))
            return
        assert stop_filter.found is None
        beginnings = [stop[:size] for stop in stops for size in range(len(stop))]
        assert sent == text.removesuffix(max(filter(text.endswith, beginnings), key=len))
    assert sent + stop_filter.flush() == text


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(
    stops=st.lists(st.text("a🦉<", min_size=1, max_size=4), min_size=1, max_size=3),
    tokens=st.lists(st.tuples(st.text("a🦉<", min_size=1, max_size=2), st.booleans()), max_size=10),
)
def test_a_skipped_token_is_matched_but_never_sent(stops, tokens):
    stop_filter, sent = StopFilter(StopMatcher(stops)), ""
    text, spelt, places = "", "", []
    for token, is_skipped in tokens:
        new, skipped = ("", token) if is_skipped else (token, "")
        sent += stop_filter.push(new, may_stop=True, skipped=skipped)
        places += [len(text) + min(index, len(new)) for index in range(len(token))]
        text, spelt = text + new, spelt + token
        starts = [text.find(stop) for stop in stops if stop in text]
        starts += [places[spelt.find(stop)] for stop in stops if stop in spelt]
        assert bool(stop_filter.found) == bool(starts)
        if starts:
            text = text[: min(starts)]
            break
    assert sent + stop_filter.flush() == text


def test_work_for_a_token_does_not_grow_with_the_stops():
    def count_calls(stops):
        stop_filter, calls = StopFilter(StopMatcher(stops)), []
        stop_filter.push("a" * 1100, may_stop=True)
        sys.setprofile(lambda *event: calls.append(None))
        try:
            for _ in range(10):
                stop_filter.push("aaaa", may_stop=True)
        finally:
            sys.setprofile(None)
        return len(calls)

    many = ["a" * 1023 + "b", *("a" * size + "b" * (1024 - size) for size in range(1, 64))]
    assert count_calls(many) <= count_calls(["aab"])
