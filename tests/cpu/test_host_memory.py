"""Memory under the machine's size, NUMA nodes and cgroup limits."""

import mmap
import os
import sys

import pytest

from bedplate.plugin import MemoryReading
from bedplate_cpu.host import read_memory
from support.fake_host import GIB, V1_NO_LIMIT, FakeHost, meminfo


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path)


def total_and_free_gib(host, nodes=None):
    reading = read_memory(nodes, host.root)
    return reading.total_bytes / GIB, reading.free_bytes / GIB


def test_without_cgroups_the_machine_is_the_limit(host):
    assert read_memory(root=host.root) == MemoryReading(
        total_bytes=64 * GIB, free_bytes=48 * GIB, used_bytes=GIB
    )


def test_a_sandbox_with_fewer_counters_still_gets_an_answer(host):
    host.write("proc/meminfo", meminfo({"MemTotal": 8, "MemFree": 2, "Inactive(file)": 1}))
    host.write("proc/self/status", "VmRSS:\t 2097152 kB")
    assert read_memory(root=host.root) == MemoryReading(
        total_bytes=8 * GIB, free_bytes=3 * GIB, used_bytes=2 * GIB
    )


@pytest.mark.parametrize(
    ("maximum", "high", "expected"),
    [
        (8 * GIB, "max", (8, 6)),
        ("max", 4 * GIB, (4, 2)),
        (8 * GIB, 4 * GIB, (4, 2)),
        (4 * GIB, 8 * GIB, (4, 2)),
        ("max", GIB, (1, 0)),
        ("max", "max", (64, 48)),
        (128 * GIB, "max", (64, 48)),
        (56 * GIB, "max", (56, 48)),
    ],
)
def test_v2_limits(host, maximum, high, expected):
    host.join_v2("/job")
    host.cgroup("job", {"memory.max": maximum, "memory.high": high, "memory.current": 2 * GIB})
    assert total_and_free_gib(host) == expected


