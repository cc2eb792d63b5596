import importlib
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.nn import functional

from bedplate_hpu.simulator import GaudiSimulatorOptions, install_stand_in
from bedplate_testing.simulation import active_device
from simulation.child import Child

child = Child(__file__)
teardown_module = child.close

MIB = 1 << 20


def sdk(*, lazy=False, **options):
    os.environ["PT_HPU_LAZY_MODE"] = str(int(lazy))
    install_stand_in(GaudiSimulatorOptions(**options))
    for module in ("kernels", "normalization"):
        importlib.import_module(f"habana_frameworks.torch.hpex.{module}")
    return importlib.import_module("habana_frameworks.torch")


def on_hpu(*values):
    return torch.tensor(values).to("hpu")


def compiles(ht, work):
    with ht.hpu.metrics.metric_localcontext("graph_compilation") as metric:
        work()
    return dict(metric.stats())["TotalNumber"]


def compile_only(ht):
    return ht.internal.bridge_config.env_setting("PT_COMPILE_ONLY_MODE", True)


def graphed(ht, function, **options):
    module = torch.nn.Module()
    module.forward = function
    return ht.hpu.wrap_in_hpu_graph(module, **options)


def compiled(function, **options):
    return torch.compile(function, backend="hpu_backend", fullgraph=True, **options)


def attend(ht, *args):
    moved = (arg.to("hpu") if torch.is_tensor(arg) else arg for arg in args)
    return ht.hpex.kernels.FusedSDPA.apply(*moved).cpu()


def test_the_add_on_loads_without_torch_and_hpex_needs_its_own_import():
    code = """
import sys
from bedplate_hpu import simulator
assert simulator.bedplate_environment() == {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
assert "torch" not in sys.modules
simulator.install_stand_in()
import habana_frameworks.torch as ht, torch
assert ht.hpu is torch.hpu and not hasattr(ht, "hpex") and not ht.utils.internal.is_lazy()
from habana_frameworks.torch.hpex.kernels import FusedSDPA
assert ht.hpex.kernels.FusedSDPA is FusedSDPA
"""
    environment = {name: value for name, value in os.environ.items() if name != "PT_HPU_LAZY_MODE"}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


@child.runs
def test_it_offers_one_gaudi_and_no_other_calls():
    ht = sdk()
    ht.hpu.init()
    assert (ht.hpu.is_available(), ht.hpu.device_count()) == (True, 1)
    assert ht.hpu.get_device_name() == "GAUDI2"
    assert not hasattr(ht.hpu, "empty_cache")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("habana_frameworks.torch.hpex.optimizers")


@child.runs
def test_a_busy_card_is_available_but_cannot_be_taken():
    ht = sdk(busy=True)
    assert ht.hpu.is_available()
    for take in (ht.hpu.init, ht.hpu.get_device_name, ht.hpu.mem_get_info, lambda: on_hpu(1)):
        with pytest.raises(RuntimeError, match="Device acquire failed"):
            take()
    sdk().hpu.init()


@child.runs
def test_memory_readings_follow_the_tensors():
    ht = sdk(memory="8MiB")
    before = ht.hpu.memory_allocated()
    ht.hpu.reset_peak_memory_stats()
    kept = torch.zeros(MIB, dtype=torch.uint8, device="hpu")
    kept.clone()
    used = before + MIB
    assert ht.hpu.mem_get_info() == (8 * MIB - used, 8 * MIB)
    assert ht.hpu.memory_stats() == {"Limit": 8 * MIB, "InUse": used, "MaxInUse": used + MIB}
    ht.hpu.reset_peak_memory_stats()
    assert ht.hpu.max_memory_allocated() == used


@child.runs
def test_memory_runs_out_with_a_plain_runtime_error():
    sdk(memory="1MiB")
    with pytest.raises(RuntimeError, match=f"Allocation failed for size::{4 * MIB}") as caught:
        torch.empty(MIB, device="hpu")
    assert caught.type is RuntimeError


