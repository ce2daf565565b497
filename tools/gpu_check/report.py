"""The report of the check, in Markdown."""

from dataclasses import dataclass
from statistics import median
from typing import Any

_REHEARSAL = "**A rehearsal on the host, with small workloads. Its times say nothing of a GPU.**"


@dataclass(frozen=True)
class Outcome:
    """How one stage went."""

    records: list[dict[str, Any]]
    seconds: float
    problem: str = ""  # why the stage as a whole failed, or did not run
    log: str = ""  # the last lines that it printed, apart from records
    ran: bool = True

    @property
    def failures(self) -> list[dict[str, Any]]:
        return [record for record in self.records if "error" in record]

    @property
    def passed(self) -> bool:
        return not (self.problem or self.failures)

    @property
    def verdict(self) -> str:
        if not self.ran:
            return f"not run: {self.problem}"
        cases = sum("name" in record for record in self.records)
        counts = f"{cases - len(self.failures)} of {cases} cases" if cases else ""
        details = ", ".join(filter(None, [counts, self.problem, f"{self.seconds:.0f} s"]))
        return f"{'passed' if self.passed else 'FAILED'} ({details})"


def as_markdown(outcomes: dict[str, Outcome], on_host: bool) -> str:
    lines = ["# GPU check", ""]
    if on_host:
        lines += [_REHEARSAL, ""]
    for stage in ("machine", "build"):
        records = outcomes[stage].records if stage in outcomes else []
        lines += [f"- {name}: {value}" for record in records for name, value in record.items()]
    lines += ["", *_table(["Stage", "Result"], [[t, o.verdict] for t, o in outcomes.items()])]
    if "benchmark" in outcomes and outcomes["benchmark"].records:
        lines += _benchmark(outcomes["benchmark"].records, on_host)
    for title, outcome in outcomes.items():
        texts = {f"{title}: {record['name']}": record["error"] for record in outcome.failures}
        if outcome.problem and outcome.ran:
            texts[title] = outcome.log
        for heading, text in texts.items():
            lines += ["", f"## Failed: {heading}", ""]
            lines += [f"    {line}" for line in text.splitlines()]
    return "\n".join(lines) + "\n"


def _benchmark(records: list[dict[str, Any]], on_host: bool) -> list[str]:
    """The first record has the bandwidth of a plain copy, and each of the others a workload."""
    bandwidth = records[0]["copy_bytes_per_second"]
    heads = ["Workload", "ms", "Forward, ms", "PyTorch, ms", "Our speed", "Billion keys/s"]
    heads += ["Share of copy bandwidth", "Launches, copies, waits", "Target on an H100"]
    rows = [_row(record, bandwidth, on_host) for record in records[1:] if "error" not in record]
    copy = f"A copy moves {bandwidth / 1e9:,.0f} GB/s, read and written."
    return ["", copy, "", *_table(heads, rows)]


def _row(record: dict[str, Any], bandwidth: float, on_host: bool) -> list[str]:
    ms, peer_ms = median(record["ms"]), median(record["pytorch_ms"])
    met = {}
    if target := record["target_ms"]:
        met[f"{target:.2g} ms"] = ms <= target
    if target := record["target_ratio"]:
        met[f"{target}×"] = peer_ms / ms >= target
    verdicts = [f"{target} {'met' if ok else '**missed**'}" for target, ok in met.items()]
    return [
        record["name"],
        *(_time(record[name]) for name in ("ms", "forward_ms", "pytorch_ms")),
        f"{peer_ms / ms:.2f}×",
        f"{record['keys'] / ms / 1e6:.3g}",
        f"{1000 * record['bytes'] / ms / bandwidth:.0%}",
        "{launches}, {copies}, {waits}".format(**record),
        "; ".join(met if on_host else verdicts),
    ]


def _time(rounds: list[float]) -> str:
    return f"{median(rounds):.3f} ±{(max(rounds) - min(rounds)) / 2 / median(rounds):.0%}"


def _table(heads: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows)]
