"""The embedding workloads, and the timing loop of every program."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from densedemo.reporting.timing import timing
from densedemo.runtime.host import machine
from densedemo.runtime.host.allocator import use_allocator

RATE = 0.001
KEY_BATCHES = 4  # with the warm-up's five steps, a growing table has seen every key


def parser_for(description: str | None) -> argparse.ArgumentParser:
    use_allocator()  # peers gain from it as much as we do
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=20)
    return parser


def embedding_arguments(engines: list[str]) -> argparse.Namespace:
    """An embedding step is a lookup, its backward pass and the update."""
    parser = parser_for(embedding_arguments.__doc__)
    add = parser.add_argument
    add("--engine", choices=engines, required=True)
    add("--optimizer", default="sgd")
    for name in ("keys", "rows", "width"):
        add(f"--{name}", type=int, required=True)
    add("--distribution", choices=["uniform", "zipf", "distinct"], default="uniform")
    add("--bag", type=int, default=0, help="sum this many keys at a time")
    add("--growing", action="store_true")
    return parser.parse_args()


def embedding_inputs(
    rows: int, width: int, keys: int, distribution: str, bag: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Batches of keys, and the gradient of the output; the same in every program."""
    random = np.random.default_rng(0)
    draw = {
        "uniform": lambda: random.integers(0, rows, keys),
        "zipf": lambda: (random.zipf(1.1, keys) - 1) % rows,
        "distinct": lambda: random.choice(rows, keys, replace=False),
    }[distribution]
    outputs = keys // (bag or 1)
    batches = [draw()[: outputs * (bag or 1)] for _ in range(KEY_BATCHES)]
    return batches, (random.random((outputs, width), np.float32) - np.float32(0.5)) / 64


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
