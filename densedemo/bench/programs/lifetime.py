"""Tables that live long: `stream` times steps on keys that keep coming, and `save` times checkpoints."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import densedemo
from densedemo import startup
from densedemo.bench.programs import common
from densedemo.hashing import mix
from densedemo.runtime.host import machine
from densedemo.runtime.settings import Settings

_EXPONENT = 1.1  # of the power law


def arguments() -> argparse.Namespace:
    parser = common.parser_for(__doc__)
    add = parser.add_argument
    add("--engine", choices=["stream", "save"], required=True)
    add("--optimizer", default="rowwise_adagrad")
    add("--width", type=int, required=True)
    add("--dtype", default="fp32")
    add("--keys", type=int, required=True, help="in a batch")
    for option in ("admit_after", "expire_after", "capacity"):
        add(f"--{option}", type=int)
    add("--evict")
    add("--intra", type=int, help="threads for the steps")
    add(
        "--ids",
        type=int,
        help="draw from so many by a power law; without it a batch repeats no key",
    )
    add(
        "--batches",
        type=int,
        default=1,
        help="stream: in what is timed as one step, so that it has a cut",
    )
    add("--rows", type=int, help="save: of the table, of which one batch changes between saves")
    add("--kind", choices=["full", "delta", "background"], default="full", help="of save")
    return parser.parse_args()


class Training:
    """One growing table, with no dense layers."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.engine = startup.start(
            Settings("mirrored", "cpu", kernels="native", intra=args.intra)
        ).engine
        import keras
        import tensorflow as tf

        options = ("dtype", "admit_after", "expire_after", "capacity", "evict")
        table = densedemo.Table(
            "ids", args.width, **{name: getattr(args, name) for name in options}
        )
        layer, given = densedemo.Embedding(table), keras.Input((), dtype="int64")
        self.model, self.optimizer = (
            keras.Model(given, layer(given)),
            densedemo.Optimizer(args.optimizer, common.RATE),
        )
        self.optimizer.build(weights := layer.trainable_weights)
        upstream = tf.random.uniform([args.keys, args.width], -0.01, 0.01, seed=0)

        def step(keys: Any) -> Any:
            with tf.GradientTape() as tape:
                vectors = layer(keys, training=True)
            self.optimizer.apply(tape.gradient(vectors, weights, upstream), weights)
            return vectors

        self._step = tf.function(step, autograph=False).get_concrete_function(
            tf.TensorSpec([args.keys], tf.int64)
        )
        self._constant = tf.constant

    def timed_step(self, ids: np.ndarray) -> float:
        keys = self._constant(mix(ids.astype(np.uint64)).view(np.int64))
        started = time.perf_counter()
        self._step(keys)
        return time.perf_counter() - started


def _skewed(random: np.random.Generator, args: argparse.Namespace) -> np.ndarray:
    tail = args.ids ** (1 - _EXPONENT)
    return (tail + (1 - tail) * random.random(args.keys)) ** (1 / (1 - _EXPONENT))


def stream(args: argparse.Namespace, training: Training) -> tuple[list[float], dict[str, float]]:
    random, seconds, memory = np.random.default_rng(0), [], list[float]()

    def ids(batch: int) -> np.ndarray:
        return _skewed(random, args) if args.ids else np.arange(args.keys) + batch * args.keys

    training.timed_step(ids(0))  # the step's own buffers are no part of a row
    before = machine.rss_mb()
    for step in range(args.steps):
        seconds.append(
            sum(training.timed_step(ids(1 + step * args.batches + i)) for i in range(args.batches))
        )
        memory.append(machine.peak_rss_mb())
    figures = {"memory_growth": memory[-1] / memory[(len(memory) - 1) // 10]}
    if not (args.ids or args.capacity or args.expire_after):
        figures["bytes_per_row"] = (
            (machine.rss_mb() - before) * 2**20 / (args.steps * args.batches * args.keys)
        )
    return seconds, figures


def save(args: argparse.Namespace, training: Training) -> tuple[list[float], dict[str, float]]:
    """What is timed is the delay to training: the call, and what the steps beside a background write lose."""
    random, seconds, engine = np.random.default_rng(0), [], training.engine

    def step() -> float:
        return training.timed_step(
            _skewed(random, args) if args.ids else random.choice(args.rows, args.keys, False)
        )

    def timed(function: Callable[[], Any]) -> float:
        return common.time_steps(lambda _: function(), 1)[0][0]

    for first in range(0, args.rows, args.keys):
        training.timed_step(np.arange(first, first + args.keys) % args.rows)
    usual, full_every = np.median([step() for _ in range(20)]), 1000 if args.kind == "delta" else 1
    with tempfile.TemporaryDirectory(dir=args.output_dir) as folder:
        options: Any = {
            "keep": 1,
            "full_every": full_every,
            "background": args.kind == "background",
        }
        for _ in range(args.steps):
            step()
            seconds.append(
                timed(lambda: densedemo.save(folder, training.model, training.optimizer, **options))
            )
            while engine.pending_save:
                seconds[-1] += step() - usual + timed(lambda: engine.finish_saving(wait=False))
        size = sum(file.stat().st_size for file in max(Path(folder).glob("step-*")).iterdir())
    return seconds, {"checkpoint_mb": size / 2**20}


def main() -> None:
    args = arguments()
    seconds, figures = {"stream": stream, "save": save}[args.engine](args, Training(args))
    common.write_record(
        args.output_dir, seconds, args.keys * args.batches, ["tensorflow", "keras"], metrics=figures
    )


if __name__ == "__main__":
    main()
