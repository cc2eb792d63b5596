"""What the checks found, for people and for programs."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bedplate_testing.kit.catalog import CHECKS

_WIDTH = 100
_MARGIN = " " * 6


@dataclass(frozen=True, kw_only=True)
class Failure:
    expected: str
    happened: str
    where: str
    trace: str = ""
    """The traceback or the process's last output, if there is either."""

    def __str__(self) -> str:
        parts = {"Expected: ": self.expected, "Happened: ": self.happened, "Look at:  ": self.where}
        return "\n".join(_hanging(label, text) for label, text in parts.items())


@dataclass(frozen=True, kw_only=True)
class Result:
    name: str
    promise: str
    failure: Failure | None = None
    notes: Sequence[str] = ()
    """What was covered, and what the device fairly refused."""

    def __str__(self) -> str:
        lines = [_hanging(f"{'FAIL' if self.failure else 'pass'}  {self.name:<14}", self.promise)]
        lines += [_hanging(f"{_MARGIN}{'':<14}- ", note) for note in self.notes]
        if self.failure:
            lines.append(textwrap.indent(str(self.failure), _MARGIN))
        return "\n".join(lines)


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What ran, as its engine told it."""

    device: str
    runners: Sequence[str]
    simulated: bool
    dtype: str
    block_size: int
    facts: Mapping[str, str]
    model: str | None = None
    """The architecture, if a model's class was checked."""

    def __str__(self) -> str:
        runners = "".join(f" with runner {name!r}" for name in self.runners)
        ground = "a simulator, not hardware" if self.simulated else "hardware"
        model = f"{self.model} on " if self.model else ""
        return f"{model}device {self.device!r}{runners} on {ground}"


@dataclass(frozen=True, kw_only=True)
class Report:
    subject: Subject
    results: Sequence[Result]

    @property
    def passed(self) -> bool:
        return not any(result.failure for result in self.results)

    def as_json(self) -> dict[str, Any]:
        checks = [{**asdict(result), "passed": not result.failure} for result in self.results]
        return {**asdict(self.subject), "passed": self.passed, "checks": checks}

    def __str__(self) -> str:
        subject, total = self.subject, len(self.results)
        facts = {"dtype": subject.dtype, "block size": str(subject.block_size), **subject.facts}
        failed = [result.name for result in self.results if result.failure]
        verdict = f"{total - len(failed)} of {total} checks passed for {subject}."
        notes = {result.name: " ".join(result.notes) for result in self.results}
        if untried := [name for name, note in notes.items() if note.startswith("Not tried")]:
            verdict += f"\nOf those, these had nothing to try: {', '.join(untried)}."
        if (again := [name for name in failed if name in CHECKS]) and not subject.model:
            verdict += f"\nTo run only those that failed, add: --only {','.join(again)}"
        lines = [
            f"Checked {subject}",
            *(_hanging(f"  {label}: ", fact) for label, fact in facts.items()),
            "",
            *map(str, self.results),
            "",
            verdict,
        ]
        return "\n".join(lines)


def _hanging(label: str, text: str) -> str:
    """Text from a plugin may hold characters that a terminal would obey."""
    printable = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in label + text)
    return textwrap.fill(
        printable,
        _WIDTH - len(_MARGIN),
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
