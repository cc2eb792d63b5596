"""What a user types, on a machine without a card."""

import json

import pytest

from bedplate import DeviceError
from bedplate.plugin import Placement
from bedplate_hpu.device import HpuDevice
from bedplate_hpu.options import HpuOptions
from bedplate_hpu.probe import probe
from support.marks import slow
from support.simulated import bedplate

without_a_card = pytest.mark.skipif(probe().present, reason="this machine has a Gaudi")


@pytest.mark.slow
def test_a_real_model_answers():
    typed = "--device hpu --simulate --temperature 0 --max-tokens 12"
    typed += " --max-model-len 256 --max-num-seqs 2"
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # Without "Be brief", whether the reply ends here is nearly a tie, which rounding could decide.
    result = bedplate("run", model, "What is the capital of France? Be brief.", *typed.split())
    assert result.stdout == "The capital of France is Paris.\n"
    assert result.stderr == "hpu (simulated): 40 tokens in, 8 out\n"


@pytest.mark.parametrize(
    "flags",
    [
        slow("--only attention,cache,padding,generation"),
        slow(""),
        # The other checks do not depend on these options.
        slow(
            "-o hpu.mode=lazy "
            "--only compiles,padding,dummy-steps,graph,warm-up,state,sleep,swap,close"
        ),
        slow("-o hpu.mode=eager --only padding,generation,sleep"),
        slow(
            "-o hpu.contiguous=true --only compiles,cache,padding,generation,warm-up,long-context"
        ),
    ],
)
def test_the_conformance_kit_passes(flags):
    result = bedplate("check", "--device", "hpu", "--simulate", *flags.split())
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_plan_counts_the_buckets_and_compiles_none(llama):
    typed = "--device hpu --simulate --max-num-seqs 2 -o simulator.memory=64MiB --json"
    plan = json.loads(bedplate("plan", llama, *typed.split()).stdout)
    assert plan["facts"]["shapes"] == "8 buckets (4 prompt, 4 decode), exponential"
    assert plan["warm_ups"][0]["summary"] == "8 buckets (4 prompt, 4 decode) to compile"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        pytest.param("", "no Gaudi card|--simulate", marks=without_a_card),
        ("--simulate -o simulator.busy=true", "No Gaudi card is free|HABANA_VISIBLE_MODULES"),
        ("--simulate -o simulator.memory=100KiB", "out of memory for the weight|smaller model"),
        slow(
            "--simulate -o simulator.memory=400KiB", "out of memory in the largest step|Lower max_"
        ),
        slow(
            "--simulate --memory-utilization 0.00001", "smallest KV cache|raise memory_utilization"
        ),
    ],
)
def test_errors_are_short_and_give_the_next_step(llama, flags, words):
    result = bedplate("run", llama, "Hello", "--device", "hpu", *flags.split())
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert all(word in line for word in words.split("|")), line


@without_a_card
def test_an_sdk_that_does_not_load_is_explained():
    with pytest.raises(DeviceError, match=r"habana_frameworks\.torch does not load.*Docker"):
        HpuDevice(HpuOptions(), Placement())
