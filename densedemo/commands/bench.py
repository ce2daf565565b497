"""Run a suite of benchmarks and write a report."""

import argparse
import os
import time
from pathlib import Path

from densedemo import console
from densedemo.bench.suite import built_in_names, load_suite
from densedemo.errors import DenseDemoError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", nargs="?", default="quick", help=f"{', '.join(built_in_names())}, or a TOML file")
    add("--output_dir", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--repeats", type=console.positive_int, help="default: the suite's")
    add(
        "--only",
        action=console.Once,
        default="",
        metavar="TEXT",
        help="run the cases whose label has this text",
    )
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
    # These import matplotlib, which would slow down every other command.
    from densedemo.bench.report import render
    from densedemo.bench.run import run_suite

    suite = load_suite(args.suite, only=args.only, repeats=args.repeats)
    folder = args.output_dir or Path(f"runs/bench-{suite.name}-{time.strftime('%Y%m%d-%H%M%S')}")
    results = run_suite(
        suite,
        folder,
        baseline=args.baseline,
        tolerance=args.tolerance,
        timeout=args.timeout,
        peer_python=args.peer_python,
    )
    print(render.as_text(results), f"Report: {folder / 'report.html'}", sep="\n", flush=True)
    if bad := sum(case.status == "failed" or bool(case.problems) for case in results.cases):
        total = len(results.cases)
        raise DenseDemoError(f"{bad} of {total} cases failed, regressed or broke a limit.")
