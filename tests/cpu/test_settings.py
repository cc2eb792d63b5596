import os
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial

import pytest

from bedplate import (
    DeviceError,
    Engine,
    OutOfMemoryError,
    SamplingParams,
    SettingsError,
    UnsupportedError,
)
from bedplate.builtin.models.llama import Llama
from bedplate.engine import core
from bedplate.plugin import LayerSpec, MemoryBudget, MemoryReading, hookimpl
from bedplate_cpu import _native, adjustments, device, host
from bedplate_cpu import budget as budgets
from bedplate_cpu.budget import limit_cache
from bedplate_cpu.cache import CpuCache
from bedplate_cpu.pages import discard_pages, map_pages
from support.fake_host import FakeHost

GIB = 1 << 30
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs affinity masks")


def plan_of(folder, **settings):
    with Engine(folder, device="cpu", **settings) as engine:
        return engine.plan


def changes(plan):
    return {a.setting: a.value for a in plan.adjustments if a.by == "cpu" and a.reason}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"block_size": 64, "kv_cache_dtype": "float16"}),
        ({"block_size": 16, "kv_cache_dtype": "bfloat16"}, {}),
        ({"block_size": 17, "dtype": "float32"}, {"block_size": 32}),
    ],
)
def test_only_defaults_and_impossible_values_are_changed(tiny, settings, expected):
    assert changes(plan_of(tiny, **settings)) == expected


def test_the_cache_is_what_the_sequences_need_and_the_budget_adds_up(tiny):
    plan = plan_of(tiny, max_num_seqs=3, max_model_len=130, block_size=32)
    assert plan.num_blocks == 3 * 5
    taken = sum(item.size_bytes for item in plan.budget.items)
    assert taken + plan.budget.cache_bytes == plan.budget.total_bytes


