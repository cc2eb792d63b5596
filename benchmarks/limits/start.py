"""What quantising while loading adds to the time from process start to the first token."""

from __future__ import annotations

from bedplate.builtin.commands.workloads import format_spread
from benchmarks.limits.check import Check, Finding, Rig, ratios
from benchmarks.models import MEDIUM, QUANTIZATIONS
from benchmarks.startup import first_token_command, time_in_turns


def measure(rig: Rig, model: str, width: int) -> list[Finding]:
    if (quantization := QUANTIZATIONS[width]) is None:
        return []
    plain = [*first_token_command(model), "--device", "cpu", "-o", f"cpu.threads={rig.threads}"]
    if rig.kernels:
        plain += ["-o", f"cpu.kernels={rig.kernels}"]
    without, with_it = time_in_turns([plain, [*plain, "--quantization", quantization]], rig.rounds)
    detail = f"{format_spread(with_it)} s against {format_spread(without)}"
    subject = "Time to the first token, quantising / not"
    return [Finding(subject, ratios(with_it, without), 2, True, detail)]


CHECK = Check(measure, [MEDIUM], [8, 4])
