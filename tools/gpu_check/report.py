"""The report of the check, in Markdown."""

import json
from dataclasses import dataclass, field
from statistics import median

_REHEARSAL = "**A rehearsal on the host, with small workloads. Its times say nothing of a GPU.**"


@dataclass(frozen=True)
class Timing:
    """The measurements of one workload. Each time is listed for every round."""

    ms: list[float]
    forward_ms: list[float]
    pytorch_ms: list[float]
    activity: list[int]  # a step's launches, copies and waits
    keys: int
    least_bytes: int
    target_ms: float | None
    target_ratio: float | None
    published: str = ""


@dataclass(frozen=True)
class Record:
    """One result of a stage: a case, which has a name, or some facts."""

    name: str = ""
    error: str = ""
    timing: Timing | None = None
    facts: dict[str, str] = field(default_factory=dict)
    copy_bytes_per_second: float = 0.0

    @classmethod
    def from_json(cls, text: str) -> "Record":
        fields = json.loads(text)
        timing = fields.pop("timing")
        return cls(**fields, timing=Timing(**timing) if timing else None)


@dataclass(frozen=True)
class Outcome:
    """How one stage went."""

    records: list[Record]
    seconds: float
    problem: str = ""  # why the stage as a whole failed, or did not run
    log: str = ""  # the last lines that it printed, apart from records
    ran: bool = True

    @property
    def failures(self) -> list[Record]:
        return [record for record in self.records if record.error]

    @property
    def passed(self) -> bool:
        return not (self.problem or self.failures)

    @property
    def verdict(self) -> str:
        if not self.ran:
            return f"not run: {self.problem}"
        cases = sum(bool(record.name) for record in self.records)
        counts = f"{cases - len(self.failures)} of {cases} cases" if cases else ""
        details = ", ".join(filter(None, [counts, self.problem, f"{self.seconds:.0f} s"]))
        return f"{'passed' if self.passed else 'FAILED'} ({details})"


def as_markdown(outcomes: dict[str, Outcome], on_host: bool) -> str:
    lines = ["# GPU check", ""]
    if on_host:
        lines += [_REHEARSAL, ""]
    for stage in ("machine", "build"):
        records = outcomes[stage].records if stage in outcomes else []
        lines += [
            f"- {name}: {value}" for record in records for name, value in record.facts.items()
        ]
    lines += ["", *_table(["Stage", "Result"], [[t, o.verdict] for t, o in outcomes.items()])]
    if "benchmark" in outcomes and outcomes["benchmark"].records:
        lines += _benchmark(outcomes["benchmark"].records, on_host)
    for title, outcome in outcomes.items():
        texts = {f"{title}: {record.name}": record.error for record in outcome.failures}
        if outcome.problem and outcome.ran:
            texts[title] = outcome.log
        for heading, text in texts.items():
            lines += ["", f"## Failed: {heading}", ""]
            lines += [f"    {line}" for line in text.splitlines()]
    return "\n".join(lines) + "\n"


def _benchmark(records: list[Record], on_host: bool) -> list[str]:
    """Returns the table of timings. The first record has the bandwidth of a plain copy."""
    bandwidth = records[0].copy_bytes_per_second
    heads = ["Workload", "ms", "Forward, ms", "PyTorch, ms", "Our speed", "Billion keys/s"]
    heads += [
        "Share of copy bandwidth",
        "Launches, copies, waits",
        "Target on an H100",
        "Published there",
    ]
    rows = [[r.name, *_figures(r.timing, bandwidth, on_host)] for r in records if r.timing]
    copy = f"A copy moves {bandwidth / 1e9:,.0f} GB/s, read and written."
    return ["", copy, "", *_table(heads, rows)]


def _figures(timing: Timing, bandwidth: float, on_host: bool) -> list[str]:
    ms, peer_ms = median(timing.ms), median(timing.pytorch_ms)
    met = {}
    if timing.target_ms:
        met[f"{timing.target_ms:.2g} ms"] = ms <= timing.target_ms
    if timing.target_ratio:
        met[f"{timing.target_ratio}×"] = peer_ms / ms >= timing.target_ratio
    verdicts = [f"{target} {'met' if ok else '**missed**'}" for target, ok in met.items()]
    return [
        *map(_time, (timing.ms, timing.forward_ms, timing.pytorch_ms)),
        f"{peer_ms / ms:.2f}×",
        f"{timing.keys / ms / 1e6:.3g}",
        f"{1000 * timing.least_bytes / ms / bandwidth:.0%}",
        ", ".join(map(str, timing.activity)),
        "; ".join(met if on_host else verdicts),
        timing.published,
    ]


def _time(rounds: list[float]) -> str:
    return f"{median(rounds):.3f} ±{(max(rounds) - min(rounds)) / 2 / median(rounds):.0%}"


def _table(heads: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows)]