def test_vllms_variable_sizes_the_cache_unless_the_setting_does(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", " 1 ")
    plan = plan_of(tiny)
    assert GIB - plan.cache_cost.bytes_per_block < plan.cache_bytes <= GIB
    assert changes(plan)["kv_cache_memory_bytes"] == GIB
    assert plan_of(tiny, kv_cache_memory_bytes="1MiB").cache_bytes <= 1 << 20


def test_a_cache_that_is_too_large_is_traced_to_vllms_variable(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "400000")
    with pytest.raises(OutOfMemoryError, match="VLLM_CPU_KVCACHE_SPACE is 400000"):
        plan_of(tiny)


@pytest.mark.parametrize("value", ["1.5", "4GiB", "-1", "9" * 5000])
def test_a_bad_value_of_vllms_variable_is_named(tiny, monkeypatch, value):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", value)
    with pytest.raises(SettingsError, match=r"VLLM_CPU_KVCACHE_SPACE .* whole number of GiB"):
        plan_of(tiny)


def test_a_cache_is_resident_only_where_it_is_used(tiny):
    plan = plan_of(tiny, kv_cache_memory_bytes="1GiB")
    assert sum(phase.memory_bytes for phase in plan.phases[1:]) < GIB // 8


def test_threads_and_cache_follow_a_containers_limits(tiny, tmp_path, monkeypatch):
    box = FakeHost(tmp_path)
    box.join_v2("/box")
    box.write("proc/self/status", "RssAnon:\t 10240 kB")
    limits = {"memory.max": 100 << 20, "cpu.max": "300000 100000"}
    box.cgroup("box", {**limits, "memory.current": 10 << 20, "memory.stat": {"inactive_file": 0}})
    monkeypatch.setattr(device, "read_memory", partial(host.read_memory, root=tmp_path))
    monkeypatch.setattr(device, "find_cores", partial(host.find_cores, root=tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    plan = plan_of(tiny, max_num_seqs=2048)
    assert plan.facts["threads"].startswith("3 (a CPU quota")
    assert plan.budget.total_bytes == 100 << 20
    assert 20 << 20 < plan.cache_bytes <= 45 << 20


@pytest.fixture
def small_host(monkeypatch):
    """Return the free bytes of a host that 2,048 contexts would more than fill."""
    reading = MemoryReading(total_bytes=GIB, free_bytes=64 << 20, used_bytes=0)
    monkeypatch.setattr(device, "read_memory", lambda nodes: reading)
    return reading.free_bytes


def test_the_default_cache_leaves_half_unless_a_context_or_the_user_wants_more(tiny, small_host):
    plan = plan_of(tiny, max_num_seqs=2048)
    assert small_host / 4 < plan.cache_bytes <= small_host / 2
    assert plan_of(tiny, max_num_seqs=2048, memory_utilization=0.9).cache_bytes > small_host / 2
    context_bytes = plan.cache_cost.total_bytes(plan.config.max_blocks_per_seq)
    budget = MemoryBudget(total_bytes=context_bytes + 1, items=())
    assert limit_cache(plan.config, budget, plan.cache_cost).cache_bytes == context_bytes


@pytest.mark.parametrize(("size", "keeps_all"), [(None, False), ("16MiB", True)])
def test_old_prefixes_are_bounded_unless_the_user_sized_the_cache(
    tiny, small_host, monkeypatch, size, keeps_all
):
    monkeypatch.setattr(budgets, "_IDLE_SHARE", 1 / 1024)
    prompts, one = [[token] * 65 for token in range(3, 33)], SamplingParams(max_tokens=1)
    with Engine(
        tiny, device="cpu", max_num_batched_tokens=64, kv_cache_memory_bytes=size
    ) as engine:
        for prompt in prompts:
            engine.generate(prompt, one)
        newest, oldest = (engine.generate(prompts[i], one)[0].num_cached_tokens for i in (-1, 0))
    assert (newest, oldest) == (64, 64 * keeps_all)


@on_linux
def test_an_idle_engine_gives_back_a_bursts_blocks_and_keeps_the_newest_prefix(
    tiny, small_host, monkeypatch
):
    caches, is_done, discard = [], threading.Event(), CpuCache.discard_blocks

    def discard_and_tell(cache, first):
        caches.append((cache, cache.read_block(0, 400)[0]))
        discard(cache, first)
        is_done.set()

    monkeypatch.setattr(CpuCache, "discard_blocks", discard_and_tell)
    monkeypatch.setattr(budgets, "_IDLE_SHARE", 1 / 1024)
    monkeypatch.setattr(core, "_IDLE_CHECK_S", 0.01)
    prompts = [[token] * 200 for token in range(3, 123)]
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logprobs=0)
    with Engine(tiny, device="cpu") as engine:
        last = engine.generate(prompts, params)[-1]
        assert is_done.wait(60)
        [again] = engine.generate(prompts[-1], params)
        [(cache, keys_before)] = caches
        assert keys_before.any()
        assert not cache.read_block(0, 400)[0].any()
    assert (again.num_cached_tokens, again.logprobs) == (192, last.logprobs)


@on_linux
def test_discarded_pages_are_zeros_again_and_earlier_ones_stay():
    pages = map_pages(7 << 20, "a test")
    pages[:] = 1
    discard_pages(pages, (2 << 20) + 1)
    discard_pages(pages, 100 << 20)
    assert pages[: 4 << 20].all()
    assert not pages[4 << 20 :].any()


def test_weights_that_do_not_fit_are_refused_before_the_system_kills_us(tiny, monkeypatch):
    reading = MemoryReading(total_bytes=GIB, free_bytes=1 << 10, used_bytes=0)
    monkeypatch.setattr(device, "read_memory", lambda nodes: reading)
    with pytest.raises(OutOfMemoryError, match=r"weights do not fit: 1.0 KiB of 1.0 GiB"):
        plan_of(tiny)


def test_a_level_that_the_processor_lacks_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(_native, "supported_levels", lambda: ["portable"])
    with pytest.raises(DeviceError, match=r"cpu.kernels=avx2. Choose from: portable"):
        plan_of(tiny, options={"cpu.kernels": "avx2"})


def test_what_the_device_lacks_is_refused_by_name(tiny, monkeypatch):
    class SparseAttentionSpec(LayerSpec):
        pass

    class Sparse(Llama):
        @classmethod
        def read_spec(cls, raw):
            return replace(super().read_spec(raw), layers=(SparseAttentionSpec(),))

    class Adding:
        @hookimpl
        def bedplate_models(self):
            return {"LlamaForCausalLM": Sparse}

    with pytest.raises(UnsupportedError, match=r"'cpu' does not run .*SparseAttentionSpec"):
        plan_of(tiny, plugins=[Adding()])
    with pytest.raises(UnsupportedError, match="quantization='awq'"):
        plan_of(tiny, quantization="awq")
    apple = host.Architecture("Arm", {"bfloat16": "it lacks FEAT_BF16"})
    monkeypatch.setattr(adjustments, "find_architecture", lambda: apple)
    with pytest.raises(UnsupportedError, match=r"bfloat16.*FEAT_BF16"):
        plan_of(tiny)


@pytest.mark.parametrize("nodes", ["4093, 4094", 4093, [4093]])
def test_a_missing_numa_node_is_refused(tiny, nodes):
    with pytest.raises(SettingsError, match=r"cpu.numa_nodes.*4093"):
        plan_of(tiny, options={"cpu.numa_nodes": nodes})


@on_linux
def test_binding_and_the_thread_count_touch_only_the_engines_threads(tiny):
    import torch

    class Looking:
        @hookimpl
        def bedplate_warm_up(self, device):
            assert threading.current_thread() is not threading.main_thread()
            self.masks = [os.sched_getaffinity(id_) for id_ in device.executor.thread_ids()]
            self.torch_threads = torch.get_num_threads()

    before, looking = (os.sched_getaffinity(0), torch.get_num_threads()), Looking()
    cpus = host.find_cores(device.Placement()).cpus
    plan_of(tiny, plugins=[looking], options={"cpu.bind_threads": True, "cpu.threads": len(cpus)})
    assert looking.masks == [{cpu} for cpu in cpus]
    plan_of(tiny, plugins=[looking], options={"cpu.threads": 5})
    assert looking.torch_threads == 5
    assert (os.sched_getaffinity(0), torch.get_num_threads()) == before


@on_linux
def test_a_binding_that_fails_only_warns(tiny, monkeypatch, warnings):
    def refuse(thread, cpus):
        raise PermissionError("not allowed")

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    assert "bound" not in plan_of(tiny, options={"cpu.bind_threads": True}).facts["threads"]
    assert any("not allowed" in message for message in warnings)


@on_linux
def test_openmps_variables_bind_and_count_threads(tiny, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    usual = plan_of(tiny).facts["threads"]
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    assert plan_of(tiny, executor="mp").facts["threads"] == usual
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert plan_of(tiny).facts["threads"].startswith(("1 (", "1, bound"))


def test_probing_loads_neither_torch_nor_the_kernels():
    code = (
        "import sys, bedplate_cpu.hooks as hooks; assert hooks.bedplate_probe().present;"
        "assert not {'torch', 'bedplate_cpu._native'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