@child.runs
def test_either_seeding_call_seeds_the_card_and_only_torchs_the_host():
    ht = sdk()
    torch.manual_seed(3)
    first = torch.rand(4, device="hpu").tolist()
    torch.rand(1)
    host_state = torch.get_rng_state()
    ht.hpu.random.manual_seed_all(3)
    assert torch.rand(4, device="hpu").tolist() == first
    assert torch.equal(torch.get_rng_state(), host_state)


@child.runs
def test_the_profiler_takes_the_hpu_activity():
    sdk()
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.HPU]) as profile:
        on_hpu(1.0).exp()
    assert "aten::exp" in {event.name for event in profile.events()}


@child.runs
def test_several_ranks_pick_their_cards_by_local_rank():
    initialize = sdk().distributed.hccl.initialize_distributed_hpu
    with mock.patch.dict(os.environ, {"HABANA_VISIBLE_MODULES": "4,6"}):
        assert initialize(1, 0, 0) == (1, 0, 0)
        assert "HLS_MODULE_ID" not in os.environ
        with pytest.raises(AssertionError, match="no card for rank 2"):
            initialize(4, 2, 2)
        assert initialize(4, 3, 1) == (4, 3, 1)
        assert os.environ["HLS_MODULE_ID"] == "6"


@child.runs
def test_compile_only_mode_returns_garbage_and_writes_nothing():
    ht = sdk()
    step = compiled(lambda cache: cache.add_(1) * 2, dynamic=False)
    cache = on_hpu(1.0)
    with compile_only(ht):
        assert compiles(ht, lambda: step(cache)) == 1
        result = step(cache)
    assert result.isnan().all()
    assert compiles(ht, lambda: step(cache)) == 0
    assert cache.tolist() == [2]


@child.runs
def test_compile_only_mode_outlasts_an_exception():
    ht = sdk()
    with pytest.raises(ZeroDivisionError), compile_only(ht):
        raise ZeroDivisionError
    stuck = not active_device().launching
    active_device().launching = True
    assert stuck


@child.runs
def test_unknown_settings_and_metrics_are_refused():
    ht = sdk()
    with pytest.raises(KeyError), ht.internal.bridge_config.env_setting("PT_NO_SUCH", True):
        pass
    with pytest.raises(Exception, match="no metric"), ht.hpu.metrics.metric_localcontext("other"):
        pass


@pytest.mark.parametrize(
    "options", [{"dynamic": False}, {"dynamic": True, "options": {"force_static_compile": True}}]
)
@child.runs
def test_the_backend_compiles_once_for_each_shape(options):
    ht = sdk()
    torch._dynamo.reset()
    double = compiled(lambda x: x * 2, **options)
    sizes = (2, 3, 2, 4, 3)
    counts = [compiles(ht, lambda n=n: double(torch.ones(n, device="hpu"))) for n in sizes]
    assert counts == [1, 1, 0, 1, 0]
    assert double(on_hpu(1.0, 2.0)).tolist() == [2, 4]


@child.runs
def test_op_by_op_work_is_not_counted():
    ht = sdk()
    assert compiles(ht, lambda: (torch.ones(77, device="hpu").exp(), ht.hpu.synchronize())) == 0


@child.runs
def test_each_mode_lacks_the_others_graphs():
    assert not hasattr(sdk().hpu, "wrap_in_hpu_graph")
    assert sdk(lazy=True).utils.internal.is_lazy()
    with pytest.raises(RuntimeError, match="does not work in lazy mode"):
        compiled(lambda x: x - 1)(on_hpu(1.0))


@child.runs
def test_lazy_mode_compiles_each_new_run_of_ops_when_it_is_launched():
    ht = sdk(lazy=True)
    ht.core.mark_step()
    short, long = on_hpu(1.0, 2.0), on_hpu(1.0, 2.0, 3.0)
    assert compiles(ht, short.sinh) == 0
    assert compiles(ht, ht.core.mark_step) == 1
    assert compiles(ht, lambda: (short.sinh(), ht.hpu.synchronize())) == 0
    assert compiles(ht, lambda: long.sinh().cpu()) == 1
    assert compiles(ht, lambda: long.sinh().sinh().cpu()) == 1
    assert compiles(ht, lambda: long[:2].cpu()) == 1
    assert compiles(ht, long.cpu) == 0


