"""From the runs of a suite to its figures and verdicts."""

import json
from pathlib import Path
from statistics import fmean, median
from typing import Any

from densedemo.bench.suite import FIGURES, Case, Suite
from densedemo.errors import DenseDemoError

Result = dict[str, Any]
_WATCHED = {
    "samples_per_second": 1,
    "peak_rss_mb": -1,
    "auc": 1,
    "hr_at_10": 1,
}  # 1: more is better


def summarise(case: Case, records: list[Result], status: str, reason: str | None) -> Result:
    runs = [_figures(record) for record in records] if status == "ok" else []
    values = {name: [run[name] for run in runs if run.get(name) is not None] for name in FIGURES}
    figures = {
        n: {"median": median(v), "min": min(v), "max": max(v)} for n, v in values.items() if v
    }
    profiles = [record["phases_ms"] for record in records if record.get("phases_ms")]
    return {
        "label": case.label,
        "name": case.name,
        "settings": case.settings,
        "data": case.data,
        "status": status,
        "reason": reason,
        "runs": len(runs),
        "figures": figures,
        "phases_ms": {p: median(fmean(run[p]) for run in profiles) for p in profiles[0]}
        if profiles
        else None,
        "losses": records[0].get("losses", []) if records else [],
        "problems": _broken_limits(case, figures) if runs else [],
    }


def _figures(record: Result) -> dict[str, Any]:
    latency, wait = record["step_ms"]["median"], record.get("input_wait_ms")
    return {
        "samples_per_second": record["samples_per_second"],
        "steps_per_second": 1000 / latency,
        "latency_ms": latency,
        "peak_rss_mb": max(record["peak_rss_mb"]),
        "input_wait_share": None if wait is None else wait / latency,
        "loss": (record.get("losses") or [None])[-1],
        **record.get("metrics", {}),
    }


def _broken_limits(case: Case, figures: Result) -> list[str]:
    problems = []
    for side, sign in (("min", 1), ("max", -1)):
        for name, limit in case.limits[side].items():
            if name not in figures:
                problems.append(f"it has a {side} on {name}, but gave no such figure")
            elif sign * figures[name]["median"] < sign * limit:
                problems.append(
                    f"{name} is {figures[name]['median']:.6g}, past its {side} of {limit:g}"
                )
    return problems


def ratios(suite: Suite, results: list[Result]) -> list[Result]:
    """By samples a step over the median step time, so that one slow step does not decide."""
    speeds = [
        (
            case,
            result["figures"]["steps_per_second"]["median"]
            * case.settings.get("global_batch_size", 1),
        )
        for case, result in zip(suite.cases, results, strict=True)
        if result["status"] == "ok"
    ]
    found = []
    for ratio in suite.ratios:
        of, over = (
            [s for case, s in speeds if case.matches(side)] for side in (ratio.of, ratio.over)
        )
        value = of[0] / max(over) if of and over else None
        met = None if value is None or ratio.target is None else value >= ratio.target
        found.append({"name": ratio.name, "value": value, "target": ratio.target, "met": met})
    return found


def read_baseline(folder: Path) -> dict[str, Result]:
    try:
        return {
            c["label"]: c["figures"]
            for c in json.loads((folder / "bench.json").read_text())["cases"]
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DenseDemoError(
            f"{folder} holds no readable bench.json ({error}). Give the output folder of an earlier run."
        ) from error


def regressions(result: Result, before: Result, tolerance: float) -> list[str]:
    """Figures whose median is worse than the baseline's worst run by more than the tolerance."""
    problems = []
    for name in _WATCHED.keys() & result["figures"].keys() & before.keys():
        sign, now = _WATCHED[name], result["figures"][name]["median"]
        worst = before[name]["min" if sign > 0 else "max"]
        if sign * (worst - now) > tolerance * worst:
            problems.append(f"{name} regressed from {before[name]['median']:.6g} to {now:.6g}")
    return sorted(problems)


def case_rows(results: list[Result]) -> list[list[str]]:
    """The table of cases, heading first. The spread is half the range of the repeats."""

    def cell(figures: Result, name: str, digits: int) -> str:
        value = figures[name]
        spread = (value["max"] - value["min"]) / 2 / value["median"] if value["median"] else 0
        return f"{value['median']:,.{digits}f} ±{spread:.0%}"

    rows = [["case", "samples/s", "steps/s", "latency ms", "peak MB", "input wait", "quality"]]
    for result in results:
        figures = result["figures"]
        if not figures:
            rows.append([result["label"], result["status"], *[""] * 5])
            continue
        shown = (
            ("samples_per_second", 0),
            ("steps_per_second", 2),
            ("latency_ms", 1),
            ("peak_rss_mb", 0),
        )
        wait = (
            f"{figures['input_wait_share']['median']:.1%}" if "input_wait_share" in figures else ""
        )
        quality = next(
            (f"{n} {cell(figures, n, 4)}" for n in ("auc", "hr_at_10", "loss") if n in figures), ""
        )
        rows.append([result["label"], *(cell(figures, *how) for how in shown), wait, quality])
    return rows


def ratio_rows(found: list[Result]) -> list[list[str]]:
    verdicts = {True: "met", False: "missed", None: ""}
    return [["speed ratio", "measured", "target", ""]] + [
        [
            ratio["name"],
            "not run" if ratio["value"] is None else f"{ratio['value']:.2f}×",
            "" if ratio["target"] is None else f"{ratio['target']:g}×",
            verdicts[ratio["met"]],
        ]
        for ratio in found
    ]


def notes(results: list[Result]) -> list[str]:
    lines = [
        f"{r['label']} is {r['status']}: {r['reason']}" for r in results if r["status"] == "absent"
    ]
    lines += [f"{r['label']} failed: {r['reason']}" for r in results if r["status"] == "failed"]
    return lines + [f"{r['label']}: {problem}" for r in results for problem in r["problems"]]
