"""Cores under an affinity mask, SMT, NUMA nodes, CPU quotas and several ranks."""

import os

import pytest

from bedplate.plugin import Logger, Placement, SettingsError
from bedplate_cpu.host import Cores, find_cores
from support.fake_host import FakeHost

ALL_CPUS = range(16)


@pytest.fixture
def host(tmp_path):
    """Eight cores with two threads each, even ones on node 0, and a third node of memory only."""
    host = FakeHost(tmp_path)
    for core in range(8):
        host.siblings(f"{core},{core + 8}", [core, core + 8])
    host.node(0, "0,2,4,6,8,10,12,14")
    host.node(1, "1,3,5,7,9,11,13,15")
    host.node(2, "")
    return host


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(Logger, "warning", lambda _, message: messages.append(message))
    return messages


def alone(host, nodes=None, mask=ALL_CPUS):
    return find_cores(Placement(), nodes, host.root, mask)


def of_ranks(host, count, nodes=None, mask=ALL_CPUS):
    """Return the cores of each rank on the second of two machines."""
    placements = [
        Placement(rank=count + rank, world_size=2 * count, local_rank=rank, local_world_size=count)
        for rank in range(count)
    ]
    return [find_cores(placement, nodes, host.root, mask) for placement in placements]


def test_one_rank_takes_a_cpu_of_every_core_ordered_by_node(host):
    cores = alone(host)
    assert cores == Cores(cpus=(0, 2, 4, 6, 1, 3, 5, 7), nodes=(0, 1), machine_nodes=2, quota=None)
    assert (cores.threads, cores.reason) == (8, "8 physical cores in the affinity mask")


def test_a_core_counts_once_whichever_of_its_threads_are_in_the_mask(host):
    assert alone(host, mask={0, 8, 10}) == Cores((0, 10), (0,), machine_nodes=2, quota=None)


def test_lists_may_hold_ranges_and_nodes_sort_as_numbers(tmp_path):
    host = FakeHost(tmp_path)
    for first in (0, 4, 8):
        host.siblings(f"{first}-{first + 3}", list(range(first, first + 4)))
    host.node(10, "0-3,8-11")
    host.node(8, "4-7")
    assert alone(host, mask=range(12)) == Cores((4, 0, 8), (8, 10), machine_nodes=2, quota=None)


@pytest.mark.parametrize("nodes", [None, [], [0]])
def test_without_sysfs_there_is_one_node_and_no_siblings(tmp_path, nodes):
    cores = find_cores(Placement(), nodes, tmp_path, {5, 2, 3})
    assert cores == Cores((2, 3, 5), (0,), machine_nodes=1, quota=None)


def test_named_nodes_restrict_the_cores(host):
    cores = alone(host, nodes=[1, 1])
    assert (cores.cpus, cores.nodes) == ((1, 3, 5, 7), (1,))
    assert cores.reason == "4 physical cores in the affinity mask, on NUMA node 1"


@pytest.mark.parametrize(
    ("node", "mask", "usable"),
    [(7, ALL_CPUS, "0, 1"), (2, ALL_CPUS, "0, 1"), (1, {0, 2}, "0")],
    ids=["absent", "memory only", "outside the mask"],
)
def test_an_unusable_node_is_refused_with_the_usable_ones(host, node, mask, usable):
    with pytest.raises(SettingsError, match=rf"cpu\.numa_nodes names node {node},.*: {usable}\.$"):
        alone(host, [0, node], mask)


@pytest.mark.parametrize(
    ("cpu_max", "quota", "threads", "reason"),
    [
        ("max 100000", None, 8, "8 physical cores in the affinity mask"),
        ("150000 100000", 1.5, 1, "a CPU quota of 1.5 cores"),
        ("25000 100000", 0.25, 1, "a CPU quota of 0.25 cores"),
        ("100000 100000", 1, 1, "a CPU quota of 1 core"),
        ("195000 50000", 3.9, 3, "a CPU quota of 3.9 cores"),
        ("1200000 100000", 12, 8, "8 physical cores in the affinity mask"),
    ],
)
def test_v2_quotas(host, cpu_max, quota, threads, reason):
    host.join_v2("/job")
    host.cgroup("job", {"cpu.max": cpu_max})
    cores = alone(host)
    assert (cores.quota, cores.threads, cores.reason) == (quota, threads, reason)


@pytest.mark.parametrize(("quota_us", "quota"), [(-1, None), (125000, 2.5)])
def test_v1_quotas_in_a_container_on_a_hybrid_host(host, quota_us, quota):
    host.join_v2("/docker/abc", at="unified")
    host.join_v1("cpu,cpuacct", "/docker/abc", shown="/docker/abc")
    host.join_v1("cpuset", "/elsewhere")
    host.cgroup("cpu,cpuacct", {"cpu.cfs_quota_us": quota_us, "cpu.cfs_period_us": 50000})
    assert alone(host).quota == quota


def test_the_least_quota_of_all_ancestors_wins(host):
    host.join_v2("/pods/pod/job")
    host.cgroup("pods", {"cpu.max": "600000 100000"})
    host.cgroup("pods/pod", {"cpu.max": "200000 100000"})
    host.cgroup("pods/pod/job", {"cpu.max": "40000 10000"})
    assert alone(host).quota == 2


def test_ranks_take_a_node_each_even_if_the_nodes_differ_in_size(host, warnings):
    shares = of_ranks(host, 2, mask={0, 1, 3, 5})
    assert [(cores.cpus, cores.nodes) for cores in shares] == [((0,), (0,)), ((1, 3, 5), (1,))]
    assert not warnings


def test_ranks_take_the_named_nodes(host):
    host.node(2, "16-17")
    assert [cores.nodes for cores in of_ranks(host, 2, [1, 2], range(18))] == [(1,), (2,)]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (None, [(0, 2), (4, 6), (1, 3), (5, 7)]),
        (None, [(0, 2), (4, 6, 1), (3, 5, 7)]),
        ([1], [(1, 3), (5, 7)]),
        ([1], [(1,), (3,), (5,), (7,)]),
    ],
)
def test_more_ranks_than_nodes_get_disjoint_cores(host, warnings, nodes, expected):
    shares = of_ranks(host, len(expected), nodes)
    assert [cores.cpus for cores in shares] == expected
    assert [set(cores.nodes) for cores in shares] == [{c % 2 for c in cpus} for cpus in expected]
    assert not warnings


def test_more_ranks_than_cores_share_them_with_a_warning(host, warnings):
    shares = of_ranks(host, 3, mask={0, 2, 8, 10})
    assert [cores.cpus for cores in shares] == [(0,), (2,), (0,)]
    assert "3 ranks share 2 physical cores" in warnings[0]


def test_ranks_divide_the_quota(host):
    host.join_v2("/")
    host.cgroup("", {"cpu.max": "500000 100000"})
    assert [(cores.quota, cores.threads) for cores in of_ranks(host, 2)] == [(2.5, 2), (2.5, 2)]


def test_the_mask_defaults_to_that_of_the_process(host, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 11, 13}, raising=False)
    assert alone(host, mask=None).cpus == (3, 13)


def test_a_system_without_masks_offers_every_cpu(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    assert find_cores(Placement(), root=tmp_path).cpus == (0, 1, 2)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs affinity masks")
def test_this_machine_offers_cores_that_we_may_use():
    cores = find_cores(Placement())
    assert min(os.sched_getaffinity(0)) in cores.cpus
    assert set(cores.cpus) <= os.sched_getaffinity(0)
    assert 1 <= len(cores.nodes) <= cores.machine_nodes
