import copy
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from bedplate import Engine
from bedplate.plugin import DeviceError, hookimpl
from bedplate_testing.simulation import Graph, SimulatorOptions, active_device, install_device
from simulation.child import Child
from support.reference_device import FixedMemoryDevice, ReferenceDevice

child = Child(__file__)
teardown_module = child.close

MIB = 1 << 20


def npu(capacity_bytes=64 * MIB):
    return install_device("npu", capacity_bytes)


def on_npu(*values):
    return torch.tensor(values).to("npu")


def assign(x, i):
    y = x.clone()
    y[i] = 1
    y[0] = x[1]
    y[y > 1] = 0
    return y


OPS = {
    "number on the left": lambda x, i: 1 - x,
    "number for a tensor": lambda x, i: (i & 1) + i % 2 + (i << 1),
    "promotion by a number": lambda x, i: torch.cat(
        [(i * 1).view(torch.int32), (i * 1.0).view(torch.int32)]
    ),
    "host scalar": lambda x, i: x * torch.tensor(2.0),
    "resized output": lambda x, i: x.abs() + torch.arange(6, device=x.device),
    "views": lambda x, i: x.T[1:, ::2].unsqueeze(0).expand(2, -1, -1).reshape(-1) + 0,
    "two results": lambda x, i: torch.cat(x.topk(2)),
    "gather": lambda x, i: x[i],
    "assignment": assign,
    "scatter": lambda x, i: torch.zeros(4, 6, device=x.device).index_copy_(0, i, x[:3]),
    "conversion": lambda x, i: x.bfloat16() * 0.3,
    "no elements": lambda x, i: x[:0] + torch.zeros(0, 6, device=x.device),
    "convolution": lambda x, i: functional.conv1d(x[None], x[None, :, :2]),
    "layer norm": lambda x, i: functional.layer_norm(x, (6,)),
}


