"""Write one table of a checkpoint, with its ids or by key, as a NumPy or Parquet file or a SOK dump."""

import argparse
from functools import partial

from densedemo import console
from densedemo.checkpoint.format import sok_dump
from densedemo.checkpoint.format.held import held
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.commands.convert import add_text_flags
from densedemo.data.converters.conversion import Options
from densedemo.errors import DenseDemoError
from densedemo.files import Location, claimed, locate
from densedemo.serving import sok_output, table_ids, table_output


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
        metavar="PATH",
        help="the file to write, whose name must end in .npz or .parquet; for a SOK dump, its folder",
    )
    add(
        "--format",
        choices=["auto", "sok"],
        default="auto",
        help="auto goes by the output's name; sok writes the files of sok.load, by key and with the "
        "optimizer state",
    )
    add_text_flags(add)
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
    output, is_dump = locate(args.output), args.format == "sok"
    if not is_dump:
        table_output.check_name(output, with_ids=args.raw_ids is not None)
    elif args.raw_ids is not None:
        raise DenseDemoError("a SOK dump has keys, and no ids. Leave out --raw_ids.")
    with held(args.checkpoint) as checkpoint:
        path = checkpoint.path
        names = [table.name for table in checkpoint.manifest.tables]
        name = args.table or (names[0] if len(names) == 1 else None)
        if name not in names:
            raise DenseDemoError(f"give --table one of the tables of {path}: {', '.join(names)}.")
        (_write_dump if is_dump else partial(_write_file, args))(
            checkpoint, names.index(name), output
        )
    rows = checkpoint.manifest.row_count(names.index(name))
    console.info(f"Wrote the {rows:,} rows of table {name} in {path} to {args.output}")


def _write_file(
    args: argparse.Namespace, checkpoint: Checkpoint, table: int, output: Location
) -> None:
    ids, logs = None, None
    if args.raw_ids is not None:
        logs = Options(args.raw_ids, encoding=args.encoding, column_names=args.column_names)
    if not args.by_key:
        ids = table_ids.ids_for(checkpoint, checkpoint.manifest.tables[table].name, logs)
    with claimed(output):
        table_output.check_name(output, with_ids=ids is not None)
        unknown = table_output.write_table(checkpoint, table, output, ids)
    if unknown:
        console.warn(f"The logs have no id for {unknown:,} of the rows.")


def _write_dump(checkpoint: Checkpoint, table: int, folder: Location) -> None:
    files = sok_output.write_dump(checkpoint, table, folder)
    console.info(f"The dump's files: {', '.join(files)}")
    state = list(checkpoint.manifest.tables[table].state)
    if state and not sok_dump.slots_for(state):
        console.warn(
            f"SOK has no optimizer with the table's state ({', '.join(state)}), so that is left out."
        )
