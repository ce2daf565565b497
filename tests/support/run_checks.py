"""Runs checks on every process of a launch: `python -m tests.support.run_checks FOLDER CHECK...`.

A check is a function in one of `MODULES` that takes a `CheckRun`. It is named as
`function-kernels-argument-...`, where the kernels are native unless they are given. A failure ends the
job with its traceback. Each pass leaves a file in FOLDER, which holds the check's processor seconds.
"""

import sys
import time
from pathlib import Path

import densedemo
from tests.support import (
    exchange_checks,
    library_checks,
    loss_checks,
    overlap_checks,
    process_checks,
)
from tests.support.check_run import CheckRun

MODULES = exchange_checks, library_checks, loss_checks, overlap_checks, process_checks


def main(folder, *checks):
    comm = densedemo.init().comm
    for check in checks:
        name, *words = check.split("-")
        kernels, *arguments = words or ["native"]
        (function,) = (getattr(module, name) for module in MODULES if hasattr(module, name))
        started = time.process_time()
        function(CheckRun(comm, Path(folder), kernels), *arguments)
        passed = Path(folder, f"passed-{comm.process_index}-{check}")
        passed.write_text(f"{time.process_time() - started:.1f}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