class Write(NamedTuple):
    slots: torch.Tensor
    values: tuple[torch.Tensor, ...]
    times: int
    unused: None = None


@pytest.mark.parametrize("disable_tensor_cache", [False, True])
@child.runs
def test_a_graph_replays_on_new_values_into_the_same_outputs(disable_tensor_cache):
    ht = sdk(lazy=True)
    cache, python_state = torch.zeros(3, device="hpu"), [100]

    def forward(write):
        cache.index_copy_(0, write.slots, write.values[0] * write.times)
        ht.core.mark_step()
        return cache.sum() + python_state.pop()

    module = graphed(ht, forward, disable_tensor_cache=disable_tensor_cache)
    first_write = Write(on_hpu(0), (on_hpu(1.0),), 2)
    first = module(first_write)
    assert first.item() == 102
    before = active_device().compiles
    assert module(Write(on_hpu(2), (on_hpu(4.0),), 2)) is first
    assert (first.item(), cache.tolist()) == (110, [2, 0, 8])
    assert active_device().compiles == before
    assert first_write.slots.item() == (0 if disable_tensor_cache else 2)


@dataclass(frozen=True)
class Holder:
    tensor: torch.Tensor


@child.runs
def test_a_graph_is_captured_again_when_an_argument_changes():
    ht = sdk(lazy=True)
    module = graphed(ht, lambda x, other: x + 1, disable_tensor_cache=True)
    x, longer = on_hpu(1.0, 2.0), on_hpu(1.0, 2.0, 3.0)
    holders = [Holder(x), Holder(x.cpu().to("hpu"))]
    calls = [(x, 1), (x, 2), (longer, 1), (longer[1:], 1), *((x, holder) for holder in holders)]
    ht.core.mark_step()
    for expected in (1, 0):
        counts = [compiles(ht, lambda call=call: module(*call)) for call in calls]
        assert counts == [expected] * len(calls)


@child.runs
def test_graphs_are_bypassed_on_request_and_beyond_the_most():
    ht = sdk(lazy=True)
    module = graphed(ht, lambda x: x + 1, max_graphs=1)
    x, other = on_hpu(1.0), on_hpu(1.0, 2.0)
    assert module(x) is module(x) is not module(x, bypass_hpu_graphs=True)
    assert module(other) is not module(other)


@child.runs
def test_a_graph_captured_in_compile_only_mode_works_afterwards():
    ht = sdk(lazy=True)
    cache = on_hpu(0.0)
    module = graphed(ht, lambda x: cache.add_(x) * 2, disable_tensor_cache=True)
    with compile_only(ht):
        assert module(on_hpu(7.0)).cpu().isnan().all()
    assert compiles(ht, lambda: module(on_hpu(1.0))) == 0
    assert module(on_hpu(1.0)).item() == 4


