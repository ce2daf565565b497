"""What every timed program shares: its first flags, its timing loop and its record."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

from densedemo import console
from densedemo.bench.timing import timing
from densedemo.runtime.host import machine
from densedemo.runtime.host.allocator import use_allocator

RATE = 0.001  # the learning rate


def parser_for(description: str | None, engines: list[str]) -> argparse.ArgumentParser:
    """Sets the allocator up, and returns a parser with the flags that the benchmark always gives.

    `engines` are the values of a case's `runner` that this program stands for.
    """
    use_allocator()  # Peers gain from it as much as we do.
    parser = console.Parser(description=description)
    parser.add_argument("--engine", choices=engines, required=True)
    parser.add_argument("--workers", type=int, default=1, help="most programs have only one")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=20, help="to time")
    return parser


def seconds_of(function: Callable[..., object], *arguments: object) -> float:
    """Calls a function, and returns how long it took."""
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def write_record(
    folder: Path, seconds: list[float], samples: int, packages: list[str], **more: object
) -> None:
    """Writes the part of a runner's run.json that the benchmark reads."""
    record = {
        **timing(seconds, samples),
        "peak_rss_mb": [machine.peak_rss_mb()],
        "config": {"global_batch_size": samples},
        "versions": {name: machine.package_version(name) for name in packages},
        **more,
    }
    (folder / "run.json").write_text(json.dumps(record))
