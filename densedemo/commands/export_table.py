"""Write one table of a checkpoint, by key, as a NumPy or Parquet file."""

import argparse

from densedemo import console
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.checkpoint.format.table_files import export_table
from densedemo.errors import DenseDemoError
from densedemo.files import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a folder for its newest")
    add("--table", action=console.Once, metavar="NAME", help="needed if the model has several")
    add("--output", required=True, metavar="FILE", help="ending in .npz or .parquet")


def run(args: argparse.Namespace) -> None:
    path = folder.newest(local_path(args.checkpoint))
    checkpoint = Checkpoint.open(path)
    names = [table.name for table in checkpoint.manifest.tables]
    name = args.table or (names[0] if len(names) == 1 else None)
    if name not in names:
        raise DenseDemoError(f"give --table one of the tables of {path}: {', '.join(names)}.")
    rows = export_table(checkpoint, names.index(name), local_path(args.output))
    console.info(f"Wrote the {rows:,} rows of table {name} in {path} to {args.output}")
