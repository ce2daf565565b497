"""Times a DLRM step whose tables are in memory, or on a disk behind a cache, once that is in balance."""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import islice

import numpy as np

import densedemo
from densedemo.arrays import Nest
from densedemo.bench.programs import common
from densedemo.data.samples import slices
from densedemo.runtime.host import machine

_EXPONENT = 1.05
_FLOATS = 13
_SCATTER = 2_654_435_761  # a prime, by which the frequent keys are spread over a table
_ROWS_AT_ONCE = 1 << 14


def _batches(args: argparse.Namespace, rows: int) -> Iterator[Nest]:
    import tensorflow as tf

    random = np.random.default_rng(0)
    cumulative = np.cumsum(np.arange(1, rows + 1) ** -_EXPONENT)
    while True:
        ranks = np.searchsorted(
            cumulative, random.random((args.samples, args.tables)) * cumulative[-1]
        )
        x = ranks * _SCATTER % rows, random.random((args.samples, _FLOATS), np.float32)
        yield tf.nest.map_structure(tf.constant, (x, (ranks[:, :1] % 2).astype(np.float32)))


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
    from densedemo.embedding.store.rows import reset_values

    def start(rows: int) -> tuple["densedemo.Trainer", list["densedemo.Table"], Iterator[Nest]]:
        tables = [densedemo.Table(f"{rows}_{i}", args.width, rows=rows) for i in range(args.tables)]
        trainer, batches = _trainer(args, tables), _batches(args, rows)
        list(trainer.train(islice(batches, 10)))
        return trainer, tables, batches

    # Tiny tables show what the process takes without rows.
    start(10)
    without_rows = machine.rss_mb()
    trainer, tables, batches = start(args.rows)
    # A row that was never written costs no read, so all are written, as after a long run or a restore.
    for table in tables:
        for part in slices(0, args.rows, _ROWS_AT_ONCE):
            reset_values(engine.store, table, np.arange(part.start, part.stop))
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
