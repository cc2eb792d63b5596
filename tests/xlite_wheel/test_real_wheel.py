"""Our binding against Xlite's real wheels, on torch 2.10, over do-nothing CANN libraries.

That tries every attribute, overload and size check. No number comes out.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import make_checkpoint
from support.modelslim import export, mixed
from support.published import locked
from xlite_wheel import cann

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PARTS = (
    "core",
    *(f"plugins/{x}" for x in ("ascend-common", "formats", "npu310p", "testing", "xlite")),
)
RELEASES = ("0.2.0rc0", "0.2.0rc4")


def run(*command, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def set_up():
    """conda-forge has a CPU build of torch 2.10, which PyPI lacks."""
    folder = ROOT / ".peers/xlite"
    if not (folder / "ready").exists():
        assert shutil.which("micromamba"), "Install micromamba, which fetches torch 2.10."
        shutil.rmtree(folder, ignore_errors=True)
        packages = ("python=3.11", "pytorch=2.10.0=cpu_generic*", "pip")
        run("micromamba", "create", "-y", "-p", folder / "env", "-c", "conda-forge", *packages)
        install = (folder / "env/bin/python", "-m", "pip", "install")
        run(*install, *(f"--editable={ROOT / part}" for part in PARTS))
        for release in RELEASES:
            run(*install, "--no-deps", "--target", folder / release, f"xlite=={release}")
        (folder / "ready").touch()
    return folder


@pytest.fixture(scope="module", params=RELEASES)
def variables(request, tmp_path_factory):
    """What puts one release, and the libraries that it needs, in a process's reach."""
    wheel, libraries = locked(set_up) / request.param, tmp_path_factory.mktemp("cann")
    cann.build(wheel, libraries)
    return {"PYTHONPATH": f"{wheel}:{ROOT / 'tests'}", "LD_LIBRARY_PATH": str(libraries)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family, dtype in ("llama", "float16"), ("qwen2", "bfloat16"), ("qwen3_moe", "bfloat16"):
        make_checkpoint(folder / family, family, dtype=dtype, head_dim=64)
    make_checkpoint(folder / "qwen3", "qwen3", head_dim=128, tie_word_embeddings=True)
    export(folder / "qwen3", folder / "mixed", mixed, norm_biases=True)
    export(folder / "qwen2", folder / "static", lambda x: "W8A8" if ".0." in x else "FLOAT")
    names = ("llama", "qwen2", "qwen3", "qwen3_moe", "mixed", "static")
    return [folder / name for name in names]


@pytest.mark.parametrize("mode", ["decode-only", "full"])
def test_each_kind_of_model_binds_and_launches(variables, models, mode):
    python = locked(set_up) / "env/bin/python"
    lines = run(python, "-m", "xlite_wheel.drive", mode, *models, **variables).splitlines()
    reports = [json.loads(line) for line in lines if line.startswith("{")]
    assert len(reports) == len(models)
    for report in reports:
        assert report["torch"].startswith("2.10.")
        assert report["xlite"].endswith(".so")
        assert report["steps"] == (8 if mode == "full" else 6)
        assert report["launches"] > 10 * report["steps"]
        # The runtime that is still open has set the chip once more.
        assert report["sets"] - report["resets"] == 1


def test_our_own_torch_is_refused_before_it_can_crash(variables, models):
    command = [sys.executable, "-m", "xlite_wheel.drive", "full", models[0]]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 1
    assert "Install the CPU build of torch 2.10" in done.stderr


@pytest.mark.parametrize("device", ["npu310p", "npu --runner xlite -o xlite.mode=full"])
def test_the_kit_passes_on_torch_2_10(device):
    flags = f"--simulate --device {device} --only ops,attention,graph,generation,sleep,save"
    run(locked(set_up) / "env/bin/python", "-m", "bedplate", "check", *flags.split())
