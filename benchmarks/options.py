"""The flags that the benchmarks share."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from bedplate.builtin.commands.workloads import WORKLOADS, Workload
from bedplate.plugin import Placement
from bedplate_cpu.host import find_cores
from benchmarks.models import QUANTIZATIONS


def count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def common_parser(description: str | None, *, has_widths: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--models", nargs="+", metavar="MODEL", help="hub names or folders")
    if has_widths:
        add("--widths", nargs="+", type=int, choices=QUANTIZATIONS, help="of the weights, in bits")
    add("--rounds", type=count, default=3)
    add("--threads", type=count, default=find_cores(Placement()).threads)
    add("--kernels", metavar="LEVEL", help="Bedplate's cpu.kernels; the peers use their best")
    return parser


def add_workloads(
    parser: argparse.ArgumentParser, workloads: Sequence[Workload] = WORKLOADS
) -> None:
    """Add `--workloads`, whose value is the `Workload`s that it names."""

    class Choose(argparse.Action):
        def __call__(self, _: Any, options: Any, names: Any, __: Any = None) -> None:
            options.workloads = [each for each in workloads if each.name in names]

    names = [each.name for each in workloads]
    parser.add_argument("--workloads", nargs="+", choices=names, default=workloads, action=Choose)