def test_asking_for_the_device_imports_no_torch():
    code = (
        "import sys; from bedplate_testing.simulation import active_device, SimulatorOptions;"
        "assert active_device() is None and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_options_read_sizes_and_default_to_a_free_card_of_2_gib():
    assert SimulatorOptions(memory="512MiB").memory == 512 * MIB
    assert (SimulatorOptions().memory, SimulatorOptions().busy) == (2048 * MIB, False)
    assert type(SimulatorOptions().memory) is int
    with pytest.raises(ValueError, match="memory"):
        SimulatorOptions(memory=0)


@child.runs
def test_installing_again_sets_the_capacity():
    assert npu(MIB) is npu(2 * MIB) is active_device()
    assert active_device().capacity_bytes == 2 * MIB


@child.runs
def test_a_second_kind_of_device_is_refused():
    npu()
    with pytest.raises(DeviceError, match=r"already simulates 'npu'.*'hpu' in another process"):
        install_device("hpu", MIB)


@pytest.mark.parametrize("name", OPS)
@child.runs
def test_an_op_equals_the_hosts_when_launched_and_when_replayed(name):
    graph = Graph(npu())
    x, i = torch.randn(4, 6), torch.tensor([2, 0, 1])
    inputs = x.to("npu"), i.to("npu")
    with graph.capture():
        replayed = OPS[name](*inputs)
    graph.replay()
    for result in (OPS[name](*inputs), replayed):
        assert result.device == torch.device("npu:0")
        torch.testing.assert_close(result.cpu(), OPS[name](x, i), rtol=0, atol=0)


@child.runs
def test_views_share_memory_and_copies_do_not():
    npu()
    host = torch.zeros(3)
    x = host.to("npu")
    copies = [x.cpu(), x.clone(), copy.deepcopy(x), host]
    x[1:].add_(1)
    assert x.tolist() == [0, 1, 1]
    assert x[1:].data_ptr() == x.data_ptr() + 4
    assert [found.tolist() for found in copies] == [[0, 0, 0]] * 4


@child.runs
def test_host_and_device_tensors_do_not_mix():
    npu()
    x, host = on_npu(1.0, 2.0), torch.ones(2)
    for mix in (
        lambda: x + host,
        lambda: torch.cat([x, host]),
        lambda: host[on_npu(0)],
        lambda: x.index_select(0, torch.tensor([0])),
        lambda: host[0].add_(x[0]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    assert x[torch.tensor([1])].tolist() == [2]


@child.runs
def test_numpy_cannot_read_the_device():
    npu()
    with pytest.raises(TypeError, match="npu:0 device type tensor to numpy"):
        on_npu(1.0).numpy()


@child.runs
def test_empty_tensors_hold_garbage():
    npu()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert torch.empty(5, dtype=dtype, device="npu").isnan().all()
    assert torch.empty(2, dtype=torch.int32, device="npu").tolist() == [-1, -1]


@child.runs
def test_memory_is_freed_when_the_last_view_dies():
    device = npu()
    before = device.allocated_bytes
    view = torch.ones(1000, device="npu")[:10]
    assert device.allocated_bytes == before + 4000
    del view
    assert device.allocated_bytes == before


@child.runs
def test_the_peak_covers_temporaries_until_it_is_reset():
    device = npu()
    x = torch.ones(1000, device="npu")
    device.reset_peak()
    (x * 2).exp()
    assert device.peak_bytes == device.allocated_bytes + 8000
    device.reset_peak()
    assert device.peak_bytes == device.allocated_bytes


@child.runs
def test_memory_runs_out_at_the_capacity():
    device = npu(npu().allocated_bytes + 4000)
    full = torch.zeros(1000, device="npu")
    for allocate in (
        lambda: full + 1,
        lambda: torch.ones(1).to("npu"),
        lambda: torch.empty(1 << 50, device="npu"),
        lambda: device.reserve(1),
    ):
        with pytest.raises(torch.OutOfMemoryError, match="npu is out of memory"):
            allocate()
    assert device.allocated_bytes == device.capacity_bytes


@child.runs
def test_a_stand_in_chooses_the_out_of_memory_error():
    device = npu(MIB)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "out_of_memory", lambda size: MemoryError(f"no room for {size}"))
        with pytest.raises(MemoryError, match=f"^no room for {4 * MIB}$"):
            torch.empty(MIB, device="npu")


@child.runs
def test_random_ops_draw_from_the_devices_own_generator():
    device = npu()

    def draws():
        weights = torch.rand(50, device="npu") + torch.randn(50, device="npu").abs()
        return weights.multinomial(9).tolist() + torch.randperm(9, device="npu").tolist()

    host_state = torch.get_rng_state()
    device.generator.manual_seed(1)
    first, second = draws(), draws()
    device.generator.manual_seed(1)
    assert draws() == first != second
    assert torch.equal(torch.get_rng_state(), host_state)


@child.runs
def test_nothing_is_written_while_launching_is_off():
    device = npu()
    x = on_npu(1.0, 2.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "launching", False)
        doubled, uploaded = x * 2, on_npu(5.0)
        x.add_(1)
    assert doubled.isnan().tolist() == [True, True]
    assert (x.tolist(), uploaded.tolist()) == ([1, 2], [5])


@child.runs
def test_dynamo_traces_through_it_and_leaves_its_kernels_alone():
    npu()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def whole(x):
        return x.cumsum(0) + torch.arange(2, device=x.device)

    def broken(x):
        return (x + 1).cpu().tolist()

    assert torch.compile(whole, backend=backend, fullgraph=True)(on_npu(1, 2)).tolist() == [1, 4]
    assert torch.compile(broken, backend=backend)(on_npu(1.0, 2.0)) == [2, 3]
    assert len(graphs) == 2


class ReferenceOnNpu(ReferenceDevice):
    @hookimpl
    def bedplate_init_device(self):
        device = FixedMemoryDevice(self.total_bytes)
        device.torch_device = npu().name
        return device


@child.runs
def check_reference_ops(folder):
    def logits(device):
        with Engine(folder, plugins=[device], max_num_batched_tokens=16) as engine:
            return engine.logits(list(range(40)))

    device = npu()
    before = device.allocated_bytes
    assert torch.equal(logits(ReferenceOnNpu(MIB)), logits(ReferenceDevice(MIB)))
    assert device.peak_bytes > before + MIB // 2
    assert device.allocated_bytes == before


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_the_reference_ops_and_cache_give_the_hosts_logits(family, tmp_path):
    # Imported here to spare the child the seconds that transformers takes.
    from support.checkpoints import make_checkpoint

    check_reference_ops(folder=make_checkpoint(tmp_path, family))
