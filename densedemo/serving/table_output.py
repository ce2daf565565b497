"""Writes one table of a checkpoint as a NumPy or Parquet file, one piece at a time."""

import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib import format as npy

from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.errors import DenseDemoError
from densedemo.files import Location, staged
from densedemo.serving import output_files


def check_name(path: Location, with_ids: bool) -> None:
    """Refuses an output of an unknown format, or one that would replace a file of another kind."""
    output_files.check_suffix(path, ".npz")
    if with_ids and not output_files.is_parquet(path):
        raise DenseDemoError(
            f"raw ids go into Parquet, so {path} must end in .parquet. --by_key writes keys alone."
        )
    output_files.check_replaceable(path, output_files.TABLE)


def write_table(checkpoint: Checkpoint, table: int, path: Location, ids: pa.Table | None) -> int:
    """Writes the table with this number, and returns the count of its rows without an id.

    `ids` has the columns `key` and `id`, and perhaps more. A row that several ids fold into is
    written for each.
    """
    with staged(path) as temporary:
        if output_files.is_parquet(path):
            return _write_parquet(checkpoint, table, temporary, ids)
        _write_npz(checkpoint, table, temporary)
        return 0


def _write_npz(checkpoint: Checkpoint, table: int, path: Path) -> None:
    rows, width = checkpoint.manifest.row_count(table), checkpoint.manifest.tables[table].width
    with zipfile.ZipFile(path, "w") as archive:
        for name, dtype, shape in [("keys", "<i8", (rows,)), ("values", "<f4", (rows, width))]:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": dtype, "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(file, header)
                for _, keys, (values, *_state) in checkpoint.rows(only=[table]):
                    file.write((keys if name == "keys" else values).tobytes())
        archive.comment = output_files.mark(output_files.TABLE, archive.namelist())


def _write_parquet(checkpoint: Checkpoint, table: int, path: Path, ids: pa.Table | None) -> int:
    width = checkpoint.manifest.tables[table].width
    unknown = 0
    schema = pa.schema({"key": pa.int64(), "vector": pa.list_(pa.float32(), width)})
    if ids is not None:
        ids = ids.sort_by("key").combine_chunks()
        known = ids["key"].to_numpy()
        ids = ids.drop_columns("key")
        schema = pa.schema([*schema, *ids.schema])
    schema = output_files.marked(schema, output_files.TABLE)
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for _, keys, (values, *_state) in checkpoint.rows(only=[table]):
            columns = [pa.array(keys), pa.FixedSizeListArray.from_arrays(values.ravel(), width)]
            if ids is not None:
                first, end = (np.searchsorted(known, keys, side) for side in ("left", "right"))
                rows = np.repeat(np.arange(len(keys)), np.maximum(end - first, 1))
                places = first[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)
                matched = ids.take(pa.array(places, mask=(first == end)[rows]))
                columns = [*(column.take(rows) for column in columns), *matched.columns]
                unknown += matched["id"].null_count
            writer.write_table(pa.table(columns, schema=schema))
    return unknown
