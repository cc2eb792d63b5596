"""The processor's family, name and maker."""

import platform

import pytest

from bedplate_cpu.host import Architecture, find_architecture, processor_name
from support.fake_host import FakeHost


@pytest.fixture
def sysctl(tmp_path, monkeypatch):
    """Return a function that installs a `sysctl` which runs a command if asked about bfloat16."""

    def install(command):
        script = tmp_path / "sysctl"
        script.write_text(f'#!/bin/sh\n[ "$*" = "-n hw.optional.arm.FEAT_BF16" ] && {command}\n')
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return install


@pytest.mark.parametrize(
    ("machine", "system", "name"),
    [
        ("x86_64", "linux", "x86"),
        ("x86_64", "darwin", "x86"),
        ("amd64", "freebsd14", "x86"),
        ("aarch64", "linux", "Arm"),
        ("ppc64le", "linux", "PowerPC"),
        ("s390x", "linux", "s390x"),
        ("riscv64", "linux", "RISC-V"),
        ("loongarch64", "linux", "loongarch64"),
    ],
)
def test_every_architecture_has_every_dtype(sysctl, machine, system, name):
    sysctl("echo 0")
    assert find_architecture(machine, system) == Architecture(name, refusals={})


def test_an_apple_chip_with_the_instructions_has_bfloat16(sysctl):
    sysctl("echo 1")
    assert find_architecture("arm64", "darwin") == Architecture("Arm", refusals={})


@pytest.mark.parametrize("command", ["echo 0", "exit 1"])
def test_any_other_apple_chip_refuses_bfloat16_and_says_why(sysctl, command):
    sysctl(command)
    refusals = find_architecture("arm64", "darwin").refusals
    assert list(refusals) == ["bfloat16"]
    assert "FEAT_BF16" in refusals["bfloat16"]


def test_the_name_comes_from_the_first_entry(tmp_path):
    FakeHost(tmp_path).write(
        "proc/cpuinfo",
        "processor\t: 0\nvendor_id\t: Maker\nmodel\t\t: 2\nmodel name\t: Chip: 9000\n\n"
        "processor\t: 1\nvendor_id\t: Other\nmodel name\t: Other\n",
    )
    assert processor_name(tmp_path) == "Chip: 9000"


@pytest.mark.parametrize("cpuinfo", [None, "processor\t: 0\nCPU implementer\t: 0x41\n"])
@pytest.mark.parametrize(("processor", "name"), [("arm", "arm"), ("", "aarch64")])
def test_without_a_model_name_the_platform_is_asked(
    tmp_path, monkeypatch, cpuinfo, processor, name
):
    if cpuinfo:
        FakeHost(tmp_path).write("proc/cpuinfo", cpuinfo)
    monkeypatch.setattr(platform, "processor", lambda: processor)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert processor_name(tmp_path) == name
