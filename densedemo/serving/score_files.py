"""Writes predictions as CSV or Parquet."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from densedemo.data.sources.chunk import NUMBER
from densedemo.errors import DenseDemoError
from densedemo.files import staged, writing
from densedemo.serving import own_files


def check_name(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise DenseDemoError(f"{path} must end in .csv or .parquet, which chooses the format.")


@contextmanager
def score_file(path: Path, kind: str) -> Iterator[Callable[[pa.Table], None]]:
    """Yields a function that appends rows. The file appears when the block succeeds.

    It replaces only a file of the same `kind`. For CSV, the first rows' names decide that.
    """
    with staged(path) as temporary, ExitStack() as stack:
        as_csv = path.suffix.lower() == ".csv"
        writers: list[pq.ParquetWriter | pyarrow.csv.CSVWriter] = []  # made for the first rows

        def append(rows: pa.Table) -> None:
            if as_csv:
                names = _without_formulas(pa.array(rows.column_names)).to_pylist()
                rows = pa.table(
                    [_without_formulas(c) if c.type == pa.string() else c for c in rows.columns],
                    names,
                )
            with writing(path):
                if not writers:
                    own_files.check_replaceable(path, kind, rows.column_names)
                    writer = pyarrow.csv.CSVWriter if as_csv else pq.ParquetWriter
                    schema = own_files.marked(rows.schema, kind)
                    writers.append(stack.enter_context(writer(str(temporary), schema)))
                writers[0].write_table(rows)

        if not as_csv:
            own_files.check_replaceable(path, kind)
        yield append


def _without_formulas(texts: pa.Array) -> pa.Array:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    guarded = pc.replace_substring_regex(texts, r"^([=+\-@\t\r])", r"'\1")
    return pc.if_else(pc.match_substring_regex(texts, NUMBER), texts, guarded)
