"""Times `top_k` over a sharded table, or only the product of the queries with each worker's rows."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np

import densedemo
from densedemo.arrays import Array
from densedemo.bench.programs import common
from densedemo.data.samples import slices


def _product(args: argparse.Namespace, queries: Array) -> Callable[[], None]:
    """Returns a function that computes this worker's scores a block of rows at a time, and drops them."""
    import tensorflow as tf

    rows = np.random.default_rng(1).random((args.rows // args.workers, args.width), np.float32)
    blocks = [tf.constant(rows[part]) for part in slices(0, len(rows), args.block)]
    given = tf.constant(queries)

    def multiply() -> None:
        for block in blocks:
            tf.matmul(given, block, transpose_b=True)

    return multiply


def main() -> None:
    parser = common.parser_for(__doc__, ["top_k", "product"])
    sizes = {"rows": 10_000_000, "width": 64, "queries": 1000, "k": 100, "seen": 100, "block": 1024}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    context, random = densedemo.init(), np.random.default_rng(0)
    queries = random.standard_normal((args.queries, args.width), np.float32)
    work: Callable[[], object]
    if args.engine == "top_k":
        own = slice(context.process_index, None, context.process_count)
        seen = random.integers(args.rows, size=(args.queries, args.seen))
        table = densedemo.Table("items", args.width, rows=args.rows)
        work = partial(densedemo.top_k, table, queries[own], args.k, seen=seen[own], cosine=True)
    else:
        work = _product(args, queries)
    seconds = [max(context.comm.gather(lambda: common.seconds_of(work))) for _ in range(args.steps)]
    if context.is_first:
        common.write_record(args.output_dir, seconds, args.queries, ["tensorflow"])


if __name__ == "__main__":
    main()
