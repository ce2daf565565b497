"""Write one table of a checkpoint, by key, as a NumPy or Parquet file."""

import argparse

from densedemo import console
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.checkpoint.format.table_files import write_vectors
from densedemo.errors import DenseDemoError
from densedemo.files import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a folder for its newest")
    add("--table", metavar="NAME", help="needed if the model has several")
    add("--output", required=True, metavar="FILE", help="ending in .npz or .parquet")


def run(args: argparse.Namespace) -> None:
    path = local_path(args.checkpoint)
    if not (found := folder.candidates(path)):
        raise folder.none_found(path)
    checkpoint = Checkpoint.open(found[0])
    names = [table.name for table in checkpoint.manifest.tables]
    name = args.table or (names[0] if len(names) == 1 else None)
    if name not in names:
        raise DenseDemoError(f"give --table one of the tables of {found[0]}: {', '.join(names)}.")
    number = names.index(name)
    rows, width = checkpoint.manifest.row_count(number), checkpoint.manifest.tables[number].width
    write_vectors(
        local_path(args.output),
        rows,
        width,
        lambda: ((keys, matrices[0]) for _, keys, matrices in checkpoint.rows(only=number)),
    )
    console.info(f"Wrote the {rows:,} rows of table {name} in {found[0]} to {args.output}")