@pytest.mark.parametrize(
    ("limit", "expected"), [(8 * GIB, (8, 6)), (V1_NO_LIMIT, (64, 48)), (-1, (64, 48))]
)
def test_v1_limits(host, limit, expected):
    host.join_v1("memory", "/job")
    host.cgroup("memory/job", {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": 2 * GIB})
    assert total_and_free_gib(host) == expected


def test_v2_page_cache_is_free_but_tmpfs_is_not(host):
    host.join_v2("/")
    stat = {"file": 6 * GIB, "shmem": 3 * GIB, "active_file": GIB, "inactive_file": 2 * GIB}
    host.cgroup("", {"memory.max": 8 * GIB, "memory.current": 7 * GIB, "memory.stat": stat})
    assert total_and_free_gib(host) == (8, 4)


def test_v1_page_cache_is_free_with_that_of_children_but_tmpfs_is_not(host):
    host.join_v1("memory", "/")
    stat = {
        "active_file": 0,
        "inactive_file": 0,
        "total_cache": 6 * GIB,
        "total_shmem": 3 * GIB,
        "total_active_file": GIB,
        "total_inactive_file": 2 * GIB,
    }
    host.cgroup(
        "memory",
        {"memory.limit_in_bytes": 8 * GIB, "memory.usage_in_bytes": 7 * GIB, "memory.stat": stat},
    )
    assert total_and_free_gib(host) == (8, 4)


def test_counters_read_at_different_moments_never_free_more_than_the_limit(host):
    host.join_v2("/")
    stat = {"inactive_file": 2 * GIB}
    host.cgroup("", {"memory.max": 8 * GIB, "memory.current": GIB, "memory.stat": stat})
    assert total_and_free_gib(host) == (8, 8)


def test_total_and_free_may_come_from_different_ancestors(host):
    host.join_v2("/pods/pod/job")
    host.cgroup("pods", {"memory.max": 32 * GIB, "memory.current": 29 * GIB})
    host.cgroup("pods/pod", {"memory.max": 8 * GIB, "memory.current": GIB})
    host.cgroup("pods/pod/job", {"memory.max": "max", "memory.current": GIB})
    host.cgroup("pods/neighbour", {"memory.max": GIB, "memory.current": GIB})
    assert total_and_free_gib(host) == (8, 3)


def test_v1_reports_the_limit_of_an_ancestor_hidden_from_the_container(host):
    host.join_v1("memory", "/pod/job", shown="/pod/job")
    stat = {"hierarchical_memory_limit": 4 * GIB}
    host.cgroup(
        "memory",
        {"memory.limit_in_bytes": V1_NO_LIMIT, "memory.usage_in_bytes": GIB, "memory.stat": stat},
    )
    assert total_and_free_gib(host) == (4, 3)


def test_a_hybrid_host_may_have_memory_on_v1(host):
    host.join_v2("/other", at="unified")
    host.join_v1("memory", "/job")
    host.cgroup("memory/job", {"memory.limit_in_bytes": 8 * GIB, "memory.usage_in_bytes": GIB})
    assert total_and_free_gib(host) == (8, 7)


def test_a_hybrid_host_may_have_memory_on_v2(host):
    host.join_v1("cpu,cpuacct", "/other")
    host.join_v2("/job", at="unified")
    host.cgroup("unified/job", {"memory.max": 8 * GIB, "memory.current": GIB})
    assert total_and_free_gib(host) == (8, 7)


@pytest.mark.parametrize("own", ["/docker/abc", r"/a\x2db.slice/c d:e"])
def test_a_container_whose_mount_starts_at_its_own_cgroup(host, own):
    host.join_v2(f"{own}/job", shown=own)
    host.cgroup("", {"memory.max": 8 * GIB, "memory.current": 6 * GIB})
    host.cgroup("job", {"memory.max": 4 * GIB, "memory.current": GIB})
    assert total_and_free_gib(host) == (4, 2)


@pytest.mark.parametrize(("cgroup", "shown"), [("/job2", "/job"), ("/../job", "/")])
def test_a_mounted_cgroup_that_does_not_hold_us_is_ignored(host, cgroup, shown):
    host.join_v2(cgroup, shown=shown)
    host.cgroup("", {"memory.max": GIB, "memory.current": 0})
    assert total_and_free_gib(host) == (64, 48)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [(None, (64, 48)), ([0], (16, 7)), ([0, 0], (16, 7)), ([1], (32, 20)), ([0, 1], (48, 27))],
)
def test_nodes_offer_their_free_memory_and_page_cache(host, nodes, expected):
    cache = {"Active(file)": 1, "Inactive(file)": 2, "FilePages": 8, "Shmem": 5}
    host.node(0, "0-1", {"MemTotal": 16, "MemFree": 4, **cache})
    host.node(1, "2-3", {"MemTotal": 32, "MemFree": 20})
    assert total_and_free_gib(host, nodes) == expected


def test_a_cgroup_limit_also_binds_a_node(host):
    host.node(0, "0-1", {"MemTotal": 16, "MemFree": 12})
    host.join_v2("/")
    host.cgroup("", {"memory.max": 20 * GIB, "memory.current": 15 * GIB})
    assert total_and_free_gib(host, [0]) == (16, 5)


@pytest.mark.parametrize("memory_gib", [None, {"MemTotal": 0, "MemFree": 0}])
def test_a_node_with_no_memory_in_sight_draws_on_the_machine(host, memory_gib):
    host.node(0, "0-1", memory_gib)
    assert total_and_free_gib(host, [0]) == (64, 48)


def test_without_proc_the_c_library_is_asked(tmp_path):
    reading = read_memory(root=tmp_path)
    assert reading.total_bytes == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert reading.used_bytes > 2**23, "no Python process is this small, so the unit is wrong"
    assert 0 < reading.free_bytes < reading.total_bytes - reading.used_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only the peak is known")
def test_this_machine_counts_pages_once_they_are_touched():
    size = 64 * 2**20
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as pages:
        before = read_memory()
        for offset in range(0, size, mmap.PAGESIZE):
            pages[offset] = 1
        after = read_memory()
    assert after.used_bytes - before.used_bytes == pytest.approx(size, rel=0.25)
    assert 0 < after.free_bytes < after.total_bytes
