"""Run a suite of benchmarks and write a report."""

import argparse
import json
import os
import platform
import shutil
import sys
import tempfile
import time
from pathlib import Path

from densedemo import __version__, console
from densedemo.bench import report, results
from densedemo.bench.execution import Executor
from densedemo.bench.results import Result
from densedemo.bench.suite import Suite, built_in_names, load_suite
from densedemo.errors import DenseDemoError
from densedemo.files import check_writable, staged
from densedemo.runtime.host import machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", nargs="?", default="quick", help=f"{', '.join(built_in_names())}, or a TOML file")
    add("--output_dir", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--repeats", type=console.positive_int, help="default: the suite's")
    add("--only", default="", metavar="TEXT", help="run the cases whose label has this text")
    add(
        "--baseline",
        type=Path,
        metavar="DIR",
        help="fail on regressions against this earlier output",
    )
    add(
        "--tolerance",
        type=console.fraction,
        default=0.1,
        help="the loss that counts as a regression",
    )
    add(
        "--timeout", type=console.positive_float, default=1800, help="seconds for one run of a case"
    )
    add(
        "--peer_python",
        default=os.environ.get("DENSEDEMO_PEER_PYTHON"),
        metavar="PYTHON",
        help="the Python that has PyTorch and TorchRec; also $DENSEDEMO_PEER_PYTHON",
    )


def run(args: argparse.Namespace) -> None:
    suite = load_suite(args.suite)
    suite.cases[:] = [case for case in suite.cases if args.only in case.label]
    if not suite.cases:
        raise DenseDemoError(
            f"no case of {suite.name} has {args.only!r} in its label. Check --only."
        )
    if args.peer_python and not shutil.which(args.peer_python):
        raise DenseDemoError(f"--peer_python {args.peer_python} is no program. Name a Python.")
    baseline = results.read_baseline(args.baseline) if args.baseline else {}
    if args.baseline and not any(case.label in baseline for case in suite.cases):
        raise DenseDemoError(
            f"{args.baseline} has none of these cases. Give a run of the same suite."
        )
    folder = (
        args.output_dir or Path("runs") / f"bench-{suite.name}-{time.strftime('%Y%m%d-%H%M%S')}"
    )
    if (folder / "cases").exists():
        raise DenseDemoError(f"{folder} holds an earlier benchmark. Choose another --output_dir.")
    check_writable(folder / "bench.json")

    bench = _measure(suite, args, folder)
    for case in bench["cases"]:
        case["problems"] += results.regressions(
            case, baseline.get(case["label"], {}), args.tolerance
        )
    outputs = {"bench.json": json.dumps(bench, indent=1), "report.html": report.as_html(bench)}
    if charts := report.throughput_charts(bench):
        outputs["throughput.svg"] = charts[0]
    for name, text in outputs.items():
        with staged(folder / name) as temporary:
            temporary.write_text(text, "utf-8")
    _print_table(results.case_rows(bench["cases"]))
    if bench["ratios"]:
        _print_table(results.ratio_rows(bench["ratios"]))
    print(
        "",
        *results.notes(bench["cases"]),
        f"Report: {folder / 'report.html'}",
        sep="\n",
        flush=True,
    )
    if bad := sum(case["status"] == "failed" or bool(case["problems"]) for case in bench["cases"]):
        raise DenseDemoError(
            f"{bad} of {len(suite.cases)} cases failed, regressed or broke a limit."
        )


def _measure(suite: Suite, args: argparse.Namespace, folder: Path) -> Result:
    """Cases take turns, so that a machine whose speed drifts treats them alike."""
    repeats = args.repeats or suite.repeats
    records: list[list[Result]] = [[] for _ in suite.cases]
    with tempfile.TemporaryDirectory(dir=folder.resolve()) as scratch:
        executor = Executor(Path(scratch), args.peer_python or sys.executable, args.timeout)
        states = [
            ("absent", lack) if (lack := executor.lack(c)) else ("ok", None) for c in suite.cases
        ]
        for repeat in range(1, repeats + 1):
            for i, case in enumerate(suite.cases):
                if states[i][0] == "ok":
                    console.info(f"Repeat {repeat} of {repeats}: {case.label}")
                    try:
                        records[i].append(executor.run(case, folder / "cases" / f"{i}-{repeat}"))
                    except DenseDemoError as error:
                        states[i] = ("failed", str(error))
                        console.warn(f"It failed: {error}")
    cases = [
        results.summarise(c, r, *s) for c, r, s in zip(suite.cases, records, states, strict=True)
    ]
    versions = {k: v for runs in records for run in runs for k, v in run["versions"].items() if v}
    return {
        "suite": suite.name,
        "description": suite.description,
        "repeats": repeats,
        "cases": cases,
        "ratios": results.ratios(suite, cases),
        "hardware": {
            "cpu": machine.cpu_name(),
            "cores": machine.usable_cores(),
            "memory_gb": round(machine.memory_bytes() / 2**30, 1),
            "gpus": machine.nvidia_gpu_count(),
            "platform": platform.platform(),
        },
        "versions": {"densedemo": __version__} | versions,
    }


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for first, *rest in rows:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")
