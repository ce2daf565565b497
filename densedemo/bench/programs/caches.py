"""Times a DLRM step whose tables are in memory, or on a disk behind a cache, once that is in balance."""

import argparse
import gc
import tempfile
from collections.abc import Iterator
from itertools import islice

import numpy as np

import densedemo
from densedemo.arrays import Array, Nest
from densedemo.bench.programs import common
from densedemo.runtime.host import machine

_EXPONENT = 1.05
_FLOATS = 13
_SCATTER = 2_654_435_761  # a prime, by which the frequent keys are spread over a table


def _batch(args: argparse.Namespace, keys: Array) -> Nest:
    import tensorflow as tf

    floats = np.random.default_rng(keys[0]).random((args.samples, _FLOATS), np.float32)
    return tf.nest.map_structure(
        tf.constant, ((keys, floats), (keys[:, :1] % 2).astype(np.float32))
    )


def _every_key(args: argparse.Namespace, rows: int) -> Iterator[Nest]:
    """Yields batches that train all rows. One that was never trained would cost no read."""
    for start in range(0, rows, args.samples):
        keys = np.arange(start, start + args.samples) % rows
        yield _batch(args, np.tile(keys[:, np.newaxis], args.tables))


def _power_law(args: argparse.Namespace) -> Iterator[Nest]:
    random, shape = np.random.default_rng(0), (args.samples, args.tables)
    cumulative = np.cumsum(np.arange(1, args.rows + 1) ** -_EXPONENT)
    while True:
        ranks = np.searchsorted(cumulative, random.random(shape) * cumulative[-1])
        yield _batch(args, ranks * _SCATTER % args.rows)


def _trainer(args: argparse.Namespace, tables: list["densedemo.Table"]) -> "densedemo.Trainer":
    import keras

    keys, floats = keras.Input((len(tables),), dtype="int64"), keras.Input((_FLOATS,))
    vectors = keras.layers.Reshape((len(tables), args.width))(
        densedemo.Embedding(densedemo.Packed(tables))(keys)
    )
    dense = densedemo.mlp(floats, (512, 256, 64, args.width), "bottom")
    joined = keras.ops.concatenate([dense, densedemo.PairwiseDots()([dense, vectors])], axis=1)
    model = keras.Model(
        (keys, floats), densedemo.Dense(1)(densedemo.mlp(joined, (512, 256), "top"))
    )
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    optimizer = densedemo.Optimizer(args.optimizer, common.RATE)
    return densedemo.Trainer(model, optimizer, loss, overlap=args.overlap)


def _measure(args: argparse.Namespace, folder: str) -> None:
    on_disk = {"table_device": "disk", "table_dir": folder, "table_cache_mb": args.cache_mb}
    engine = densedemo.init(device="cpu", **on_disk if args.cache_mb else {}).engine

    def start(rows: int) -> tuple["densedemo.Trainer", list["densedemo.Table"]]:
        tables = [densedemo.Table(f"{rows}_{i}", args.width, rows=rows) for i in range(args.tables)]
        trainer = _trainer(args, tables)
        list(trainer.train(_every_key(args, rows)))
        return trainer, tables

    # Tiny tables show what the process takes without rows.
    start(10)
    gc.collect()
    without_rows = machine.rss_mb()
    (trainer, tables), batches = start(args.rows), _power_law(args)
    list(trainer.train(islice(batches, args.warm_up)))
    beside_cache = machine.rss_mb() - without_rows - args.cache_mb

    assert engine.cache_traffic
    trainer.driver.take_figures(), engine.cache_traffic(tables)
    steps = trainer.train(list(islice(batches, args.steps)))
    seconds = [common.seconds_of(next, steps) for _ in range(args.steps)]
    figures = {"bytes_per_row": beside_cache * 2**20 / (args.rows * args.tables)}
    if traffic := engine.cache_traffic(tables).values():
        stepped = sum(trainer.driver.take_figures().rows_stepped.values())
        figures["hit_rate"] = 1 - sum(each.misses for each in traffic) / stepped
    common.write_record(args.output_dir, seconds, args.samples, ["tensorflow"], metrics=figures)


def main() -> None:
    parser = common.parser_for(__doc__, ["cached"])
    sizes = {"tables": 26, "rows": 384_616, "width": 64, "samples": 2048, "warm_up": 20}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--optimizer", default="rowwise_adagrad")
    parser.add_argument(
        "--cache_mb", type=float, default=0, help="without it, all rows are in memory"
    )
    parser.add_argument(
        "--no_overlap", dest="overlap", action="store_false", help="read no rows ahead"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.output_dir) as folder:
        _measure(args, folder)


if __name__ == "__main__":
    main()
