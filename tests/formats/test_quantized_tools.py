"""AutoAWQ and AutoGPTQ pack the same bytes as `packers.py`, and decode the values that we do.

Their wheels are unpacked, not installed, and only the files that pack a layer are run.
"""

import importlib.util
import sys
import zipfile
from types import SimpleNamespace

import pytest
import torch

from benchmarks.peers import store
from formats import packers
from formats.test_quantized import read_values, write

pytestmark = pytest.mark.slow

OUTPUTS, INPUTS = 96, 320


def unpacked_wheel(requirement):
    def download(folder):
        # No compiled code is used, so one platform's wheel serves them all.
        store.run(
            *(sys.executable, "-m", "pip", "download", requirement, "--no-deps"),
            *("--only-binary=:all:", "--python-version=3.11", "--platform=manylinux2014_x86_64"),
            *("--constraint", store.ROOT / "constraints.txt", "--dest", folder.parent),
        )
        with zipfile.ZipFile(next(folder.parent.glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])

    return store.cached(store.STORE / "packers" / requirement.replace("==", "-"), download)


def run_file(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def rounded_layer(bits, g_idx, sym):
    """Return a layer whose weights lie on a grid, and that grid."""
    weight = torch.randn(OUTPUTS, INPUTS, generator=torch.Generator().manual_seed(0))
    codes, scales, zeros = packers.round_to_grid(weight, bits, g_idx, sym)
    zeros = zeros.clamp(min=1)  # AutoGPTQ cannot store a 0, and overwrites its neighbours.
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    layer.weight.data = (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]
    return layer, (codes, scales, zeros)


def check(folder, config, theirs, ours, values):
    torch.testing.assert_close(dict(theirs), ours, rtol=0, atol=0, check_dtype=False)
    write(folder, config, {f"up.{suffix}": part for suffix, part in theirs.items()})
    assert torch.equal(read_values(folder)["up.weight"], values)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize("desc_act", [True, False])
def test_autogptq(tmp_path, bits, group_size, sym, desc_act):
    source = unpacked_wheel("auto-gptq==0.7.1") / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py"
    places = torch.arange(INPUTS) * (77 if desc_act else 1) % INPUTS
    g_idx = (places // (INPUTS if group_size == -1 else group_size)).int()
    layer, (codes, scales, zeros) = rounded_layer(bits, g_idx, sym)
    theirs = run_file(source).QuantLinear(bits, group_size, INPUTS, OUTPUTS, bias=False)
    theirs.pack(layer, scales.float(), zeros.float(), g_idx)
    config = packers.gptq(bits, group_size, sym=sym, desc_act=desc_act).config
    ours = packers.gptq_tensors(codes, scales, zeros, g_idx, bits)
    check(tmp_path, config, theirs.state_dict(), ours, theirs(torch.eye(INPUTS)).T)


@pytest.mark.parametrize("group_size", [32, 64, INPUTS])
def test_autoawq(tmp_path, monkeypatch, group_size):
    root = unpacked_wheel("autoawq==0.2.7.post3") / "awq"
    utilities = run_file(root / "utils/packing_utils.py")
    for name, module in {
        "awq.utils.module": run_file(root / "utils/module.py"),
        "awq.utils.packing_utils": utilities,
        "awq.utils.utils": SimpleNamespace(get_best_device=lambda: "cpu"),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    layer, (codes, scales, zeros) = rounded_layer(4, torch.arange(INPUTS) // group_size, sym=False)
    theirs = run_file(root / "modules/linear/gemm.py").WQLinear_GEMM.from_linear(
        layer, 4, group_size, scales=scales.float().T, zeros=zeros.T
    )
    tensors = theirs.qweight, theirs.qzeros, theirs.scales.float()
    values = utilities.dequantize_gemm(*tensors, 4, group_size).T
    ours = packers.awq_tensors(codes, scales, zeros)
    check(tmp_path, packers.awq(group_size).config, theirs.state_dict(), ours, values)
