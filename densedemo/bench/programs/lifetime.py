"""Times tables that live long: `stream` times steps on ever new keys, and `save` times checkpoints."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import densedemo
from densedemo import startup
from densedemo.arrays import Array, Tensor
from densedemo.bench.programs import common
from densedemo.hashing import mix
from densedemo.runtime.host import machine
from densedemo.runtime.settings import Settings

_EXPONENT = 1.1  # of the power law
_TABLE_OPTIONS = ("dtype", "admit_after", "expire_after", "capacity", "evict")
Measured = tuple[list[float], dict[str, float]]  # the seconds of each step, and other figures


def arguments() -> argparse.Namespace:
    parser = common.parser_for(__doc__, ["stream", "save"])
    add = parser.add_argument
    add("--optimizer", default="rowwise_adagrad")
    add("--width", type=int, required=True)
    add("--dtype", default="fp32")
    add("--keys", type=int, required=True, help="in a batch")
    for option in ("admit_after", "expire_after", "capacity"):
        add(f"--{option}", type=int)
    add("--evict")
    add("--intra", type=int, help="threads for the steps")
    add("--ids", type=int, help="draw keys from so many by a power law; else no batch repeats one")
    add("--batches", type=int, default=1, help="stream: in a timed step, so that it has a cut")
    add("--rows", type=int, help="save: of the table, of which one batch changes between saves")
    add("--kind", choices=["full", "delta", "background"], default="full", help="of save")
    return parser.parse_args()


class Training:
    """Trains one growing table, with no dense layers."""

    def __init__(self, args: argparse.Namespace) -> None:
        settings = Settings("mirrored", "cpu", kernels="native", intra=args.intra)
        self.context = startup.start(settings)
        import keras
        import tensorflow as tf

        options = {name: getattr(args, name) for name in _TABLE_OPTIONS}
        layer = densedemo.Embedding(densedemo.Table("ids", args.width, **options))
        inputs = keras.Input((), dtype="int64")
        self.model = keras.Model(inputs, layer(inputs))
        self.optimizer = densedemo.Optimizer(args.optimizer, common.RATE)
        weights = layer.trainable_weights
        self.optimizer.build(weights)
        upstream = tf.random.uniform([args.keys, args.width], -0.01, 0.01, seed=0)

        def step(keys: Tensor) -> Tensor:
            with tf.GradientTape() as tape:
                vectors = layer(keys, training=True)
            self.optimizer.apply(tape.gradient(vectors, weights, upstream), weights)
            return vectors

        spec = tf.TensorSpec([args.keys], tf.int64)
        self._step = tf.function(step, autograph=False).get_concrete_function(spec)
        self._to_tensor = tf.constant

    def timed_step(self, ids: Array) -> float:
        """Trains on the hashes of these ids, and returns the seconds that the step took."""
        keys = self._to_tensor(mix(ids.astype(np.uint64)).view(np.int64))
        return common.seconds_of(self._step, keys)


def _power_law_ids(random: np.random.Generator, args: argparse.Namespace) -> Array:
    tail = args.ids ** (1 - _EXPONENT)
    return (tail + (1 - tail) * random.random(args.keys)) ** (1 / (1 - _EXPONENT))


def stream(args: argparse.Namespace, training: Training) -> Measured:
    """Measures steps on a table whose keys keep coming, and the memory that it takes."""
    random = np.random.default_rng(0)

    def timed_batch(number: int) -> float:
        if args.ids:
            return training.timed_step(_power_law_ids(random, args))
        return training.timed_step(np.arange(args.keys) + number * args.keys)

    timed_batch(0)  # It allocates the step's own buffers, which are no part of a row.
    before = machine.rss_mb()
    seconds = []
    peaks = []
    for first in range(1, 1 + args.steps * args.batches, args.batches):
        seconds.append(sum(map(timed_batch, range(first, first + args.batches))))
        peaks.append(machine.peak_rss_mb())
    figures = {"memory_growth": peaks[-1] / peaks[(len(peaks) - 1) // 10]}
    if not (args.ids or args.capacity or args.expire_after):
        rows = args.steps * args.batches * args.keys
        figures["bytes_per_row"] = (machine.rss_mb() - before) * 2**20 / rows
    return seconds, figures


def save(args: argparse.Namespace, training: Training) -> Measured:
    """Measures how long a save delays training: the call, and what steps lose beside a background write."""
    random = np.random.default_rng(0)

    def timed_batch() -> float:
        if args.ids:
            return training.timed_step(_power_law_ids(random, args))
        return training.timed_step(random.choice(args.rows, args.keys, False))

    for first in range(0, args.rows, args.keys):
        training.timed_step(np.arange(first, first + args.keys) % args.rows)
    usual = np.median([timed_batch() for _ in range(20)])
    save_to = partial(
        densedemo.save,
        keep=1,
        full_every=1000 if args.kind == "delta" else 1,
        background=args.kind == "background",
    )
    seconds = []
    with tempfile.TemporaryDirectory(dir=args.output_dir) as folder:
        for _ in range(args.steps):
            timed_batch()
            delay = common.seconds_of(save_to, folder, training.model, training.optimizer)
            while training.context.pending_save:
                delay += timed_batch() - usual
                delay += common.seconds_of(lambda: training.context.finish_saving(wait=False))
            seconds.append(delay)
        size = sum(file.stat().st_size for file in max(Path(folder).glob("step-*")).iterdir())
    return seconds, {"checkpoint_mb": size / 2**20}


def main() -> None:
    args = arguments()
    measure = stream if args.engine == "stream" else save
    seconds, figures = measure(args, Training(args))
    common.write_record(
        args.output_dir, seconds, args.keys * args.batches, ["tensorflow", "keras"], metrics=figures
    )


if __name__ == "__main__":
    main()
