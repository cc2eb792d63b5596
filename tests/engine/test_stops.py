from hypothesis import given, settings
from hypothesis import strategies as st

from bedplate.engine.stops import StopFilter


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(
    stops=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    tokens=st.lists(st.text("abc", max_size=3), max_size=12),
    min_tokens=st.integers(0, 4),
)
def test_text_ends_before_the_first_stop_and_waits_only_while_it_must(stops, tokens, min_tokens):
    stop_filter, sent, text = StopFilter(stops), "", ""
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
