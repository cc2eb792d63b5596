import importlib
import subprocess
import sys
from itertools import accumulate

import pytest
import torch
from torch.nn import functional

from bedplate_ascend.simulator import AscendSimulatorOptions, install_stand_in
from bedplate_testing.simulation import active_device
from simulation.child import Child

child = Child(__file__)
teardown_module = child.close

MIB = 1 << 20
ND, NZ = 2, 29
A2 = 223
HEADS, KV_HEADS, HEAD_SIZE, BLOCK = 6, 2, 32, 16
SCALE = 0.3
SIZES = {"num_heads": HEADS, "num_kv_heads": KV_HEADS, "scale_value": SCALE}


def sdk(*, prepared=True, **options):
    install_stand_in(AscendSimulatorOptions(**options))
    torch_npu = importlib.import_module("torch_npu")
    torch.manual_seed(0)
    if prepared:
        torch.npu.set_device("npu:0")
        torch.npu.set_compile_mode(jit_compile=False)
        torch.npu.config.allow_internal_format = True
    return torch_npu


def randn(*shape):
    return torch.randn(shape).half()


def npu(tensor):
    return tensor.to("npu")


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(on_device, expected):
    torch.testing.assert_close(on_device.cpu(), expected.half())


def causal(size, fill=-torch.inf):
    return torch.zeros(size, size).masked_fill(~torch.ones(size, size).tril().bool(), fill).half()


def tile(torch_npu, mask):
    padded = functional.pad(mask, (0, -mask.shape[1] % 16, 0, -mask.shape[0] % 16))
    tiles = padded.view(1, len(padded), -1, 16).transpose(1, 2).contiguous()
    return torch_npu.npu_format_cast(npu(tiles), NZ)


def sdpa(query, key, value, mask):
    heads_first = (part.float().transpose(0, 1) for part in (query, key, value))
    return functional.scaled_dot_product_attention(
        *heads_first, attn_mask=mask.float(), scale=SCALE, enable_gqa=True
    ).transpose(0, 1)


def empty_cache(torch_npu, shape, acl_format=NZ):
    return torch_npu.empty_with_format(
        shape, dtype=torch.float16, device="npu", acl_format=acl_format
    )


