"""Which torch `make` installs, from an index of tiny stand-ins, and how wheels are configured."""

import re
import subprocess
import sys
import threading
import tomllib
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from scripts.install_torch import pinned_version

ROOT = Path(__file__).parents[1]
VERSION = pinned_version()

# It has PyTorch's CPU index only if that is asked for, and if the test has set one up.
UV = """#!python
import os, subprocess, sys

if "--torch-backend=cpu" not in sys.argv or "PYTORCH_INDEX" not in os.environ:
    sys.exit("uv: cannot connect")
python, index = sys.argv[sys.argv.index("--python") + 1], os.environ["PYTORCH_INDEX"]
command = python, "-m", "pip", "install", "--no-deps", "--index-url", index, sys.argv[-1]
sys.exit(subprocess.run(command).returncode)
"""


def publish(index, name, version, *requirements, script=None):
    stem, folder = f"{name}-{version}", index / name.replace("_", "-")
    folder.mkdir(parents=True, exist_ok=True)
    fields = "Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"
    metadata = "\n".join([*fields, *(f"Requires-Dist: {each}" for each in requirements)])
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
        if script:
            entry = zipfile.ZipInfo(f"{stem}.data/scripts/{name}")
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, script)


class Machine:
    """A new environment whose pip, like most, finds only the CUDA build of torch."""

    def __init__(self, folder, server):
        self.folder, self.requested = folder, server.requested
        self.url = f"http://127.0.0.1:{server.server_port}"
        publish(folder / "default", "torch", VERSION, "sympy", "nvidia-cublas")
        publish(folder / "default", "nvidia_cublas", "13")
        publish(folder / "default", "uv", "99", script=UV)
        publish(folder / "pytorch", "torch", f"{VERSION}+cpu", "sympy")
        for index in "default", "pytorch":
            publish(folder / index, "sympy", "1")
        venv.create(folder / "venv", with_pip=True, symlinks=True)

    def install(self, *arguments, reaches_pytorch=True):
        variables = {
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
            "PIP_INDEX_URL": f"{self.url}/default",
        }
        if reaches_pytorch:
            variables["PYTORCH_INDEX"] = f"{self.url}/pytorch"
        command = self.folder / "venv/bin/python", ROOT / "scripts/install_torch.py", *arguments
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    def installed(self):
        found = {path.stem for path in self.folder.glob("venv/lib/*/site-packages/*.dist-info")}
        return {name for name in found if not name.startswith(("pip-", "setuptools-"))}

    def fetched_cuda(self):
        return any("nvidia" in path or f"torch-{VERSION}-" in path for path in self.requested)


@pytest.fixture
def machine(tmp_path):
    if sys.platform != "linux":
        pytest.skip("Only on Linux does torch require CUDA's libraries")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            self.server.requested.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.requested = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Machine(tmp_path, server)
        server.shutdown()


CPU_BUILD = {f"torch-{VERSION}+cpu", "sympy-1"}
CUDA_BUILD = {f"torch-{VERSION}", "sympy-1", "nvidia_cublas-13"}


@pytest.mark.slow
def test_uv_fetches_the_cpu_build_that_pip_lacks(machine):
    assert machine.install().returncode == 0
    assert machine.installed() == CPU_BUILD
    assert not machine.fetched_cuda()


@pytest.mark.slow
def test_a_cpu_build_among_pips_sources_needs_no_uv(machine):
    publish(machine.folder / "default", "torch", f"{VERSION}+cpu", "sympy")
    assert machine.install(reaches_pytorch=False).returncode == 0
    assert machine.installed() == CPU_BUILD
    assert not any("/uv/" in path for path in machine.requested)


@pytest.mark.slow
def test_without_a_cpu_build_it_stops_and_each_next_step_works(machine):
    failure = machine.install(reaches_pytorch=False)
    assert failure.returncode == 1
    for part in "uv: cannot connect", "No matching distribution", "TORCH_INDEX_URL=", "TORCH=cuda":
        assert part in failure.stderr
    assert machine.installed() == set()

    machine.install("--index-url", f"{machine.url}/pytorch", reaches_pytorch=False)
    assert machine.installed() == CPU_BUILD
    assert not machine.fetched_cuda()

    machine.install("--build", "cuda")
    assert machine.installed() == CUDA_BUILD
    assert machine.fetched_cuda()


@pytest.mark.slow
def test_a_cuda_build_that_was_asked_for_is_kept(machine):
    machine.install("--build", "cuda")
    assert machine.install().returncode == 0
    assert machine.installed() == CUDA_BUILD


def test_wheels_require_every_level_that_cmake_probes_for():
    cpu = ROOT / "plugins" / "cpu"
    probes = re.findall(r'" (HAS_\w+)\)', (cpu / "CMakeLists.txt").read_text())
    linux = tomllib.loads((cpu / "pyproject.toml").read_text())["tool"]["cibuildwheel"]["linux"]
    assert linux["config-settings"] == {f"cmake.define.{name}": "ON" for name in probes}
