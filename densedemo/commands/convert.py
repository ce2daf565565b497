"""Convert raw logs (text, gzip or Parquet) into a data file."""

import argparse
import re

from densedemo import console
from densedemo.data.convert import criteo, movielens, table
from densedemo.data.convert.conversion import Options

_FORMATS = {
    "criteo": "Criteo click logs: a label, 13 counts and 26 hexadecimal ids a row.",
    "movielens": "MovieLens ratings, or any log of (user, item, rating, time), for the ncf model.",
    "table": "Any CSV or Parquet table, with its columns named by flags.",
}
_ANSWERS = {"auto": None, "yes": True, "no": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(dest="format", required=True, metavar="FORMAT")
    for name, summary in _FORMATS.items():
        add = formats.add_parser(
            name, help=summary, description=summary, formatter_class=parser.formatter_class
        ).add_argument
        add("inputs", nargs="+", metavar="INPUT", help="files or globs, read in order")
        add("--output", required=True, metavar="FILE", help="the data file to write")
        add("--skip_bad_rows", action="store_true", help="count bad rows instead of stopping")
    parser.set_defaults(id_column=None, buckets_per_slot=None)  # movielens has no such flags
    _add_criteo_arguments(formats.choices["criteo"])
    _add_table_arguments(formats.choices["table"])


def _add_criteo_arguments(parser: argparse.ArgumentParser) -> None:
    _add_id_arguments(parser)
    parser.add_argument(
        "--labels",
        choices=_ANSWERS,
        default="auto",
        help="whether the column before the features is the label, where the file leaves a doubt",
    )


def _add_table_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = "COLS is names in any letter case, or numbers from 1 such as 2,5-9."
    add("--label", metavar="COL", help="0 or 1, true or false; leave it out for unlabelled rows")
    for flag, holds in [
        ("--categorical", "one id or string each"),
        ("--numeric", "numbers; a blank counts as 0"),
        ("--multi_valued", "lists of ids or strings"),
    ]:
        add(flag, nargs="+", action="extend", default=[], metavar="COLS", help=holds)
    add("--weight", metavar="COL", help="sample weights")
    add("--list_separator", metavar="TEXT", help="between a list's ids (default: | or ; or ,)")
    add("--header", choices=_ANSWERS, default="auto", help="where columns go by number")
    _add_id_arguments(parser)


def _add_id_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--id_column",
        metavar="COL",
        help="a column, by name or number, for `predict` to carry through",
    )
    add(
        "--buckets_per_slot",
        type=console.number(int, lambda n: 0 < n <= 2**32, "between 1 and 2^32"),
        metavar="N",
        help="fold each slot's ids into N keys, so that a fixed table can hold them",
    )


def run(args: argparse.Namespace) -> None:
    options = Options(
        args.inputs, args.output, args.skip_bad_rows, args.id_column, args.buckets_per_slot
    )
    if args.format == "criteo":
        file = criteo.convert(options, _ANSWERS[args.labels])
    elif args.format == "movielens":
        file = movielens.convert(options)
    else:
        columns = {
            "label": [args.label.strip()] if args.label else [],
            "weight": [args.weight.strip()] if args.weight else [],
            "categorical": _column_names(args.categorical),
            "multi_valued": _column_names(args.multi_valued),
            "numeric": _column_names(args.numeric),
        }
        file = table.convert(options, columns, _ANSWERS[args.header], args.list_separator)
    console.info(f"Wrote {file.samples:,} samples ({file.schema.describe()}) to {args.output}")


def _column_names(words: list[str]) -> list[str]:
    """Expands comma-separated lists, and ranges such as 5-9."""
    names: list[str] = []
    for name in filter(None, map(str.strip, ",".join(words).split(","))):
        span = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", name)
        names += (span and list(map(str, range(int(span[1]), int(span[2]) + 1)))) or [name]
    return names
