"""Write one table of a checkpoint, with its ids or by key, as a NumPy or Parquet file."""

import argparse

from densedemo import console
from densedemo.checkpoint.format.held import held
from densedemo.commands.convert import add_encoding
from densedemo.errors import DenseDemoError
from densedemo.files import claimed, local_path
from densedemo.serving import table_ids, table_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a checkpoint, or a folder of checkpoints, of which the newest is taken",
    )
    add(
        "--table",
        action=console.Once,
        metavar="NAME",
        help="the table to write; it may be left out if the model has only one",
    )
    add(
        "--output",
        required=True,
        metavar="FILE",
        help="the file to write, whose name must end in .npz or .parquet",
    )
    add_encoding(add)
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--raw_ids",
        nargs="*",
        metavar="LOG",
        help="read these logs to find the id that each key was made from, and write it beside "
        "the key; the output must be Parquet. A checkpoint that was trained on MovieLens "
        "data needs no logs",
    )
    add(
        "--by_key",
        action="store_true",
        help="write each row with its key and no id, even if the keys are hashes of the logs' ids",
    )


def run(args: argparse.Namespace) -> None:
    output = local_path(args.output)
    table_output.check_name(output, with_ids=args.raw_ids is not None)
    with held(args.checkpoint) as checkpoint:
        path = checkpoint.path
        names = [table.name for table in checkpoint.manifest.tables]
        name = args.table or (names[0] if len(names) == 1 else None)
        if name not in names:
            raise DenseDemoError(f"give --table one of the tables of {path}: {', '.join(names)}.")
        ids = None
        if not args.by_key:
            ids = table_ids.ids_for(checkpoint, name, args.raw_ids, args.encoding)
        with claimed(output):
            table_output.check_name(output, with_ids=ids is not None)
            unknown = table_output.write_table(checkpoint, names.index(name), output, ids)
    if unknown:
        console.warn(f"The logs have no id for {unknown:,} of the rows.")
    rows = checkpoint.manifest.row_count(names.index(name))
    console.info(f"Wrote the {rows:,} rows of table {name} in {path} to {args.output}")
