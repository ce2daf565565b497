"""Report what is installed, which runners will work, and how to mend each lack."""

import argparse

from densedemo import console, startup
from densedemo.errors import DenseDemoError
from densedemo.install import cluster_check, doctor
from densedemo.runtime import exits, watchdog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Under a launcher it also checks that all workers meet and have the same versions."
    )
    add = parser.add_argument
    add("--device", choices=["auto", "cpu", "gpu"], default="auto", help="for the workers' meeting")
    add("--timeout", type=console.positive_float, default=120.0, help="seconds to wait for workers")


def run(args: argparse.Namespace) -> None:
    if startup.detect_launch(in_program=False).size > 1:
        with exits.ending_the_job():
            watchdog.start(max(args.timeout, 5), "set-up", watchdog.Pace.LONG)
            cluster_check.check_cluster(args.device)
    elif not doctor.print_report():
        raise DenseDemoError("nothing can train until TensorFlow imports.")
