"""Write one table of a checkpoint, with its ids or by key, as a NumPy or Parquet file."""

import argparse

from densedemo import console
from densedemo.checkpoint.held import held
from densedemo.commands.convert import add_encoding
from densedemo.errors import DenseDemoError
from densedemo.files import claimed, local_path
from densedemo.serving import table_ids, table_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a folder for its newest")
    add("--table", action=console.Once, metavar="NAME", help="needed if the model has several")
    add("--output", required=True, metavar="FILE", help="ending in .npz or .parquet")
    add_encoding(add)
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--raw_ids",
        nargs="*",
        metavar="LOG",
        help="add the id that each key stands for, as these logs have it (MovieLens needs none)",
    )
    add("--by_key", action="store_true", help="write keys alone, even if they are not the ids")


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
