import pytest
import torch

from bedplate import Engine
from bedplate.builtin.models.llama import Llama
from bedplate.plugin import Manifest, Ops, SequenceShape, hookimpl
from bedplate_cpu import _native, graph
from bedplate_cpu.fusion import fuse
from bedplate_cpu.recording import record
from bedplate_cpu.selection import select_early
from support.reference_device import ReferenceDevice

TOKENS = list(range(3, 90))


class Replacing:
    """A plugin whose model has these ops after the embedding."""

    manifest = Manifest(contract=1, name="replacing")

    def __init__(self, extra):
        class Extended(Llama):
            def embed(self, batch):
                return extra(self, super().embed(batch))

        self._model = Extended

    @hookimpl
    def bedplate_models(self):
        return {"LlamaForCausalLM": self._model}


def run(folder, *plugins, **settings):
    with Engine(folder, plugins=plugins, dtype="float32", **settings) as engine:
        return engine.logits(TOKENS), engine.plan.facts


def run_every_way(folder, extra):
    """Return the facts of a recorded and an eager engine, having checked that they are right."""
    recorded, facts = run(folder, Replacing(extra), device="cpu")
    eager, eager_facts = run(folder, Replacing(extra), device="cpu", enforce_eager=True)
    reference, _ = run(folder, Replacing(extra), ReferenceDevice())
    assert torch.equal(recorded, eager)
    torch.testing.assert_close(recorded, reference, rtol=0, atol=5e-4)
    return facts, eager_facts


@pytest.mark.parametrize(("eager", "fewest", "most"), [(False, 1, 1), (True, 25, 30)])
def test_a_step_is_one_native_call_unless_eager(tiny, monkeypatch, eager, fewest, most):
    runs = []

    class Counting(_native.Program):
        def run(self, *arguments):
            runs.append(self)
            super().run(*arguments)

    monkeypatch.setattr(graph._native, "Program", Counting)
    with Engine(tiny, device="cpu", enforce_eager=eager) as engine:
        runs.clear()
        engine.logits(TOKENS[:20])
    assert fewest <= len(runs) <= most


def test_after_the_last_attention_only_the_wanted_rows_are_computed(tiny):
    kernels = []

    class Inspecting:
        @hookimpl
        def bedplate_warm_up(self, runner):
            recording = fuse(select_early(record(runner.model, runner.model.ops)))
            kernels.extend(call.kernel for x, call in recording.calls.items() if x.is_selected)

    run(tiny, Inspecting(), device="cpu")
    assert kernels == ["select_rows"] * 2 + ["linear"] * 4


def test_an_op_with_no_kernel_runs_in_torch_and_the_plan_says_so(tiny):
    def extra(model, x):
        first, second = model.ops.split(x, (24, 40))
        return model.ops.apply("swap", lambda a, b: torch.cat([b, -a], dim=1), first, second)

    facts, eager_facts = run_every_way(tiny, extra)
    assert facts["fallback to torch"] == eager_facts["fallback to torch"] == "swap"
    assert "2 native calls" in facts["graph"]


def test_fusion_keeps_results_that_are_used_twice_and_the_order_of_ops(tiny):
    def extra(model, x):
        ops, square = model.ops, model.weights["layers.0.attention_output"]
        normed = ops.rms_norm(x, model.weights["final_norm"], 1e-5)
        twice = ops.linear(normed, square)
        activated_last = ops.activation(ops.add(ops.linear(twice, square), normed), "silu")
        activated_twice = ops.activation(ops.activation(ops.linear(x, square), "gelu"), "silu")
        added_twice = ops.add(ops.add(ops.linear(x, square), ops.linear(twice, square)), x)
        doubled = ops.linear(activated_last, square)
        return ops.add(ops.add(ops.add(doubled, doubled), activated_twice), added_twice)

    assert "one native call" in run_every_way(tiny, extra)[0]["graph"]


@pytest.mark.parametrize(
    "extra",
    [lambda model, x: x * 2, lambda model, x: x if x.shape[0] == 0 else model.ops.add(x, x)],
    ids=["uses torch", "branches on the tokens"],
)
def test_a_model_that_cannot_be_recorded_runs_op_by_op(tiny, extra):
    assert "cannot be recorded" in run_every_way(tiny, extra)[0]["graph"]


def test_ops_that_a_plugin_wrapped_are_not_bypassed(tiny):
    class Negated(Ops):
        def logits(self, x, head):
            return -super().logits(x, head)

    class Wrapping:
        @hookimpl(wrapper=True)
        def bedplate_ops(self):
            return Negated((yield))

    logits, facts = run(tiny, Wrapping(), device="cpu")
    assert torch.equal(logits, -run(tiny, device="cpu")[0])
    assert "Negated" in facts["graph"]


def test_a_step_past_the_limits_and_weights_that_moved_both_work(tiny):
    class Meddling:
        @hookimpl
        def bedplate_warm_up(self, runner, run_step):
            run_step([SequenceShape(query_len=200)])
            runner.release({"weights"})
            norm = runner.model.weights["final_norm"]
            norm.data = runner.model.ops.pack(norm.spec, -runner.model.ops.unpack(norm))
            runner.restore({"weights"})

    logits, _ = run(tiny, Meddling(), device="cpu", max_num_batched_tokens=16)
    assert torch.equal(logits, -run(tiny, device="cpu")[0])