@pytest.mark.parametrize(("disable_tensor_cache", "held_mib"), [(True, 1), (False, 3)])
@child.runs
def test_graphs_hold_memory_until_they_are_cleared(disable_tensor_cache, held_mib):
    ht = sdk(lazy=True)
    before = ht.hpu.memory_allocated()
    weights = [torch.ones(MIB // 4, device="hpu")]
    module = graphed(
        ht, lambda: weights[0].exp().exp().sum(), disable_tensor_cache=disable_tensor_cache
    )
    module()
    ht.hpu.reset_peak_memory_stats()
    module()
    weights.clear()
    assert (ht.hpu.max_memory_allocated() - before) // MIB == 3
    assert (ht.hpu.memory_allocated() - before) // MIB == held_mib
    module.clear_cache()
    assert ht.hpu.memory_allocated() == before


@child.runs
def test_attention_equals_torchs_with_fewer_kv_heads_and_either_mask():
    ht = sdk()
    q, k, v = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    keep = torch.ones(1, 1, 3, 5, dtype=torch.bool).tril(2)
    for mask, scale in ((None, None), (keep, 0.7), (torch.randn(2, 1, 3, 5), None)):
        expected = functional.scaled_dot_product_attention(
            q, k, v, mask, scale=scale, enable_gqa=True
        )
        torch.testing.assert_close(attend(ht, q, k, v, mask, 0.0, False, scale), expected)


@child.runs
def test_causal_masks_align_top_left():
    q, k, v = torch.randn(1, 1, 1, 8), torch.randn(1, 1, 5, 8), torch.randn(1, 1, 5, 8)
    assert torch.equal(attend(sdk(), q, k, v, None, 0.0, True), v[:, :, :1])


@pytest.mark.parametrize(("side", "valid"), [("right", slice(0, 3)), ("left", slice(2, 5))])
@child.runs
def test_valid_lengths_hide_the_padding(side, valid):
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    lengths = torch.tensor([3], dtype=torch.int32)
    actual = attend(sdk(), q, k, v, None, 0.0, True, None, "fast", True, lengths, side)
    expected = functional.scaled_dot_product_attention(
        q[:, :, valid], k[:, :, valid], v[:, :, valid], is_causal=True
    )
    torch.testing.assert_close(actual[:, :, valid], expected)


@child.runs
def test_attention_refuses_what_the_card_would():
    ht = sdk()
    x, mask = torch.ones(1, 2, 3, 8), torch.zeros(1, 1, 3, 3)
    refusals = {
        "batch, heads, seq, dim": (x[0], x[0], x[0]),
        "one dtype": (x, x.bfloat16(), x),
        "do not match": (x, x[..., :4], x),
        "must be 4-D": (x, x, x, mask[0, 0]),
        "additive or bool": (x, x, x, mask.int()),
        "not both": (x, x, x, mask, 0.0, True),
        "softmax mode 'fp32'": (x, x, x, None, 0.0, False, None, "fp32"),
        "needs is_causal": (x, x, x, mask, 0.0, False, None, "fast", True, torch.tensor([3])),
    }
    for message, args in refusals.items():
        with pytest.raises(RuntimeError, match=message):
            attend(ht, *args)
    with pytest.raises(TypeError):
        ht.hpex.kernels.FusedSDPA.apply(x, x, x, is_causal=True)


@child.runs
def test_the_norm_equals_torchs_on_three_axes():
    norm = sdk().hpex.normalization.FusedRMSNorm.apply
    x, weight = torch.randn(1, 3, 8), torch.randn(8)
    actual = norm(x.to("hpu"), weight.to("hpu"), 0.1)
    torch.testing.assert_close(actual.cpu(), functional.rms_norm(x, (8,), weight, 0.1))
    with pytest.raises(RuntimeError, match="3-D"):
        norm(x[0].to("hpu"), weight.to("hpu"), 0.1)


@child.runs
def test_rotation_pairs_halves_or_neighbours_and_any_float32_wins():
    kernels = sdk().hpex.kernels
    rotate, modes = kernels.apply_rotary_pos_emb, kernels.RotaryPosEmbeddingMode
    x = on_hpu(1.0, 2.0, 3.0, 4.0).bfloat16().view(1, 1, 4)
    cos, sin = torch.full_like(x, 10), torch.ones_like(x)
    assert rotate(x, cos, sin, None, 0, modes.BLOCKWISE).tolist() == [[[7, 16, 31, 42]]]
    assert rotate(x, cos, sin, None, 0, modes.PAIRWISE).tolist() == [[[8, 21, 26, 43]]]
    assert rotate(x, cos, sin).dtype == torch.bfloat16
    assert rotate(x, cos.float(), sin).dtype == torch.float32
    with pytest.raises(RuntimeError, match="tokens, 1, dim"):
        rotate(x, cos[..., :2], sin[..., :2])


@child.runs
def test_the_fused_kernels_compile_whole_if_recompute_mode_is_given():
    ht = sdk()

    def layer(x, recompute):
        x = ht.hpex.normalization.FusedRMSNorm.apply(x, x[0, 0], 0.1)
        x = ht.hpex.kernels.apply_rotary_pos_emb(x, x[:, :1], x[:, 1:])[None]
        return ht.hpex.kernels.FusedSDPA.apply(x, x, x, None, 0.0, True, None, "fast", recompute)

    x = torch.randn(3, 2, 8).to("hpu")
    assert torch.equal(compiled(layer, dynamic=False)(x, True), layer(x, True))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(layer, dynamic=False)(x, None)
