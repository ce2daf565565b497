"""The tables and keys of an embedding step, which are the same in every program."""

import argparse
from dataclasses import dataclass

import numpy as np

from densedemo.arrays import Array
from densedemo.bench.programs import common

KEY_BATCHES = 4  # So after the five steps of warm-up, a growing table has seen every key.
# The distinct ids in each column of Criteo's Kaggle log, and of its terabyte log as MLPerf's
# DLRM-DCNv2 has it, with that model's bags. The largest are cut to two million.
_CUT = 2_000_000
CRITEO_ROWS = (
    *(1460, 583, _CUT, _CUT, 305, 24, 12_517, 633, 3, 93_145, 5683, _CUT, 3194),
    *(27, 14_992, _CUT, 10, 5652, 2173, 4, _CUT, 18, 15, 286_181, 105, 142_572),
)
_MLPERF_ROWS = (
    *(_CUT, 39_060, 17_295, 7424, 20_265, 3, 7122, 1543, 63, _CUT, _CUT, 405_282, 10),
    *(2209, 11_938, 155, 4, 976, 14, _CUT, _CUT, _CUT, 590_152, 12_973, 108, 36),
)
_MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
_NAMED: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "criteo": (CRITEO_ROWS, (1,) * 26),
    "mlperf": (_MLPERF_ROWS, _MLPERF_BAGS),
}


@dataclass(frozen=True)
class Workload:
    """The sizes of an embedding step, and how its keys are drawn."""

    rows: tuple[int, ...]  # by table
    bag_sizes: tuple[int, ...]
    samples: int
    width: int
    distribution: str

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Workload":
        if args.tables in _NAMED:
            rows, bags = _NAMED[args.tables]
        else:
            rows = (args.rows,) * int(args.tables)
            bags = (args.bag or 1,) * int(args.tables)
        samples = args.samples or args.keys // sum(bags)
        return cls(rows, bags, samples, args.width, args.distribution)

    def inputs(self) -> tuple[list[list[Array]], Array]:
        """Returns some batches, and the gradient of the tables' joined outputs.

        A batch has the keys of each table, in the shape [samples, bag size].
        """
        random = np.random.default_rng(0)

        def draw(rows: int, bag_size: int) -> Array:
            shape = KEY_BATCHES, self.samples, bag_size
            if self.distribution == "zipf":  # The hot keys are scattered over the table.
                return random.permutation(rows)[(random.zipf(1.1, shape) - 1) % rows]
            if self.distribution == "distinct":
                return np.stack([random.choice(rows, shape[1:], False) for _ in range(KEY_BATCHES)])
            return random.integers(0, rows, shape)

        by_table = list(map(draw, self.rows, self.bag_sizes))
        gradient = random.random((self.samples, self.width * len(self.rows)), np.float32)
        return list(map(list, zip(*by_table, strict=True))), (gradient - np.float32(0.5)) / 64


def embedding_arguments(engines: list[str]) -> argparse.Namespace:
    """Parses the flags of a program that times an embedding step."""
    parser = common.parser_for("Times a lookup, its backward pass and the update.", engines)
    add = parser.add_argument
    add("--optimizer", default="sgd")
    add("--tables", default="1", help=f"how many have --rows and --bag; or {' or '.join(_NAMED)}")
    add("--rows", type=int)
    add("--width", type=int, required=True)
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--keys", type=int, help="of all tables")
    size.add_argument("--samples", type=int)
    add("--distribution", choices=["uniform", "zipf", "distinct"], default="uniform")
    add("--bag", type=int, default=0, help="sum this many keys at a time")
    add("--growing", action="store_true")
    add("--form", choices=["packed", "list"], default="packed", help="of our keys and outputs")
    args = parser.parse_args()
    is_count = args.tables.isdecimal() and int(args.tables) > 0
    if args.tables not in _NAMED and not (is_count and args.rows):
        parser.error(f"--tables must be {' or '.join(_NAMED)}, or a number that comes with --rows")
    return args
