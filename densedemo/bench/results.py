"""Turns the runs of a suite into figures and verdicts, and reads and writes bench.json."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Literal

import msgspec

from densedemo.bench.cases import Case
from densedemo.bench.suite import FIGURES, Ratio
from densedemo.errors import DenseDemoError

# The figures that can regress: 1 where more is better, and -1 where less is.
_DIRECTIONS = {"auc": 1, "hr_at_10": 1, "peak_rss_mb": -1, "samples_per_second": 1}


class Figure(msgspec.Struct):
    """One quantity over the repeats of a case."""

    median: float
    min: float
    max: float


class _Config(msgspec.Struct):
    global_batch_size: int


class _Profile(msgspec.Struct):
    bytes_sent: dict[str, list[float]] = {}
    lookups: list[float] = []


class Record(msgspec.Struct):
    """What the benchmark reads of one run's run.json. A number that was not finite is None."""

    config: _Config
    step_ms: dict[str, float]
    samples_per_second: float
    peak_rss_mb: list[float]
    input_wait_ms: float | None = None
    losses: list[float | None] = []
    metrics: dict[str, float | None] = {}
    phases_ms: dict[str, list[float]] | None = None
    profile: _Profile | None = None
    table_rows: dict[str, list[float]] | None = None
    servers: object = None
    versions: dict[str, str | None] = {}

    def figures(self) -> dict[str, float | None]:
        """Returns this run's value of each figure, or None for one that it does not have."""
        latency = self.step_ms["median"]
        if self.servers:  # Their steps end in bursts, of which a median says nothing.
            latency = 1000 * self.config.global_batch_size / self.samples_per_second
        profile = self.profile or _Profile()
        sent = _sum_by_worker(profile.bytes_sent)
        return {
            "busiest_sent_mb": max(sent) / 2**20 if sent else None,
            "lookup_skew": _most_over_mean(profile.lookups),
            "row_skew": _most_over_mean(_sum_by_worker(self.table_rows or {})),
            "samples_per_second": self.samples_per_second,
            "steps_per_second": 1000 / latency,
            "latency_ms": latency,
            "peak_rss_mb": max(self.peak_rss_mb),
            "input_wait_share": None
            if self.input_wait_ms is None
            else self.input_wait_ms / latency,
            "loss": self.losses[-1] if self.losses else None,
            **self.metrics,
        }


@dataclass
class CaseResult:
    """A case, and how its runs went."""

    case: Case
    status: Literal["ok", "absent", "failed"] = "ok"
    reason: str | None = None  # why it is absent, or failed
    records: list[Record] = field(default_factory=list)  # one for each repeat
    problems: list[str] = field(default_factory=list)  # broken limits and regressions

    @property
    def figures(self) -> dict[str, Figure]:
        runs = [record.figures() for record in self.records] if self.status == "ok" else []
        figures = {}
        for name in FIGURES:
            if values := [value for run in runs if (value := run.get(name)) is not None]:
                figures[name] = Figure(median(values), min(values), max(values))
        return figures

    @property
    def work_per_step(self) -> int:
        """The keys of an embedding step, or else the samples that a step really had."""
        return int(self.case.settings.get("keys") or self.records[0].config.global_batch_size)

    @property
    def phases_ms(self) -> dict[str, float] | None:
        runs = [record.phases_ms for record in self.records if record.phases_ms]
        return {p: median(fmean(run[p]) for run in runs) for p in runs[0]} if runs else None

    @property
    def losses(self) -> list[float | None]:
        return self.records[0].losses if self.records else []

    def broken_limits(self) -> list[str]:
        problems = []
        figures = self.figures
        for side, sign, limits in (("min", 1, self.case.min), ("max", -1, self.case.max)):
            for name, limit in limits.items():
                if name not in figures:
                    problems.append(f"it has a {side} on {name}, but gave no such figure")
                elif sign * (value := figures[name].median) < sign * limit:
                    problems.append(f"{name} is {value:.6g}, past its {side} of {limit:g}")
        return problems

    def regressions(self, baseline: dict[str, Figure], tolerance: float) -> list[str]:
        """Describes each figure whose median is worse than the baseline's worst run, beyond `tolerance`."""
        problems = []
        figures = self.figures
        for name, sign in _DIRECTIONS.items():
            if name in figures and name in baseline:
                before = baseline[name]
                now = figures[name].median
                worst = before.min if sign > 0 else before.max
                if sign * (worst - now) > tolerance * worst:
                    problems.append(f"{name} regressed from {before.median:.6g} to {now:.6g}")
        return problems

    def as_json(self) -> dict[str, object]:
        return {
            **{name: getattr(self.case, name) for name in ("label", "name", "settings", "data")},
            "status": self.status,
            "reason": self.reason,
            "runs": len(self.records) if self.status == "ok" else 0,
            "figures": self.figures,
            "phases_ms": self.phases_ms,
            "losses": self.losses,
            "problems": self.problems,
        }


class RatioResult(msgspec.Struct):
    name: str
    value: float | None  # None if either side did not run
    target: float | None
    met: bool | None


class Results(msgspec.Struct):
    """What bench.json holds."""

    suite: str
    description: str
    repeats: int
    cases: list[CaseResult]
    ratios: list[RatioResult]
    hardware: dict[str, object]
    versions: dict[str, str]

    def to_json(self) -> str:
        fields = msgspec.structs.asdict(self) | {"cases": [c.as_json() for c in self.cases]}
        return json.dumps(msgspec.to_builtins(fields), indent=1)


class _BaselineCase(msgspec.Struct):
    label: str
    figures: dict[str, Figure]


class _Baseline(msgspec.Struct):
    cases: list[_BaselineCase]


def read_baseline(folder: Path) -> dict[str, dict[str, Figure]]:
    """Returns the figures of an earlier run, by the label of each case."""
    try:
        # msgspec's own parser would refuse the NaN that a diverged loss leaves in the file.
        baseline = msgspec.convert(json.loads((folder / "bench.json").read_text()), _Baseline)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise DenseDemoError(
            f"{folder} holds no readable bench.json ({error}). Give the output folder of an earlier run."
        ) from error
    return {case.label: case.figures for case in baseline.cases}


def measure_ratio(ratio: Ratio, results: list[CaseResult]) -> RatioResult:
    """Returns a ratio's value. Speeds go by the median step, so that one slow step does not decide."""

    def values(selector: dict[str, object]) -> list[float]:
        chosen = [r for r in results if r.status == "ok" and r.case.matches(selector)]
        if ratio.least:
            return [r.figures[ratio.least].median for r in chosen if ratio.least in r.figures]
        return [r.figures["steps_per_second"].median * r.work_per_step for r in chosen]

    of, over = values(ratio.of), values(ratio.over)
    value = None
    if of and of[0] and over:
        value = min(over) / of[0] if ratio.least else of[0] / max(over)
    met = None if value is None or ratio.target is None else value >= ratio.target
    return RatioResult(ratio.name, value, ratio.target, met)


def _sum_by_worker(lists: dict[str, list[float]]) -> list[float]:
    return [sum(values) for values in zip(*lists.values(), strict=True)]


def _most_over_mean(numbers: list[float]) -> float | None:
    return max(numbers) / fmean(numbers) if any(numbers) else None
