"""The kit rejects each broken plugin, for the right reason."""

import re

import pytest

from bedplate import DeviceError
from bedplate_testing.kit.catalog import CHECKS
from bedplate_testing.kit.driver import run_checks
from bedplate_testing.kit.target import Target
from support.marks import slow

# The plugin, the check that must fail, and what it must say: expected, happened, where.
FLAWS = [
    ("forgets-eps", "ops", r"rms_norm .* where eps matters.*further off.*Ops\.rms_norm"),
    ("approximates-gelu", "ops", r"In float32, activation .* by gelu_tanh.*Ops\.activation"),
    ("drops-the-tail", "ops", r"linear of \[1, 66\].*Ops\.linear"),
    ("wrong-in-bfloat16", "ops", r"In bfloat16, add .*Ops\.add"),
    ("adds-in-place", "ops", r"add .* leaves its arguments alone.*changed argument 1"),
    ("borrows-the-file", "ops", r"is copied by pack.*Ops\.pack"),
    ("ignores-the-window", "attention", r"a window of 13, attention matches"),
    ("reads-stale-rows", "attention", r"heads of 64, attention matches"),
    ("not-so-plain", "attention", r"read_block finds the keys and values"),
    ("misses-a-bucket", "compiles", r"query_lens=\[1, 1, 1\].*by the runner, went from 2 to 3"),
    ("aliased-blocks", "cache", r"Writing block 0 of layer 0.*Row 0 of block 1 in layer 0"),
    ("shared-layers", "cache", r"Writing block 0 of layer 0.*Row 0 of block 0 in layer 1"),
    ("copies-backwards", "cache", r"Block 0 of layer 0 is wrong.*copy_blocks"),
    ("lends-its-blocks", "cache", r"read_block returns copies"),
    ("not-so-plain", "cache", r"In the plain layout.*cache_layout"),
    ("pads-into-block-0", "padding", r"query_lens=\[1, 1, 1\].*Row 0 of block 0 .*scratch_block"),
    ("pads-into-a-neighbour", "padding", r"query_lens=\[1, 1, 1\].*Row 0 of block"),
    ("dummies-in-block-0", "dummy-steps", r"the dummy form of.*Row 0 of block 0"),
    ("random-dummies", "dummy-steps", r"random state.*generator of random moved"),
    ("stale-inputs", "graph", r"match the eager model's in a step with query_lens=\[1, 1, 1, 1\]"),
    ("claims-invariance", "invariance", r"bit-identical.*differ by"),
    ("clears-on-first-sight", "generation", r"Among requests .* match the reference"),
    ("warms-up-again", "warm-up", r"A second warm-up compiles nothing"),
    ("half-warm", "warm-up", r"After a warm-up that failed midway.*went from 1 to 2"),
    ("reseeds-the-host", "warm-up", r"after warm-up.*generator of torch moved"),
    ("warms-up-on-live-blocks", "warm-up", r"after warm-up.*block 1 in layer 0"),
    ("mishandles-gpt2", "models", r"The logits of GPT-2 match"),
    ("hard-codes-eps", "models", r"The logits of Llama match"),
    ("hard-codes-theta", "models", r"The logits of Llama match"),
    ("shifts-positions", "models", r"The keys that Llama caches in layer 0.*the positions"),
    ("truncates", "ops", r"In bfloat16, linear .*too small.*Truncating"),
    ("truncates-in-its-runner", "models", r"In bfloat16, the logits of Llama .*too small"),
    ("right-only-in-bfloat16", "models", r"The logits of Llama match .*within 0\.001"),
    ("zeros-in-int4", "capabilities", r"logits of a model with quantization=int4"),
    ("ignores-a-declared-feature", "features", r"logits of a model that needs 'qkv-bias'"),
    ("caps-no-scores", "features", r"The logits of Gemma 2 match"),
    ("copies-no-state", "generation", r"Among requests .* [1-9]\d* of them cached, match"),
    ("sees-one-too-few", "encoder", r"In ModernBERT, the embeddings .* match"),
    ("mirrors-the-bias", "encoder", r"In MPNet, the embeddings .* match"),
    ("trips-over-an-ending", "sequence-ids", r"KeyError.*broken\.py:\d+"),
    ("sorts-the-ids", "sequence-ids", r"keeps its ids.*The innermost runner got"),
    ("drops-the-ids", "sequence-ids", r"keeps its ids.*sequence_ids=\[\]"),
    ("calls-all-padding", "sequence-ids", r"keeps its ids.*sequence_ids=\[-1, "),
    ("decodes-without-adapters", "adapters", r"the logits with the adapter 'all' are right"),
    ("decodes-at-plain-positions", "images", r"with images, the logits after a prompt match"),
    ("never-looks-ahead", "images", r"see each other, a prompt's logits match"),
    ("sees-padded-patches", "images", r"over 31 of 50 rows.*Ops\.patch_attention"),
    ("captures-any-model", "torch-models", r"Model\.forward, although the capture is 'none'"),
    ("takes-any-model-apart", "torch-models", r"Model\.embed, although the capture is 'whole'"),
    ("ignores-min-p", "sampling", r"'min_p': 0\.2}, the device chooses the host's tokens"),
    ("never-samples", "sampling", r"It left every row to the host"),
    ("ignores-zeros", "schemes", r"4 bits with zeros keeps its values.*Ops\.adopt"),
    ("adopts-nothing", "schemes", r"Each one was declined"),
    ("never-frees-a-weight", "sleep", r"level 1 frees the device.*Ops\.drop"),
    ("routes-without-its-bias", "ops", r"route of .*Ops\.route"),
    ("leaks-state", "state", r"Qwen3\.5, in slots that were used before, match"),
    ("pads-into-slot-0", "state", r"logits of Qwen3\.5 match .*query_lens=\[1, 1, 1\]"),
    ("dummies-in-slot-0", "state", r"Qwen3\.5, between dummy steps, match"),
    ("loses-rotated-keys", "latent", r"The keys that DeepSeek-V2 caches in layer 0"),
    ("writes-no-rotated-keys", "latent", r"read, cleared and written back, match"),
    ("mixes-sequences", "encoder", r"embeddings of inputs of mixed lengths match"),
    ("overrules-what-it-declares", "capabilities", r"dtype=float32.*changed it to bfloat16"),
    ("trips-over-fp8", "capabilities", r"fp8, which is not declared.*KeyError.*broken\.py:\d+"),
    ("skips-quantising", "capabilities", r"quantization=int8.*has no effect"),
    (
        "quantises-badly",
        "capabilities",
        r"quantization=int8, layers\.0\.qkv comes back.*off by 0\.27",
    ),
    ("keeps-stale-addresses", "sleep", r"still holds the keys of layer 0.*Runner\.release"),
    ("keeps-stale-copies", "sleep", r"After waking from level 1, no graph uses stale addresses"),
    ("remembers-the-first-model", "swap", r"Llama with other weights, swapped in, match"),
    ("drifts-when-saved", "save", r"Saved and loaded with quantization=None.*differ by"),
    ("profiles-on-another-clock", "profile", r"It has 1, and none is within a second"),
    ("overstated-budget", "budget", r"what other programs and the weights leave.*67,108,864"),
    ("ignores-utilization", "budget", r"memory_utilization=0\.9"),
    ("understated-cache", "budget", r"bytes that were reported.*takes at least"),
    ("small-workspace", "budget", r"The largest step runs.*holds 1024 tokens.*broken\.py:\d+"),
    ("narrow-slots", "long-context", r"a sequence in blocks \d+ to \d+"),
    ("hoards-its-cache", "close", r"Closing gives back.*MiB is still in use"),
    ("fails-to-close", "close", r"closes without an error.*double free"),
    ("blind-to-memory", "close", r"a leak would not show.*Device\.memory"),
]
SLOW_FLAWS = [
    ("adds-no-bias", "features", r"a model that needs 'added-biases' match"),
    ("has-no-sinks", "features", r"The logits of gpt-oss match"),
    ("clamps-nothing", "features", r"The logits of gpt-oss match"),
    ("shares-the-wrong-layer", "features", r"The logits of Gemma 4 match"),
    ("scales-no-features", "features", r"The logits of Gemma 4 without shared layers match"),
    ("reads-one-table", "generation", r"Among requests .* match the reference"),
    ("ends-no-sequence", "sequence-ids", r"no place for another sequence"),
    ("skips-the-innermost", "torch-models", r"reaches the innermost runner.*It got 0 tokens"),
    ("narrows-every-tensor", "torch-models", r"float32.*packed as torch\.bfloat16.*Ops\.pack"),
    ("pads-without-endings", "sequence-ids", r"\[1, 1, 1\].* keeps its ended_ids.*got \[\]"),
]
# These need a process of their own: one without torch, or with a simulated device.
FLAWS_IN_A_CHILD = [
    ("probes-with-torch", "probe", False, r"It imports torch.*broken\.py:\d+"),
    ("probes-with-sdk", "probe", False, r"It imports acme_sdk.*broken\.py:\d+"),
    ("hides-its-compiles", "compiles", True, r"by the simulator, went from 3 to 4"),
    ("keeps-its-buffers", "sleep", True, r"level 1 frees the device.*KiB is still in use"),
    ("forgets-to-reduce", "ranks", False, r"With tensor_parallel_size=2, the logits .*all_reduce"),
    ("hoards-its-weights", "close", True, r"KiB is still in use"),
]


