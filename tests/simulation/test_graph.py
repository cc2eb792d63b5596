import pytest
import torch

from bedplate_testing.simulation import Graph, install_device
from simulation.child import Child

child = Child(__file__)
teardown_module = child.close


def npu():
    return install_device("npu", 1 << 20)


def on_npu(*values):
    return torch.tensor(values).to("npu")


@child.runs
def test_a_capture_launches_nothing():
    graph = Graph(npu())
    x = on_npu(1.0)
    with graph.capture():
        result = x.add_(1) * 2
    assert x.tolist() == [1]
    assert result.isnan().all()


@child.runs
def test_a_replay_follows_memory_and_ignores_python():
    graph = Graph(npu())
    x, total, factor = on_npu(1.0, 2.0), on_npu(0.0), torch.tensor(10.0)
    with graph.capture():
        result = (x * factor + 1)[1:]
        total += result
    graph.replay()
    x.copy_(torch.tensor([3.0, 4.0]))
    factor.zero_()
    graph.replay()
    assert (result.tolist(), total.tolist()) == ([41], [62])


@child.runs
def test_a_replay_takes_other_inputs_and_writes_to_them():
    graph = Graph(npu())
    first, second = on_npu(1.0), on_npu(5.0)
    with graph.capture([first]):
        result = first.mul_(2) + 1
    graph.replay([second])
    assert (first.tolist(), second.tolist(), result.tolist()) == ([1], [10], [11])
    with pytest.raises(RuntimeError, match="dtypes and layouts"):
        graph.replay([on_npu(1)])


@child.runs
def test_a_replay_draws_anew():
    graph = Graph(npu())
    with graph.capture():
        noise = torch.rand(4, device="npu")
    graph.replay()
    first = noise.tolist()
    graph.replay()
    assert 0 < min(first) < max(first) < 1
    assert noise.tolist() != first


@child.runs
def test_reading_the_device_fails_a_capture():
    device = npu()
    x = on_npu(1.0)
    for read in (x.item, x.tolist, x.cpu, x.nonzero, lambda: x[x > 0], lambda: bool(x)):
        graph = Graph(device, freezes_uploads=True)
        with pytest.raises(RuntimeError, match="reads values from the device"), graph.capture():
            read()
        with pytest.raises(RuntimeError, match="after its capture"):
            graph.replay()
    assert (x + 1).item() == 2


@child.runs
def test_copying_from_the_host_fails_a_capture():
    device = npu()
    x = on_npu(1.0)
    for upload in (
        lambda: on_npu(1.0),
        lambda: x.copy_(torch.ones(1)),
        lambda: x[torch.tensor([0])],
    ):
        with pytest.raises(RuntimeError, match="copies from the host"), Graph(device).capture():
            upload()


@child.runs
def test_an_upload_can_be_frozen_instead():
    graph = Graph(npu(), freezes_uploads=True)
    host = torch.ones(1)
    with graph.capture():
        result = host.to("npu") + 1
    host.zero_()
    graph.replay()
    assert result.tolist() == [2]


@child.runs
def test_replaying_on_freed_memory_is_an_error():
    graph = Graph(npu())
    x = on_npu(1.0)
    with graph.capture():
        x.add_(1)
    del x
    with pytest.raises(RuntimeError, match="freed after its capture"):
        graph.replay()


@child.runs
def test_a_graph_can_keep_its_operands_until_it_dies():
    device = npu()
    before = device.allocated_bytes
    graph = Graph(device, keeps_operands=True)
    x = on_npu(1.0)
    with graph.capture():
        result = x + 1
    del x
    graph.replay()
    assert result.tolist() == [2]
    del result
    assert device.allocated_bytes == before + 4
    del graph
    assert device.allocated_bytes == before


@child.runs
def test_the_workspace_is_the_most_that_temporaries_take_at_once():
    graph = Graph(npu())
    x = torch.ones(100, device="npu")
    with graph.capture():
        x.exp().exp().exp().exp()
    assert graph.workspace_bytes == 2 * x.nbytes


@child.runs
def test_captures_neither_nest_nor_repeat():
    graph = Graph(npu())
    with (
        graph.capture(),
        pytest.raises(RuntimeError, match="during another"),
        Graph(npu()).capture(),
    ):
        pass
    with pytest.raises(RuntimeError, match="captured once"), graph.capture():
        pass
