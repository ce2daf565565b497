"""Convert raw logs (text, plain or compressed, Parquet or ORC) into a data file."""

import argparse
import functools
import os
import re
from collections.abc import Callable
from typing import TypeVar

from densedemo import console, limits
from densedemo.data.converters import criteo, din, event_columns, events, movielens, table
from densedemo.data.converters.conversion import Options
from densedemo.data.converters.feature_config import read_feature_config
from densedemo.data.format.header import Header
from densedemo.data.normalization import NEWEST_KEY_VERSION, NORMALIZATIONS
from densedemo.data.paths import expand
from densedemo.data.sources.columns import has_column
from densedemo.data.sources.decoding import check_encoding
from densedemo.data.sources.layout import Hints
from densedemo.data.sources.source import Source, open_source
from densedemo.errors import DenseDemoError

T = TypeVar("T")
_Flags = argparse._ActionsContainer  # a parser, or one of its groups
_FORMATS = {
    "criteo": "Criteo click logs: a label, 13 counts and 26 hexadecimal ids a row.",
    "movielens": "MovieLens ratings, or any log of (user, item, rating, time), for the ncf model.",
    "table": "Any CSV, Parquet or ORC table, with its columns named by flags or in a TOML file.",
    "din": "The text files of DIN's and DIEN's authors; or a log of events, made into such samples.",
}
_ANSWERS = {"auto": None, "yes": True, "no": False}
_EVENT_ROLES = ("user", "item", "time", "category")
_EVENT_HISTORY = 50
_EXAMPLES = {"max_length": "history=50", "edges": "price=1,5,20", "padding": "history=0"}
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
        add_encoding(add)
        add(
            "--where",
            action="append",
            default=[],
            metavar="TEST",
            help='take only the rows that pass, such as "date<=20220504"',
        )
    parser.set_defaults(id_column=None, buckets_per_slot=None)  # movielens has no such flags
    _add_criteo_arguments(formats.choices["criteo"])
    _add_movielens_arguments(formats.choices["movielens"])
    _add_table_arguments(formats.choices["table"])
    _add_name_arguments(formats.choices["table"])
    _add_din_arguments(formats.choices["din"])


def add_encoding(add: Callable[..., object]) -> None:
    """Gives a command that reads logs its `--encoding`. It takes the parser's `add_argument`."""
    add("--encoding", type=_encoding, help="of logs in text, such as cp1252 (default: UTF-8)")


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
        f"`{event_columns.NO_COLUMN}`."
    )
    for role in event_columns.ROLES:
        _add_column(parser, f"--{role}", f"the {role}, where the header leaves a doubt")


def _add_table_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = _COLUMNS_HELP
    _add_column(
        parser, "--label", "0 or 1, true or false; several as a,b,c; none for unlabelled rows"
    )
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
    _add_settings(
        parser, "--padding", "COL=ID", "what fills up a list and is no item; none if nothing does"
    )
    add("--keep_blank_rows", action="store_true", help="in text, a row of blanks is a sample")
    add(
        "--key_version",
        type=int,
        choices=NORMALIZATIONS,
        default=NEWEST_KEY_VERSION,
        help="1 gives the keys of densedemo 0.1.0, for its files and checkpoints",
    )
    add("--header", choices=_ANSWERS, default="auto", help="where columns go by number")
    _add_id_arguments(parser)


def _add_name_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "Named features",
        "With any of these, or several labels, features go by name and not by place.",
    )
    add = group.add_argument
    add(
        "--features",
        action=console.Once,
        metavar="TOML",
        help="a file with any of the column flags",
    )
    add("--by_name", action="store_true", help="where no other flag asks for it")
    _add_columns(group, "--real_label", "labels that are any number")
    add("--no_labels", action="store_true", help="leave out the labels, weight and group")
    add(
        "--share",
        action="append",
        default=[],
        metavar="COL,COL",
        help="columns whose ids are the same things; their table has the name of the first",
    )
    _add_column(group, "--group", "the user, for per-user metrics")
    _add_settings(group, "--max_length", "COL=N", "keep a list's newest N items")
    _add_columns(group, "--newest_first", "lists that are written in that order")
    _add_columns(group, "--disjoint", "shared lists that need not hold any of the log's candidates")
    _add_columns(group, "--log", "numbers to store as sign(x) log(1 + |x|)")
    _add_settings(group, "--edges", "COL=X,X", "look up a number's bucket between these edges")


def _add_din_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--max_length",
        type=console.up_to(limits.NNZ),
        metavar="N",
        help=f"keep a history's newest N items (default: all, or {_EVENT_HISTORY} of a log of events)",
    )
    add("--events", action="store_true", help="the input is a log of (user, item, time)")
    add("--eval_output", metavar="FILE", help="with --events: for each user's last event")
    add("--header", choices=_ANSWERS, default="auto", help="with --events: whether there is one")
    for role in _EVENT_ROLES:
        _add_column(parser, f"--{role}", f"with --events: the {role}'s column")
    _add_id_arguments(parser)


def _add_settings(parser: _Flags, flag: str, form: str, holds: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=form, help=holds)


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


def _add_column(parser: _Flags, flag: str, holds: str) -> None:
    parser.add_argument(flag, action=console.Once, type=str.strip, metavar="COL", help=holds)


def _add_columns(parser: _Flags, flag: str, holds: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="COLS", help=holds)


