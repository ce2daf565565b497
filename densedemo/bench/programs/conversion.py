"""Times the conversion of a Parquet log that is shaped like KuaiRand, or pyarrow's reading of it."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from densedemo.bench.programs import common
from densedemo.data.converters import table
from densedemo.data.converters.conversion import Options
from densedemo.data.converters.feature_config import FeatureConfig
from densedemo.data.converters.workers import Workers

_GROUP_ROWS = 250_000
_IDS = {"user_id": 27_000, "video_id": 7_500, "author_id": 6_500, "tab": 15, "hour": 24}
_LISTS = {"tags": (50, 3), "history": (7_500, 50)}  # each one's ids, and its greatest length
_LABELS = ["is_click", "long_view", "is_like"]
_FEATURES = FeatureConfig(
    label=_LABELS,
    categorical=list(_IDS),
    multi_valued=list(_LISTS),
    log=["duration_ms"],
    share=[["video_id", "history"]],
    group="user_id",
)


def main() -> None:
    parser = common.parser_for(__doc__, ["convert", "pyarrow"])
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--unused", type=int, default=0, help="further columns, of floats")
    parser.add_argument("--threads", type=int, default=Workers().threads)
    parser.add_argument("--log", help="KuaiRand itself, to repeat in place of synthetic rows")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.output_dir) as folder:
        log, output = Path(folder, "log.parquet"), Path(folder, "log.file")
        with ProcessPoolExecutor(1) as apart:  # so that the peak memory is not that of the writing
            apart.submit(_write_log, log, args).result()

        def convert() -> None:
            options = Options([str(log)], str(output), workers=Workers(args.threads))
            table.by_config(options, _FEATURES).convert()

        def read() -> None:
            pa.set_cpu_count(args.threads)
            pq.read_table(log, columns=_FEATURES.columns())

        seconds = []
        for _ in range(args.steps):
            seconds.append(common.seconds_of(convert if args.engine == "convert" else read))
            output.unlink(missing_ok=True)
    common.write_record(args.output_dir, seconds, args.rows, ["pyarrow"])


def _write_log(path: Path, args: argparse.Namespace) -> None:
    """Writes one row group again and again."""
    random = np.random.default_rng(0)
    rows = pq.read_table(args.log) if args.log else synthetic_rows(random, _GROUP_ROWS)
    for i in range(args.unused):
        rows = rows.append_column(f"unused_{i}", [random.integers(9, size=len(rows)).astype("f")])
    with pq.ParquetWriter(path, rows.schema) as writer:
        for first in range(0, args.rows, len(rows)):
            writer.write_table(rows[: args.rows - first])


def synthetic_rows(random: np.random.Generator, rows: int) -> pa.Table:
    columns = {name: random.integers(count, size=rows) for name, count in _IDS.items()}
    columns |= {name: random.integers(2, size=rows, dtype=np.int8) for name in _LABELS}
    columns["duration_ms"] = random.integers(10**6, size=rows)
    for name, (count, longest) in _LISTS.items():
        ends = np.cumsum(random.integers(longest + 1, size=rows))
        items = random.integers(count, size=ends[-1], dtype=np.int32)
        columns[name] = pa.ListArray.from_arrays(np.append(0, ends).astype(np.int32), items)
    return pa.table(columns)


if __name__ == "__main__":
    main()
