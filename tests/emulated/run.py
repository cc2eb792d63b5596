"""Builds the kernels for a processor that is not here, and runs their tests on an emulation of it.

PYTHONPATH=tests python -m emulated.run TARGET [PYTEST ARGUMENT ...]

`amx` runs over tests/emulated/amx.h, and needs AVX-512 with VNNI. The others run under qemu-user,
in Debian's Python and torch. They need mmdebstrap, and Debian's cross compiler for the target.
"""

import argparse
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.peers.store import cached

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "emulated"
_NAMES = (
    "adapters",
    "attention",
    "boundary",
    "coded",
    "exchange",
    "layers",
    "levels",
    "linear",
    "quantised",
    "rowwise",
)
TESTS = [f"tests/cpu/test_{name}.py" for name in _NAMES]

_SUITE, _PYTHON_VERSION = "trixie", "3.13"
_DEBIAN_PACKAGES = "python3-torch,python3-numpy,python3-yaml,libpython3-dev"
_FROM_DEBIAN = {"torch", "numpy", "pyyaml", "jinja2"}
_NEVER_IMPORTED = {"ahocorasick-rs", "hf-xet", "kernels", "protobuf"}
_OURS = {"core": "core", "cpu": "plugins/cpu", "formats": "plugins/formats"}


class Foreign(NamedTuple):
    """An architecture, by the names that its tools have for it."""

    debian: str
    triple: str
    best_cpu: str
    lesser_cpus: dict[str, str]
    """Each with the level that should be chosen on it."""


FOREIGN = {
    # Emulating pointer authentication would take most of the time.
    "aarch64": Foreign(
        "arm64",
        "aarch64-linux-gnu",
        "max,pauth=off,sve=off",
        {"cortex-a72": "neon", "neoverse-n1": "neon_dotprod", "max,pauth=off": "neon_bf16"},
    ),
    "riscv64": Foreign("riscv64", "riscv64-linux-gnu", "rv64", {"rv64": "portable"}),
}


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    if subprocess.run(list(map(str, command)), cwd=ROOT, env=environment).returncode:
        raise SystemExit(f"This failed: {shlex.join(map(str, command))}")


def pip_install(target, *arguments):
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, *arguments)


def compile_kernels(target, python, *definitions):
    folder = BUILD / target / "kernels"
    nanobind = cached(BUILD / "nanobind", lambda path: pip_install(path, "nanobind"))
    definitions += (f"Python_EXECUTABLE={python}", f"nanobind_DIR={nanobind}/nanobind/cmake")
    flags = [f"-D{each}" for each in ("CMAKE_BUILD_TYPE=Release", *definitions)]
    run("cmake", "-S", "plugins/cpu", "-B", folder, "--log-level=WARNING", *flags)
    run("cmake", "--build", folder, "--parallel", os.cpu_count())
    return folder


def pinned_requirements(*names):
    """Return what these need, at the versions that this environment has."""
    found, waiting = {}, list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in {*found, *_FROM_DEBIAN, *_NEVER_IMPORTED}:
            found[name] = importlib.metadata.version(name)
            needs = map(Requirement, importlib.metadata.requires(name) or ())
            waiting += (x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""}))
    return [f"{name}=={version}" for name, version in found.items() if "bedplate" not in name]


def make_system(target, path):
    options = f"--architectures={FOREIGN[target].debian}", f"--include={_DEBIAN_PACKAGES}"
    run("mmdebstrap", "--variant=extract", *options, _SUITE, path)
    for name in "lib", "lib64":
        (path / name).symlink_to(f"usr/{name}")


def make_site(target, path):
    tags = "manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(28, 42))
    platforms = (f"--platform={tag}_{target}" for tag in tags)
    needed = pinned_requirements("pytest", "transformers", *(f"bedplate-{name}" for name in _OURS))
    options = "--only-binary=:all:", "--no-compile", f"--python-version={_PYTHON_VERSION}"
    pip_install(path, *options, *platforms, *needed)
    for name in _OURS:  # For their entry points. The code is the checkout's.
        files = importlib.metadata.files(f"bedplate-{name}")
        info = next(file.locate().parent for file in files if file.name == "METADATA")
        shutil.copytree(info, path / info.name)


def write_python(target, system):
    """Return a script that runs the foreign Python, on the processor that `QEMU_CPU` names."""
    libraries = system / "usr" / "lib" / FOREIGN[target].triple
    folders = f"LD_LIBRARY_PATH={libraries}/blas:{libraries}/lapack"
    command = [f"qemu-{target}", "-L", system, "-E", folders, system / "usr/bin/python3"]
    script = BUILD / target / "python"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    return script


def run_tests(python, kernels, arguments, *paths, **variables):
    sources = [ROOT / folder / "src" for folder in _OURS.values()]
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, [*sources, *paths]))}
    has_files = any(each.startswith("tests/") for each in arguments)
    command = python, "-m", "pytest", "-p", "support.other_build", *arguments
    run(*command, *[] if has_files else TESTS, KERNELS_BUILD=kernels, **variables)


def run_foreign(target, arguments):
    foreign = FOREIGN[target]
    system = cached(BUILD / target / "system", lambda path: make_system(target, path))
    site = cached(BUILD / target / "site", lambda path: make_site(target, path))
    python = write_python(target, system)
    os.environ["QEMU_CPU"] = foreign.best_cpu
    kernels = compile_kernels(
        target,
        python,
        "CMAKE_SYSTEM_NAME=Linux",
        f"CMAKE_SYSTEM_PROCESSOR={target}",
        f"CMAKE_CXX_COMPILER={foreign.triple}-g++",
        f"CMAKE_CXX_FLAGS=-idirafter {system}/usr/include",
        f"Python_INCLUDE_DIR={system}/usr/include/python{_PYTHON_VERSION}",
    )
    # Each of these would stop at an instruction that it lacks.
    for cpu, level in foreign.lesser_cpus.items():
        check = ["tests/cpu/test_levels.py", "-q", "-k", "chosen_level"]
        run_tests(python, kernels, check, site, QEMU_CPU=cpu, EXPECTED_LEVEL=level)
    run_tests(python, kernels, arguments, site)


def run_amx(arguments):
    emulation = f"BEDPLATE_AMX_EMULATION={Path(__file__).with_name('amx.h')}"
    kernels = compile_kernels("amx", sys.executable, emulation)
    run_tests(sys.executable, kernels, ["-k", "amx or chosen", *arguments], EXPECTED_LEVEL="amx")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", choices=["amx", *FOREIGN])
    options, arguments = parser.parse_known_args()
    if options.target in FOREIGN:
        run_foreign(options.target, arguments)
    else:
        run_amx(arguments)


if __name__ == "__main__":
    main()