def _encoding(name: str) -> str:
    try:
        check_encoding(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def run(args: argparse.Namespace) -> None:
    options = Options(
        args.inputs,
        args.output,
        args.skip_bad_rows,
        args.id_column,
        args.buckets_per_slot,
        args.encoding,
        args.where,
    )
    names = _ColumnNames(args)
    if args.format == "criteo":
        columns = {
            "label_column": [args.label_column] if args.label_column else [],
            "numeric": names(args.numeric),
            "categorical": names(args.categorical),
        }
        file = criteo.convert(options, _ANSWERS[args.labels], columns)
    elif args.format == "movielens":
        stated = {role: name for role in event_columns.ROLES if (name := getattr(args, role))}
        file = movielens.convert(options, stated)
    elif args.format == "din":
        file = _convert_din(args, options)
    else:
        file = _convert_table(args, options, names)
    console.info(f"Wrote {file.samples:,} samples ({file.schema.describe()}) to {args.output}")


def _convert_din(args: argparse.Namespace, options: Options) -> Header:
    stated = {role: name for role in _EVENT_ROLES if (name := getattr(args, role))}
    if not args.events:
        given = stated | {"eval_output": args.eval_output, "header": args.header != "auto"}
        if flag := next(filter(given.get, given), None):
            raise DenseDemoError(
                f"--{flag} is for a log of events. Pass --events, or leave it out."
            )
        return din.convert(options, args.max_length)
    if args.id_column:
        raise DenseDemoError("samples made from events have no id. Leave out --id_column.")
    if args.eval_output and os.path.realpath(args.eval_output) == os.path.realpath(args.output):
        raise DenseDemoError("--eval_output and --output name the same file. Give two.")
    longest = args.max_length or _EVENT_HISTORY
    return events.convert(options, stated, longest, args.eval_output, _ANSWERS[args.header])


def _convert_table(args: argparse.Namespace, options: Options, names: "_ColumnNames") -> Header:
    """Converts a table. Its features go by name if any flag asks for that, and else by place."""
    labels = _labels_in(args, names)
    fields: dict[str, object] = {
        "real_label": names(args.real_label),
        "share": [names([columns]) for columns in args.share],
        "group": args.group,
        "max_length": _settings("max_length", args.max_length, console.positive_int),
        "newest_first": names(args.newest_first),
        "disjoint": names(args.disjoint),
        "log": names(args.log),
        "edges": _settings("edges", args.edges, lambda text: list(map(float, text.split(",")))),
    }
    named = any([*fields.values(), len(labels) > 1, args.features, args.by_name, args.no_labels])
    fields |= {"label": labels, "padding": _settings("padding", args.padding, _filler)}
    for role in ("categorical", "multi_valued", "numeric"):
        fields[role] = names(getattr(args, role))
    for flag in ("where", "weight", "id_column", "list_separator", "encoding", "buckets_per_slot"):
        fields[flag] = getattr(args, flag)
    config = read_feature_config(fields)
    if named:
        config = read_feature_config(args.features or {}).joined_with(config)
        if args.key_version != NEWEST_KEY_VERSION:
            raise DenseDemoError("--key_version 1 is for features that go by place. Leave it out.")
    if args.no_labels:
        config = config.without_labels()
    hints = Hints(header=_ANSWERS[args.header], blank_rows=args.keep_blank_rows)
    return table.convert(options, config, hints, named, args.key_version)


def _labels_in(args: argparse.Namespace, names: "_ColumnNames") -> list[str]:
    """Returns the columns of `--label`. A comma separates them, unless one column has it in its name."""
    labels = names([args.label or ""])
    if len(labels) > 1:
        hints = Hints(names=(args.label.lower(),), header=_ANSWERS[args.header])
        if has_column(_first_input(args, hints), args.label):
            return [args.label]
    return labels


def _settings(flag: str, words: list[str], parse: Callable[[str], T]) -> dict[str, T]:
    """Returns the values of a flag that takes COLUMN=VALUE, by column."""
    settings = {}
    for word in words:
        column, _, value = word.rpartition("=")
        try:
            settings[column.strip()] = parse(value if column else "")
        except (ValueError, argparse.ArgumentTypeError):
            raise DenseDemoError(
                f"--{flag} takes the form {_EXAMPLES[flag]}, not {word!r}."
            ) from None
    return settings


def _filler(text: str) -> str:
    if not text.strip():
        raise ValueError("no value")
    return text.strip()


def _first_input(args: argparse.Namespace, hints: Hints) -> Source:
    features = getattr(args, "features", None)
    encoding = args.encoding or (features and read_feature_config(features).text_encoding())
    return open_source(expand(args.inputs)[0], hints, encoding)


class _ColumnNames:
    """Expands comma-separated lists, and ranges such as 5-9, unless a column has that very name."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args

    def __call__(self, words: list[str]) -> list[str]:
        names: list[str] = []
        for word in words:
            is_whole = "," not in word or has_column(self._source, word)
            for name in filter(None, map(str.strip, [word] if is_whole else word.split(","))):
                span = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", name)
                if span and int(span[1]) <= int(span[2]) and not has_column(self._source, name):
                    names += map(str, range(int(span[1]), int(span[2]) + 1))
                else:
                    names.append(name)
        return names

    @functools.cached_property
    def _source(self) -> Source:
        header = _ANSWERS[getattr(self._args, "header", "auto")]
        return _first_input(self._args, Hints(header=header))