class Paged:
    """Three sequences in scattered blocks of a cache that is otherwise garbage."""

    contexts = (37, 16, 5)
    tables = ((5, 1, 3), (2, -1, -1), (6, -1, -1))

    def __init__(self, torch_npu, lengths=(1, 1, 1), plain=False):
        self.lengths = lengths
        shape = (8, BLOCK, KV_HEADS, HEAD_SIZE) if plain else (8, 4, BLOCK, 16)
        caches = [empty_cache(torch_npu, shape, ND if plain else NZ) for _ in range(2)]
        self.history = [randn(2, context, KV_HEADS, HEAD_SIZE) for context in self.contexts]
        for (keys, values), table in zip(self.history, self.tables, strict=True):
            slots = ints([table[at // BLOCK] * BLOCK + at % BLOCK for at in range(len(keys))])
            torch_npu._npu_reshape_and_cache(npu(keys), npu(values), *caches, npu(slots))
        self.query = randn(sum(lengths), HEADS, HEAD_SIZE)
        self.out = npu(torch.zeros_like(self.query))
        self.arguments = {
            "query": npu(self.query),
            "key_cache": caches[0],
            "value_cache": caches[1],
            "block_table": npu(ints(self.tables)),
            "context_lens": npu(ints(self.contexts)),
            "out": self.out,
            **SIZES,
        }

    def rows_of(self, mask):
        spans = zip(self.contexts, self.lengths, strict=True)
        return torch.cat([mask[context - length : context] for context, length in spans])

    def expected(self, mask):
        rows = self.rows_of(mask).split(self.lengths)
        parts = zip(self.query.split(self.lengths), self.history, rows, strict=True)
        return torch.cat([sdpa(q, k, v, bias[:, : len(k)]) for q, (k, v), bias in parts])


def prompts(lengths):
    """Return the arguments of flash attention, less the mask."""
    query, key, value = (randn(sum(lengths), n, HEAD_SIZE) for n in (HEADS, KV_HEADS, KV_HEADS))
    tensors = {"query": query, "key": key, "value": value, "out": torch.zeros_like(query)}
    return {name: npu(part) for name, part in tensors.items()} | {"seq_len": ints(lengths)} | SIZES


def assert_attended(arguments, mask):
    lengths = arguments["seq_len"].tolist()
    for length, end in zip(lengths, accumulate(lengths), strict=True):
        parts = (arguments[name].cpu()[end - length : end] for name in ("query", "key", "value"))
        assert_close(arguments["out"][end - length : end], sdpa(*parts, mask[:length, :length]))


def test_the_add_ons_load_without_torch_and_torch_npu_needs_its_import():
    code = """
import sys
from bedplate_npu310p import simulator
from bedplate_xlite.npu import simulator as a2_simulator
assert simulator.bedplate_environment() == {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
assert "torch" not in sys.modules
simulator.install_stand_in(simulator.manifest.options())
import torch
assert not hasattr(torch.npu, "get_soc_version")
import torch_npu
assert torch_npu.npu is torch.npu and torch.npu.get_device_name() == "Ascend310P3"
simulator.install_stand_in(a2_simulator.manifest.options())
assert (torch.npu.get_soc_version(), torch.npu.get_device_name()) == (223, "Ascend910B3")
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@child.runs
def test_a_busy_or_absent_chip_cannot_be_taken():
    sdk(busy=True, prepared=False)
    assert torch.npu.is_available()
    for take in (lambda: torch.npu.set_device(0), torch.npu.mem_get_info, lambda: npu(randn(1))):
        with pytest.raises(RuntimeError, match="in use"):
            take()
    sdk()
    with pytest.raises(RuntimeError, match="no device 1"):
        torch.npu.set_device("npu:1")


@child.runs
@pytest.mark.parametrize("soc_version", [202, A2])
def test_only_the_310p_lacks_bfloat16_index_fill_and_the_warm_up_product(soc_version):
    torch_npu = sdk(soc_version=soc_version)
    x, weight, total = randn(2, 4), randn(2, 3), npu(torch.ones(4, 3))
    attempts = {
        "bfloat16": lambda: npu(x.bfloat16()),
        "support torch.bfloat16": lambda: npu(x).bfloat16(),
        "index_fill_": lambda: npu(x).index_fill_(0, npu(torch.tensor([1])), 0),
        "LinearOperation": lambda: torch_npu._npu_matmul_add_fp32(npu(x), npu(weight), total),
    }
    if soc_version == A2:
        for attempt in attempts.values():
            attempt()
        torch.testing.assert_close(total.cpu(), 1 + x.float().T @ weight.float())
        return
    for problem, attempt in attempts.items():
        with pytest.raises(RuntimeError, match=problem):
            attempt()


@child.runs
def test_free_memory_is_the_chips_and_the_other_readings_are_torchs():
    torch_npu = sdk(memory="64MiB", neighbour="10MiB")

    def non_torch():
        free, total = torch.npu.mem_get_info()
        return total - free - torch.npu.memory_reserved()

    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    kept = torch.zeros(MIB, dtype=torch.uint8, device="npu")
    kept.clone()
    assert torch.npu.memory_allocated() == torch.npu.memory_reserved() == before + MIB
    assert torch.npu.max_memory_allocated() == before + 2 * MIB
    assert torch.npu.memory_stats()["allocated_bytes.all.peak"] == before + 2 * MIB
    assert (non_torch(), torch.npu.mem_get_info()[1]) == (12 * MIB, 64 * MIB)
    Paged(torch_npu)
    assert non_torch() == 16 * MIB
    free = torch.npu.mem_get_info()[0]
    torch.empty(free, dtype=torch.uint8, device="npu")
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        torch.empty(free + 1, dtype=torch.uint8, device="npu")


@child.runs
def test_a_neighbour_leaves_at_the_first_op_after_the_peak_is_reset():
    sdk(memory="64MiB", neighbour="10MiB", neighbour_leaves=True)
    x = npu(randn(4)).neg_()
    free = torch.npu.mem_get_info()[0]
    torch.npu.reset_peak_memory_stats()
    assert torch.npu.mem_get_info()[0] == free < 54 * MIB
    x.neg_()
    assert torch.npu.mem_get_info()[0] == free + 10 * MIB


@child.runs
def test_without_nnal_only_atbs_calls_fail():
    torch_npu = sdk(nnal=False)
    torch_npu.npu_swiglu(npu(randn(1, 32)))
    with pytest.raises(OSError, match="NNAL"):
        Paged(torch_npu)


@child.runs
def test_a_format_needs_permission_and_belongs_to_the_storage():
    torch_npu = sdk(prepared=False)
    weight, x = randn(48, 32), randn(3, 32)
    with pytest.raises(RuntimeError, match="allow_internal_format"):
        torch_npu.npu_format_cast(npu(weight), NZ)
    torch.npu.config.allow_internal_format = True
    cast = torch_npu.npu_format_cast(npu(weight), NZ)
    tensors = (npu(weight), cast, cast.T, torch_npu.npu_format_cast(cast, ND))
    assert [torch_npu.get_npu_format(tensor) for tensor in tensors] == [ND, NZ, NZ, ND]
    assert_close(functional.linear(npu(x), cast), x.float() @ weight.float().T)


@child.runs
def test_a_cached_value_lies_where_the_chip_puts_it_and_negative_slots_are_skipped():
    torch_npu = sdk()
    keys, values = (empty_cache(torch_npu, (20, 64, 64, 16)).zero_() for _ in range(2))
    key = torch.zeros(2, 4, 256).half()
    key[:, 1, 37] = 7
    torch_npu._npu_reshape_and_cache(npu(key), npu(-key), keys, values, npu(ints([1224, -1])))
    assert keys.cpu().nonzero().tolist() == [[19, 18, 8, 5]]
    assert (keys[19, 18, 8, 5].item(), values[19, 18, 8, 5].item()) == (7, -7)
    with pytest.raises(RuntimeError, match="outside the cache"):
        torch_npu._npu_reshape_and_cache(npu(key), npu(key), keys, values, npu(ints([1280, 0])))


@child.runs
def test_prompts_attend_through_the_mask_that_they_are_given():
    torch_npu = sdk()
    for mask in (causal(300), randn(300, 300)):
        arguments = prompts([300, 1, 18])
        torch_npu._npu_flash_attention(mask=tile(torch_npu, mask), **arguments)
        assert_attended(arguments, mask)
    with pytest.raises(RuntimeError, match="too narrow for 300"):
        torch_npu._npu_flash_attention(mask=tile(torch_npu, causal(288)), **arguments)


@child.runs
def test_the_fixed_prompt_mask_serves_a_prompt_longer_than_itself():
    torch_npu = sdk()
    arguments = prompts([3, 2060])
    torch_npu._npu_flash_attention_v3(mask=tile(torch_npu, causal(2048)), **arguments)
    assert_attended(arguments, causal(2060))


@child.runs
def test_decode_reads_only_the_context_in_either_chips_layout():
    torch_npu = sdk()
    paged = Paged(torch_npu)
    torch_npu._npu_paged_attention(**paged.arguments)
    assert_close(paged.out, paged.expected(causal(37)))

    paged = Paged(sdk(soc_version=A2), plain=True)
    with pytest.raises(RuntimeError, match="context_lens must be on the CPU"):
        torch_npu._npu_paged_attention(**paged.arguments)
    torch_npu._npu_paged_attention(**paged.arguments | {"context_lens": ints(paged.contexts)})
    assert_close(paged.out, paged.expected(causal(37)))


@child.runs
def test_chunks_attend_through_their_own_rows_or_the_fixed_mask():
    torch_npu = sdk()
    paged = Paged(torch_npu, lengths=(20, 1, 5))
    arguments = paged.arguments | {"seq_len": ints(paged.lengths)}
    window = causal(37) + torch.full((37, 37), -torch.inf).tril(-4).half()
    for mask in (causal(37), window):
        rows = tile(torch_npu, paged.rows_of(mask))
        torch_npu._npu_paged_attention_splitfuse(mask=rows, **arguments)
        assert_close(paged.out, paged.expected(mask))
    torch_npu._npu_paged_attention_splitfuse_v2(mask=npu(causal(2048, -10000)), **arguments)
    assert_close(paged.out, paged.expected(causal(37)))


@child.runs
def test_fixed_masks_are_checked_and_need_cann_9_1():
    torch_npu = sdk()
    chunks = Paged(torch_npu).arguments | {"seq_len": ints([1, 1, 1])}
    tiled, plain = tile(torch_npu, causal(2048)), npu(causal(2048, -10000))

    def prompt(mask):
        torch_npu._npu_flash_attention_v3(mask=mask, **prompts([4]))

    def chunk(mask):
        torch_npu._npu_paged_attention_splitfuse_v2(mask=mask, **chunks)

    for call, mask, problem in [
        (prompt, tile(torch_npu, causal(64)), "shape"),
        (prompt, torch_npu.npu_format_cast(tiled, ND), "format FRACTAL_NZ"),
        (prompt, tile(torch_npu, causal(2048).T), "-inf above"),
        (chunk, tiled, "shape"),
        (chunk, torch_npu.npu_format_cast(plain, NZ), "format ND"),
        (chunk, npu(causal(2048)), "-10000 above"),
    ]:
        with pytest.raises(RuntimeError, match=problem):
            call(mask)
    for call, mask in [(prompt, tiled), (chunk, plain)]:
        sdk(cann="9.0")
        count = npu(torch.zeros(1))
        call(mask)
        with pytest.raises(RuntimeError, match="setup failed"):
            torch.npu.synchronize()
        # The queue's thread has ended, and that is not said again.
        count += 1
        torch.npu.synchronize()
        assert active_device().host_view(count).item() == 0


@child.runs
def test_attention_refuses_what_atb_refuses():
    torch_npu = sdk()
    paged = Paged(torch_npu, lengths=(2, 1, 1))
    mask = tile(torch_npu, paged.rows_of(causal(37)))
    good = paged.arguments | {"seq_len": ints(paged.lengths), "mask": mask}
    torch_npu._npu_paged_attention_splitfuse(**good)
    oversized = empty_cache(torch_npu, (8, 4, 528, 16))
    wide = npu(randn(4, HEADS, 272))
    for change, problem in [
        ({"seq_len": npu(good["seq_len"])}, "seq_len must be on the CPU"),
        ({"seq_len": good["seq_len"].long()}, "seq_len must be torch.int32"),
        ({"seq_len": ints([1, 1, 1])}, "sums to 3"),
        ({"block_table": good["block_table"].long()}, "block_table must be torch.int32"),
        ({"block_table": good["block_table"][:, :2]}, "too short"),
        ({"block_table": good["block_table"] + 4}, "outside the cache"),
        ({"context_lens": good["context_lens"].long()}, "context_lens must be torch.int32"),
        ({"context_lens": good["context_lens"].cpu()}, "context_lens must be on the NPU"),
        ({"key_cache": torch_npu.npu_format_cast(good["key_cache"], ND)}, "format FRACTAL_NZ"),
        ({"key_cache": oversized, "value_cache": oversized}, "exceeds 16384"),
        ({"query": wide, "out": wide}, "up to 256"),
        ({"query": good["query"].float()}, "query must be torch.float16"),
        ({"out": npu(randn(4, HEADS, 2 * HEAD_SIZE))[..., ::2]}, "contiguous"),
        ({"mask": tile(torch_npu, causal(37))}, "mask must have shape"),
        ({"num_kv_heads": 4}, "must divide"),
    ]:
        with pytest.raises(RuntimeError, match=problem):
            torch_npu._npu_paged_attention_splitfuse(**good | change)


@child.runs
def test_norms_and_swiglu_agree_with_torch():
    torch_npu = sdk()
    x, other, gamma = randn(5, 64), randn(5, 64), randn(64)
    normed, _ = torch_npu.npu_rms_norm(npu(x), npu(gamma), 0.5)
    assert_close(normed, functional.rms_norm(x.float(), [64], gamma.float(), 0.5))
    normed, _, total = torch_npu.npu_add_rms_norm(npu(x), npu(other), npu(gamma), 0.5)
    assert_close(total, x + other)
    assert_close(normed, functional.rms_norm((x + other).float(), [64], gamma.float(), 0.5))
    assert_close(torch_npu.npu_swiglu(npu(x)), functional.silu(x[:, :32].float()) * x[:, 32:])
    with pytest.raises(RuntimeError, match="divides by 32"):
        torch_npu.npu_swiglu(npu(randn(5, 48)))


def turned(heads, cos, sin):
    """NeoX rotation as a product of complex numbers."""
    product = torch.complex(*heads.float().chunk(2, -1)) * torch.complex(cos.float(), sin.float())
    return torch.cat([product.real, product.imag], -1)


@child.runs
def test_rotary_turns_heads_of_64_or_128_in_place():
    torch_npu = sdk()
    query, key, cos, sin = randn(1, 5, 4, 64), randn(1, 5, 2, 64), *randn(2, 1, 5, 1, 32)
    operands = [npu(query), npu(key), npu(cos.tile(2)), npu(sin.tile(2))]
    torch_npu.npu_apply_rotary_pos_emb(*operands)
    assert_close(operands[0], turned(query, cos, sin))
    assert_close(operands[1], turned(key, cos, sin))
    pairs = [npu(query), npu(key), *(npu(x.repeat_interleave(2, -1)) for x in (cos, sin))]
    torch_npu.npu_apply_rotary_pos_emb(*pairs, rotary_mode="interleave")
    order = [*range(0, 64, 2), *range(1, 64, 2)]
    assert_close(pairs[0].cpu()[..., order], turned(query[..., order], cos, sin))
    with pytest.raises(RuntimeError, match="64 or 128"):
        torch_npu.npu_apply_rotary_pos_emb(*(operand[..., :32] for operand in operands))


@child.runs
def test_atbs_rotary_keeps_the_first_table_that_it_sees():
    torch_npu = sdk()
    heads, positions, first = randn(2, 3, 16), torch.tensor([7, 2]), randn(9, 16)
    expected = turned(heads, *first[positions, None].chunk(2, -1))
    neighbours = torch.arange(16).view(2, 8).T.flatten()
    for table, neox, order in [(first, True, slice(None)), (randn(9, 16), False, neighbours)]:
        query, key = (npu(heads[..., order].flatten(1)) for _ in range(2))
        torch_npu._npu_rotary_embedding(npu(positions), query, key, 16, npu(table), neox)
        assert_close(query, expected[..., order].flatten(1))
        assert_close(key, expected[..., order].flatten(1))


@child.runs
def test_quantisation_scales_shifts_and_saturates():
    torch_npu = sdk()
    x, scales, zeros = (npu(torch.tensor(row).half()) for row in ([1.3, 90, -90], [2] * 3, [1] * 3))
    quantized = torch_npu.npu_quantize(x[None], scales, zeros, torch.qint8, -1, False)
    assert (quantized.dtype, quantized.tolist()) == (torch.int8, [[4, 127, -128]])


@child.runs
def test_the_quantised_product_wants_a_transposed_nz_weight_and_no_token_scales():
    torch_npu = sdk()
    x, weight = (torch.randint(-128, 128, (rows, 64), dtype=torch.int8) for rows in (3, 32))
    bias, scale = torch.randint(-999, 999, (32,), dtype=torch.int32), torch.rand(32) / 100
    good = {"x1": npu(x), "x2": torch_npu.npu_format_cast(npu(weight), NZ).T, "bias": npu(bias)}
    for given in (scale, scale.view(torch.int32).long()):
        out = torch_npu.npu_quant_matmul(**good, scale=npu(given), output_dtype=torch.float16)
        assert_close(out, (x.long() @ weight.long().T + bias) * scale)
    good["scale"] = npu(scale)
    assert torch_npu.npu_quant_matmul(**good).dtype == torch.int8
    for change, problem in [
        ({"x2": npu(weight).T}, "format FRACTAL_NZ"),
        ({"x2": torch_npu.npu_format_cast(npu(weight.T.contiguous()), NZ)}, "transposed"),
        ({"bias": npu(bias.float())}, "bias must be torch.int32"),
        ({"pertoken_scale": npu(torch.ones(3))}, "pertoken_scale"),
    ]:
        with pytest.raises(RuntimeError, match=problem):
            torch_npu.npu_quant_matmul(**good | change)


@child.runs
@torch.inference_mode()
def test_a_graph_of_every_decode_op_follows_its_refilled_inputs():
    torch_npu = sdk()
    keys, values = (empty_cache(torch_npu, (4, 4, BLOCK, 16)).zero_() for _ in range(2))
    weight = torch_npu.npu_format_cast(npu(torch.randint(-9, 9, (128, 64), dtype=torch.int8)), NZ)
    ones, scale, angles = npu(torch.ones(64).half()), npu(torch.rand(128)), npu(randn(1, 1, 1, 64))
    inputs = [npu(randn(1, 64)), npu(ints([0])), npu(ints([[0, 0]])), npu(ints([1]))]

    def decode(x, slots, table, context):
        x = torch_npu.npu_add_rms_norm(x, x, ones)[0]
        x = torch_npu.npu_quantize(x, ones, None, torch.qint8, -1, False)
        x = torch_npu.npu_quant_matmul(x, weight.T, scale / 50, output_dtype=torch.float16)
        x = torch_npu.npu_swiglu(x).view(1, 1, 1, 64)
        (query,), (key,) = torch_npu.npu_apply_rotary_pos_emb(x, x.clone(), angles, angles)
        torch_npu._npu_reshape_and_cache(key, -key, keys, values, slots)
        out = torch.empty_like(query)
        torch_npu._npu_paged_attention(query, keys, values, 1, 1, SCALE, table, context, out)
        return out

    graph, compiles = torch.npu.NPUGraph(), active_device().compiles
    with torch.npu.graph(graph):
        out = decode(*inputs)
    assert active_device().compiles == compiles + 1
    assert not keys.any()
    for position in range(15, 18):
        slot = [3, 1][position // BLOCK] * BLOCK + position % BLOCK
        step = [randn(1, 64), ints([slot]), ints([[3, 1]]), ints([position + 1])]
        for kept, new in zip(inputs, step, strict=True):
            kept.copy_(new)
        graph.replay()
        assert out.any()
        assert torch.equal(out, decode(*map(npu, step)))


@child.runs
def test_a_capture_needs_jit_turned_off_after_the_chip_is_selected():
    sdk(prepared=False)
    torch.npu.set_compile_mode(jit_compile=False)
    torch.npu.set_device(0)
    with pytest.raises(RuntimeError, match="just in time"), torch.npu.graph(torch.npu.NPUGraph()):
        pass


@child.runs
def test_graphs_share_a_pool_which_dies_with_the_last_of_them():
    sdk()
    x = torch.zeros(MIB, dtype=torch.uint8, device="npu")
    before, pool = torch.npu.memory_reserved(), torch.npu.graph_pool_handle()
    graphs = [torch.npu.NPUGraph() for _ in range(2)]
    for index in range(2):
        with torch.npu.graph(graphs[index], pool=pool):
            x.add_(x + 1)
    graphs.pop()
    assert torch.npu.memory_reserved() == before + MIB
    graphs.pop()
    assert torch.npu.memory_reserved() == before
