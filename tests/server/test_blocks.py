"""The step from deltas to blocks, on which the Responses and Messages APIs are built."""

import pytest

from bedplate import Delta, Logprob, ToolCallDelta
from bedplate_server.api.blocks import Blocks

VOCABULARY = [b"", b"Hm", b"</think>", b"So", b" ", b"<end>"]
OPENS = ToolCallDelta(index=0, id="abcdefghi", name="f", arguments='{"a":')
CLOSES = ToolCallDelta(index=0, arguments="1}")


def delta(token_id=0, finish_reason=None, **parts):
    logprobs = [Logprob(token_id=token_id, logprob=0.0, top={})]
    return Delta(
        index=0,
        text="",
        token_ids=[token_id],
        logprobs=logprobs,
        finish_reason=finish_reason,
        **parts,
    )


def collect(*deltas):
    blocks = Blocks(VOCABULARY)
    events = [(e.step, e.block.index, e.text) for each in deltas for e in blocks.add(each)]
    return blocks, events


def test_one_delta_may_end_a_call_and_start_every_kind_of_block():
    second = ToolCallDelta(index=1, id="jklmnopqr", name="g", arguments="{}")
    last = delta(0, "stop", reasoning="Hm", content="So", tool_calls=[CLOSES, second])
    blocks, events = collect(delta(tool_calls=[OPENS]), last)
    pieces = [['{"a":', "1}"], ["Hm"], ["So"], ["{}"]]
    assert events == [
        event
        for at, texts in enumerate(pieces)
        for event in [("start", at, ""), *(("grow", at, t) for t in texts), ("end", at, "")]
    ]
    assert [(block.kind, block.name) for block in blocks.items] == [
        ("call", "f"),
        ("reasoning", ""),
        ("text", ""),
        ("call", "g"),
    ]


@pytest.mark.parametrize(
    ("last", "ending", "is_cut"),
    [
        (delta(0, "stop", tool_calls=[CLOSES]), "tool_calls", False),
        (delta(0, "stop", tool_calls=[CLOSES], stop_reason="x"), "tool_calls", False),
        (delta(0, "stop", stop_reason="x"), "stop", True),
        (delta(0, "length"), "length", True),
        (delta(0, "length", tool_calls=[CLOSES]), "length", False),
        (delta(0, "length", tool_calls=[CLOSES], content="And"), "length", True),
    ],
)
def test_how_a_reply_ends(last, ending, is_cut):
    blocks, _ = collect(delta(tool_calls=[OPENS]), last)
    assert (blocks.ending, blocks.items[-1].is_cut) == (ending, is_cut)


def test_a_text_has_the_logprobs_of_its_own_tokens():
    marker, held, end = delta(2), delta(4), delta(5, "stop", content=" ")
    blocks, _ = collect(delta(1, reasoning="Hm"), marker, delta(3, content="So"), held, end)
    assert [entry.token_id for entry in blocks.items[-1].logprobs] == [3, 4]
