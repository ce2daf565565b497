"""Convert raw logs (text, plain or compressed, Parquet or ORC) into a data file."""

import argparse
import io
import re

from densedemo import console
from densedemo.data.convert import criteo, movielens, rating_columns, spelling, table
from densedemo.data.convert.conversion import Options

_FORMATS = {
    "criteo": "Criteo click logs: a label, 13 counts and 26 hexadecimal ids a row.",
    "movielens": "MovieLens ratings, or any log of (user, item, rating, time), for the ncf model.",
    "table": "Any CSV, Parquet or ORC table, with its columns named by flags.",
}
_ANSWERS = {"auto": None, "yes": True, "no": False}
_COLUMNS_HELP = "COLS is names in any letter case, or numbers from 1 such as 2,5-9."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(dest="format", required=True, metavar="FORMAT")
    for name, summary in _FORMATS.items():
        add = formats.add_parser(
            name, help=summary, description=summary, formatter_class=parser.formatter_class
        ).add_argument
        add("inputs", nargs="+", metavar="INPUT", help="files or globs, read in order")
        add("--output", required=True, metavar="FILE", help="the data file to write")
        add("--skip_bad_rows", action="store_true", help="count bad rows instead of stopping")
        add("--encoding", type=_encoding, help="of text, such as cp1250 (default: found out)")
    parser.set_defaults(id_column=None, buckets_per_slot=None)  # movielens has no such flags
    _add_criteo_arguments(formats.choices["criteo"])
    _add_movielens_arguments(formats.choices["movielens"])
    _add_table_arguments(formats.choices["table"])


def _add_criteo_arguments(parser: argparse.ArgumentParser) -> None:
    _add_id_arguments(parser)
    parser.add_argument(
        "--labels",
        choices=_ANSWERS,
        default="auto",
        help="whether the column before the features is the label, where the file leaves a doubt",
    )
    parser.epilog = _COLUMNS_HELP
    _add_column(parser, "--label_column", "the label, where the header leaves a doubt")
    _add_columns(parser, "--numeric", "the 13 counts, likewise")
    _add_columns(parser, "--categorical", "the 26 ids, likewise")


def _add_movielens_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "COL is a name in any letter case, or a number from 1. The rating and the time may be "
        f"`{rating_columns.NO_COLUMN}`."
    )
    for role in rating_columns.ROLES:
        _add_column(parser, f"--{role}", f"the {role}, where the header leaves a doubt")


def _add_table_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = _COLUMNS_HELP
    _add_column(parser, "--label", "0 or 1, true or false; leave it out for unlabelled rows")
    _add_columns(parser, "--categorical", "one id or string each")
    _add_columns(parser, "--numeric", "numbers; a blank counts as 0")
    _add_columns(parser, "--multi_valued", "lists of ids or strings")
    _add_column(parser, "--weight", "sample weights")
    add(
        "--list_separator",
        action=console.Once,
        metavar="TEXT",
        help="between the ids of every list (default: | or ; or ,)",
    )
    add("--keep_blank_rows", action="store_true", help="in text, a row of blanks is a sample")
    add(
        "--key_version",
        type=int,
        choices=spelling.SPELLINGS,
        default=spelling.NEWEST,
        help="1 gives the keys of densedemo 0.1.0, for its files and checkpoints",
    )
    add("--header", choices=_ANSWERS, default="auto", help="where columns go by number")
    _add_id_arguments(parser)


def _add_id_arguments(parser: argparse.ArgumentParser) -> None:
    _add_column(
        parser, "--id_column", "a column, by name or number, for `predict` to carry through"
    )
    parser.add_argument(
        "--buckets_per_slot",
        type=console.number(int, lambda n: 0 < n <= 2**32, "between 1 and 2^32"),
        metavar="N",
        help="fold each slot's ids into N keys, so that a fixed table can hold them",
    )


def _add_column(parser: argparse.ArgumentParser, flag: str, holds: str) -> None:
    parser.add_argument(flag, action=console.Once, type=str.strip, metavar="COL", help=holds)


def _add_columns(parser: argparse.ArgumentParser, flag: str, holds: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="COLS", help=holds)


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(
            f"must be an encoding that Python knows, such as cp1250 or shift_jis, not {name!r}"
        ) from None
    return name


def run(args: argparse.Namespace) -> None:
    options = Options(
        args.inputs,
        args.output,
        args.skip_bad_rows,
        args.id_column,
        args.buckets_per_slot,
        args.encoding,
    )
    if args.format == "criteo":
        columns = {
            "label_column": [args.label_column] if args.label_column else [],
            "numeric": _column_names(args.numeric),
            "categorical": _column_names(args.categorical),
        }
        file = criteo.convert(options, _ANSWERS[args.labels], columns)
    elif args.format == "movielens":
        stated = {role: name for role in rating_columns.ROLES if (name := getattr(args, role))}
        file = movielens.convert(options, stated)
    else:
        columns = {
            "label": [args.label] if args.label else [],
            "weight": [args.weight] if args.weight else [],
            "categorical": _column_names(args.categorical),
            "multi_valued": _column_names(args.multi_valued),
            "numeric": _column_names(args.numeric),
        }
        file = table.convert(
            options,
            columns,
            _ANSWERS[args.header],
            args.list_separator,
            args.key_version,
            args.keep_blank_rows,
        )
    console.info(f"Wrote {file.samples:,} samples ({file.schema.describe()}) to {args.output}")


def _column_names(words: list[str]) -> list[str]:
    """Expands comma-separated lists, and ranges such as 5-9."""
    names: list[str] = []
    for name in filter(None, map(str.strip, ",".join(words).split(","))):
        span = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", name)
        names += (span and list(map(str, range(int(span[1]), int(span[2]) + 1)))) or [name]
    return names
