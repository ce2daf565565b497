"""Runs a command on stand-in GPUs: python -m tests.gpu.standin --gpus 2 --counts -- COMMAND..."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.standin import build, log
from tests.gpu.standin.environment import DRIVERS, Machine


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tests.gpu.standin", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--gpus", type=int, choices=range(1, 9), default=Machine.gpus)
    add("--driver", type=int, choices=DRIVERS, default=Machine.driver)
    add("--capability", type=int, default=Machine.capability, help="such as 75 for a T4")
    add("--memory_mb", type=int, default=Machine.memory_mb, help="of each GPU")
    add("--lag_ms", type=float, default=Machine.lag_ms, help="how long streams leave their work")
    add("--seed", type=int, default=Machine.seed, help="of the order of streams and threads")
    add("--horovod", action="store_true", help="use Horovod's NCCL build, which takes minutes once")
    add("--self_check", action="store_true", help="let jobs run the CUDA kernels' self-check")
    add("--counts", action="store_true", help="print the counts of a steady step")
    add("--list", action="store_true", help="print them, and that step's calls in order")
    add("--logs", type=Path, metavar="DIR", help="keep the logs in this new folder")
    add("command", nargs="+")
    options = parser.parse_args()
    if reason := build.why_unavailable():
        parser.error(reason)
    if options.logs and options.logs.exists():
        parser.error(f"{options.logs} exists already")
    return options


def report(process: log.Log, with_calls: bool) -> None:
    try:
        title, part = "a steady step", process.steady_step()
    except LookupError:
        title, part = "the whole process, which has no steady step", process
    if with_calls:
        print(part.listing())
    for gpu, counts in part.counts_by_gpu().items():
        print(f"Rank {process.rank}, GPU {gpu}, {title}: {counts}")


def main() -> int:
    options = parse()
    machine = Machine(**{name: getattr(options, name) for name in Machine.__dataclass_fields__})
    with tempfile.TemporaryDirectory(prefix="standin-") as scratch:
        folder = options.logs or Path(scratch)
        environment = os.environ | machine.environment(folder)
        status = subprocess.run(options.command, env=environment, check=False).returncode
        for process in log.read(folder):
            # A job may have hidden the message, as it does while it imports TensorFlow.
            for fault in process.of_kind("fault"):
                print(f"Rank {process.rank} was stopped: {fault.detail}", file=sys.stderr)
                status = status or 1
            if options.counts or options.list:
                report(process, options.list)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
