"""Nothing that Python passes may make a kernel read or write outside its arguments."""

import sys
import threading

import numpy as np
import pytest
import torch

from bedplate.plugin import AttentionSpec, ExpertsSpec, Mamba2Spec, Step
from bedplate_cpu import _native
from bedplate_cpu.cache import CpuCache
from support.cpu_ops import make_config, make_ops, packed, randn

SPEC = AttentionSpec(num_heads=2, num_kv_heads=1, head_size=4, scale=1)
RECURRENT = Mamba2Spec(num_heads=1, num_groups=1, key_size=2, value_size=4, conv_width=2)
EXPERTS = ExpertsSpec(num_experts=2, top_k=3, intermediate_size=4)
X = randn(2, 8)


@pytest.fixture
def ops():
    return make_ops("portable")


def ids(*values):
    return torch.tensor(values)


def weight(ops, role, *shape):
    return packed(ops, role, randn(*shape))


def attention(ops, query=X, key=X[:, :4], layer=0, **step):
    defaults = {"query_lens": [2], "cached_lens": [0], "block_tables": [[0]]}
    cache = CpuCache(make_config([SPEC]), 2)
    batch = ops.prepare(Step(token_ids=[0, 0], rows=[], **defaults | step), cache)
    return ops.attention(query, key, key, batch, layer, SPEC)


def convolve(ops, layer, taps=3, state_slots=(0,)):
    step = Step(
        token_ids=[0, 0],
        query_lens=[2],
        cached_lens=[0],
        block_tables=[[0]],
        rows=[],
        state_slots=state_slots,
    )
    batch = ops.prepare(step, CpuCache(make_config([layer]), 2))
    return ops.causal_conv(X, weight(ops, "parameter", taps, 8), "silu", batch, 0, RECURRENT)


MISTAKES = [
    (lambda o: o.embed(ids(0, 5), weight(o, "embedding", 5, 8)), "out of range"),
    (lambda o: o.embed(ids(-1), weight(o, "embedding", 5, 8)), "out of range"),
    (lambda o: o.select_rows(X, ids(2)), "out of range"),
    (lambda o: o.rotary(X, ids(0, 3), weight(o, "rotary_table", 3, 4), 4), "out of range"),
    (lambda o: o.rotary(X, ids(0), weight(o, "rotary_table", 3, 4), 4), "number of tokens"),
    (lambda o: o.rotary(X, ids(0, 1), weight(o, "rotary_table", 3, 6), 4), "fit a head"),
    (lambda o: o.rotary(X, ids(0, 1), weight(o, "rotary_table", 3, 2), 3), "whole heads"),
    (lambda o: o.linear(X, weight(o, "linear", 4, 9)), "number of features"),
    (lambda o: o.linear(X, weight(o, "linear", 4, 8), weight(o, "bias", 3)), "bias"),
    (lambda o: o.rms_norm(X, weight(o, "norm", 3), 1e-5), "must divide"),
    (lambda o: o.layer_norm(X, weight(o, "norm", 8), weight(o, "bias", 4), 1e-5), "bias"),
    (lambda o: o.gated_activation(X[:, :7], "silu"), "number of features"),
    (lambda o: o.add(X, X[:1]), "number of tokens"),
    (lambda o: attention(o, block_tables=[[3]]), "outside the cache"),
    (lambda o: attention(o, block_tables=[[-1]]), "outside the cache"),
    (lambda o: attention(o, cached_lens=[15]), "too short"),
    (lambda o: attention(o, cached_lens=[-1]), "negative"),
    (lambda o: attention(o, block_tables=[]), "each sequence"),
    (lambda o: attention(o, query_lens=[3]), "number of tokens"),
    (lambda o: attention(o, key=X), "number of features"),
    (lambda o: attention(o, query=X[:, :6]), "whole query heads"),
    (lambda o: attention(o, layer=1), "no such layer"),
    (lambda o: attention(o, state_slots=[1]), "state slot is outside"),
    (lambda o: attention(o, state_slots=[0, 0]), "each sequence"),
    (lambda o: convolve(o, RECURRENT, state_slots=[]), "state slots"),
    (lambda o: convolve(o, RECURRENT, taps=4), "wrong shape"),
    (lambda o: convolve(o, SPEC), "another kind"),
    (lambda o: o.stacked_linear(X, weight(o, "stack", 3, 4, 4)), "number of features"),
    (lambda o: o.grouped_rms_norm(X, weight(o, "parameter", 8), 1e-5, 3), "these groups"),
    (lambda o: o.route(X, weight(o, "router", 2, 8), None, EXPERTS), "so many experts"),
    (lambda o: o.experts(X, X, *[weight(o, "stack", 8, 8, 8)] * 2, "silu", EXPERTS), "do not fit"),
    (lambda o: _native.Matrix(_native.Format.int16, 4, 4, np.zeros(8, np.uint8)), "wrong size"),
    (lambda o: _native.matrix_bytes(_native.Format.int16, 2**40, 2**40), "too large"),
    (lambda o: _native.Executor("avx9000", 1), "cannot run"),
]


@pytest.mark.parametrize(("mistake", "rule"), MISTAKES)
def test_a_mistake_is_refused(ops, mistake, rule):
    with pytest.raises(ValueError, match=rule):
        mistake(ops)


def test_the_last_slot_of_the_scratch_block_is_within_bounds(ops):
    assert attention(ops, cached_lens=[14], block_tables=[[2]]).shape == X.shape


@pytest.mark.parametrize("operand", [(2, 0, 4), (-1, 0, 4), (1, 1, 4), (1, -1, 4)])
def test_no_op_runs_if_a_later_one_is_wrong(ops, operand):
    out, x = np.zeros((1, 4), np.float32), np.ones((1, 4), np.float32)
    program = _native.Program()
    program.add((0, 0, 4), (1, 0, 4), (1, 0, 4))
    program.add((0, 0, 4), (1, 0, 4), operand)
    with pytest.raises(ValueError, match="buffer"):
        program.run(ops.executor, [out, x], [], None)
    assert not out.any()


def test_other_threads_run_while_a_program_does(ops):
    """The program counts up in place; holding the GIL would hide all but its start and end."""
    total, ones = np.zeros((64, 4096), np.float32), np.ones((64, 4096), np.float32)
    program, steps = _native.Program(), 4000
    for _ in range(steps):
        program.add((0, 0, 4096), (0, 0, 4096), (1, 0, 4096))
    runner = threading.Thread(target=program.run, args=(ops.executor, [total, ones], [], None))
    seen = set()
    runner.start()
    while runner.is_alive():
        seen.add(float(total[0, 0]))
    assert total[0, 0] == steps
    assert seen - {0, steps}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_share_one_openmp_runtime_with_torch():
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        paths = {line.split()[-1] for line in maps}
    # The oracles bring these two, each of which has a runtime under a name of its own.
    ours = {path for path in paths if "scikit_learn" not in path and "sentencepiece" not in path}
    assert len({path for path in ours if "libgomp" in path or "libomp" in path}) == 1
