"""Convert raw logs (text, gzip or Parquet) into a data file."""

import argparse

from densedemo import console
from densedemo.data.convert import criteo, movielens, table

FORMATS = {"criteo": criteo, "movielens": movielens, "table": table}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(dest="format", required=True, metavar="FORMAT")
    for name, module in FORMATS.items():
        summary = (module.__doc__ or name).splitlines()[0]
        command = formats.add_parser(
            name, help=summary, description=summary, formatter_class=console.HelpFormatter
        )
        add = command.add_argument
        add("inputs", nargs="+", metavar="INPUT", help="files or globs, read in order")
        add("--output", required=True, metavar="FILE", help="the data file to write")
        add("--skip_bad_rows", action="store_true", help="count bad rows instead of stopping")
        module.add_arguments(command)


def run(args: argparse.Namespace) -> None:
    FORMATS[args.format].run(args)
