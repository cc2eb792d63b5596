"""What a comparison found, as it is kept in JSON."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from pydantic import BaseModel, ValidationError

from benchmarks.engines import OURS, Settings, is_ours
from benchmarks.roofline import Demands, Limits, highest_rate
from benchmarks.workloads import BY_NAME


class Cell(BaseModel):
    model: str
    width: int | str
    """In bits, or as a GGUF type."""
    workload: str
    rates: dict[str, list[float]] = {}
    """Tokens per second, by engine and round."""
    bandwidth_gb_per_s: list[float] = []
    """Before each round, since the machine's other tenants change it from minute to minute."""
    demands: dict[str, Demands] = {}
    """Of each of our entrants."""

    def fastest_peer(self) -> str | None:
        peers = (name for name in self.rates if not is_ours(name))
        return max(peers, key=lambda name: median(self.rates[name]), default=None)

    def ratio(self, ours: str = OURS) -> float | None:
        """Return our median over that of the fastest peer, if both have run."""
        peer = self.fastest_peer()
        if peer is None or ours not in self.rates:
            return None
        return median(self.rates[ours]) / median(self.rates[peer])


class Format(BaseModel):
    """What is known of one engine at one width."""

    settings: dict[str, Settings] = {}
    """By workload."""
    kl: float | None = None


class Results(BaseModel):
    processor: str
    threads: int
    tuned_on: str
    """The model of the trials."""
    judged_on: str
    """The model of the KL."""
    finished: bool = False
    versions: dict[str, str] = {}
    bandwidth_gb_per_s: list[float] = []
    arithmetic_gop_per_s: dict[str, list[float]] = {}
    formats: dict[int, dict[str, Format]] = {}
    """By width and engine."""
    cells: list[Cell] = []

    def format(self, width: int, engine: str) -> Format:
        return self.formats.setdefault(width, {}).setdefault(engine, Format())

    def each_format(self) -> Iterator[tuple[int, str, Format]]:
        for width, by_engine in self.formats.items():
            for engine, known in by_engine.items():
                yield width, engine, known

    def share_of_limit(self, cell: Cell, ours: str) -> float | None:
        """Return our median over the most that the machine allows, at its best arithmetic."""
        if ours not in cell.rates or ours not in cell.demands:
            return None
        arithmetic = {name: max(rates) for name, rates in self.arithmetic_gop_per_s.items()}
        limits = Limits.of(int(cell.width), median(cell.bandwidth_gb_per_s), arithmetic)
        highest = highest_rate(BY_NAME[cell.workload], cell.demands[ours], limits)
        return median(cell.rates[ours]) / highest

    def engines(self) -> list[str]:
        return list(dict.fromkeys([OURS, *(name for cell in self.cells for name in cell.rates)]))

    def reuse(self, earlier: Results) -> None:
        """Take over the peers' settings and KL. Ours is what changes from run to run."""
        for name in ("processor", "threads", "tuned_on", "judged_on"):
            if (then := getattr(earlier, name)) != (now := getattr(self, name)):
                raise SystemExit(f"Those results cannot be reused: {name} was {then}, not {now}.")
        for width, engine, known in earlier.each_format():
            if not is_ours(engine):
                self.formats.setdefault(width, {})[engine] = known

    @classmethod
    def read(cls, path: Path) -> Results:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise SystemExit(
                f"{path} is not the JSON that a comparison wrote. Name that."
            ) from None

    def write(self, path: Path) -> None:
        """An interruption leaves the earlier file whole."""
        partial = path.with_suffix(".partial")
        partial.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")
        partial.replace(path)