def assert_fails(result, reason):
    failure = result.failure
    assert failure, "the check passed"
    assert re.search(reason, f"{failure.expected} {failure.happened} {failure.where}"), failure


@pytest.mark.parametrize(
    ("device", "name", "reason"),
    [*FLAWS, *(slow(*each) for each in SLOW_FLAWS)],
    ids=[d for d, *_ in FLAWS + SLOW_FLAWS],
)
def test_a_flaw_is_found(check_here, device, name, reason, monkeypatch):
    monkeypatch.setattr("conformance.broken._hoard", [])
    assert_fails(check_here(device, name), reason)


@pytest.mark.parametrize(
    ("device", "name", "simulate", "reason"),
    FLAWS_IN_A_CHILD,
    ids=[d for d, *_ in FLAWS_IN_A_CHILD],
)
def test_a_flaw_is_found_in_a_fresh_process(device, name, simulate, reason):
    report = run_checks(Target(device=device, settings={"simulate": simulate}), [name])
    assert report.subject.simulated == simulate
    assert_fails(*report.results, reason)


def test_every_check_is_seen_to_fail():
    assert {name for _, name, *_ in FLAWS + FLAWS_IN_A_CHILD} == set(CHECKS)


def test_a_flaw_in_a_runner_plugin_is_found(check_here):
    assert_fails(check_here("acme", "graph", runner="reversing"), "match the eager model's")


def test_a_crash_fails_its_check_and_the_rest_still_run():
    crashed, later = run_checks(Target(device="crashes"), ["padding", "cache"]).results
    assert_fails(crashed, "killed by signal 9")
    assert "fatal fault in the copy engine" in crashed.failure.trace
    assert (later.name, later.failure) == ("padding", None)


def test_a_hang_ends_in_an_error():
    with pytest.raises(DeviceError, match=r"'hangs' could not start: .* no answer in 0\.5 s"):
        run_checks(Target(device="hangs"), timeout_s=0.5)
