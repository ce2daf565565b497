"""The timing loop of every program."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from densedemo.bench.timing import timing
from densedemo.runtime.host import machine
from densedemo.runtime.host.allocator import use_allocator

RATE = 0.001


def parser_for(description: str | None) -> argparse.ArgumentParser:
    use_allocator()  # peers gain from it as much as we do
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=20)
    return parser


def time_steps(step: Callable[[int], Any], steps: int) -> tuple[list[float], list[Any]]:
    seconds, results = [], []
    for number in range(steps):
        started = time.perf_counter()
        results.append(step(number))
        seconds.append(time.perf_counter() - started)
    return seconds, results


def write_record(
    folder: Path, seconds: list[float], samples: int, packages: list[str], **more: Any
) -> None:
    """The part of a runner's run.json that the benchmark reads."""
    versions = {name: machine.package_version(name) for name in packages}
    record = timing(seconds, samples) | {"peak_rss_mb": [machine.peak_rss_mb()]}
    record["config"] = {"global_batch_size": samples}
    (folder / "run.json").write_text(json.dumps(record | {"versions": versions} | more))
