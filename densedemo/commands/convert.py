"""Convert raw logs (text, Parquet, ORC or TFRecord) into a data file."""

import argparse
import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from densedemo import console, limits
from densedemo.commands.convert_ranks import converting_workers
from densedemo.data.converters import (
    criteo,
    din,
    event_columns,
    events,
    movielens,
    sequences,
    table,
)
from densedemo.data.converters.conversion import Options
from densedemo.data.converters.feature_config import read_feature_config
from densedemo.data.converters.workers import Workers
from densedemo.data.format.header import Header
from densedemo.data.normalization import NEWEST_KEY_VERSION, NORMALIZATIONS
from densedemo.data.sources.decoding import check_encoding
from densedemo.data.sources.layout import Hints
from densedemo.data.sources.listing import find_logs
from densedemo.data.sources.log import Log
from densedemo.data.sources.source import Source
from densedemo.errors import DenseDemoError

T = TypeVar("T")
_FORMATS = {
    "criteo": "Criteo click logs: a label, 13 counts and 26 hexadecimal ids a row.",
    "movielens": "MovieLens ratings, or any log of (user, item, rating, time), for the ncf model.",
    "sequences": "A log of (user, item, time), as each user's items in order, for sasrec and hstu.",
    "table": "Any table, with its columns named by flags or in a TOML file.",
    "din": "The text files of DIN's and DIEN's authors; or a log of events, made into such samples.",
}
_ANSWERS = {"auto": None, "yes": True, "no": False}
_EVENT_ROLES = ("user", "item", "time", "category")
_EVENT_HISTORY = 50
_SEQUENCE_LENGTH = 200
_AS_THEY_ARE = "where weight id_column list_separator encoding column_names buckets_per_slot"
_EXAMPLES = {
    "max_length": "history=50",
    "edges": "price=1,5,20",
    "padding": "history=0",
    "list_weights": "tags=tag_scores",
}
_COLUMNS_HELP = "COLS is names in any letter case, or numbers from 1 such as 2,5-9."


_IF_UNCLEAR = "if the converter cannot tell it from the header"

# The help of each flag, in the order in which it is shown. `_PARSING` says how the flag is read.
_COMMON_FLAGS = {
    "inputs": "the logs to convert, as files, globs, folders or URLs; they are read in order",
    "--output": "the data file to write, as a path or a URL",
    "--skip_bad_rows": "leave out and count the rows that cannot be read, instead of stopping at "
    "the first",
    "--where": 'convert only the rows that pass this test, such as "date<=20220504"; repeat the '
    "flag to require several",
}
_ID_FLAGS = {
    "--id_column": "a column, by name or number, to keep as text, so that `densedemo predict` can "
    "write it beside each score",
    "--buckets_per_slot": "map each feature's ids onto N keys, so that a fixed table can hold "
    "them; different ids may then share a row",
}
_CRITEO_FLAGS = {
    "--labels": "whether the column before the features holds the label; say yes or no if the "
    "converter cannot tell",
    "--label_column": f"the column of the label, by name or by number from 1, {_IF_UNCLEAR}",
    "--numeric": "the 13 columns of counts, by name or by number such as 2-14, if the converter "
    "cannot tell them from the header",
    "--categorical": "the 26 columns of ids, by name or by number such as 15-40, if the converter "
    "cannot tell them from the header",
}
_MOVIELENS_FLAGS = {
    f"--{role}": f"the column of the {role}, by name or by number from 1, {_IF_UNCLEAR}"
    for role in event_columns.ROLES
}
_SEQUENCE_FLAGS = {
    "--validation": "also hold out each user's item before the last, for the runners to evaluate on",
    "--header": "whether the first row is a header; say yes or no if the converter cannot tell",
}
_TABLE_FLAGS = {
    "--label": "the column of the label, which holds 0 or 1, or true or false. Give several as "
    "a,b,c, and leave the flag out for rows without labels",
    "--categorical": "the columns that hold one id or string in each row, by name or by number "
    "from 1, such as user,item or 2,5-9",
    "--numeric": "the columns that hold a number in each row; a blank counts as 0",
    "--multi_valued": "the columns that hold a list of ids or strings in each row",
    "--weight": "the column that holds each sample's weight in the loss and the metrics",
    "--list_separator": "the text that separates the items of every list (default: the first of "
    "'|', ';' and ',' that a cell has)",
    "--padding": "the id with which a column's lists are padded, as in history=0; it is left out. "
    "Say history=none if what looks like padding is a real item",
    "--keep_blank_rows": "in a text file, take a row whose cells are all blank as a sample, "
    "instead of leaving it out",
    "--key_version": "the version of the rules by which values become keys; choose 1 to match "
    "files and checkpoints that were made by the older rules",
    "--header": "whether the first row is a header; say yes or no if you pick columns by number "
    "and the converter cannot tell",
}
_NAMING_FLAGS = {
    "--features": "a feature config: a TOML file that gives the columns' roles, with these flags' "
    "names as its keys",
    "--by_name": "name each feature after its column, as every other flag of this group does too; "
    "otherwise features are known only by their order",
    "--real_label": "the columns of labels that may be any number, which are learnt by squared "
    "error",
    "--no_labels": "leave out the labels, the weight and the group, to convert rows that are only "
    "to be scored",
    "--vector": "the columns that hold a list of numbers of one length in each row, such as another "
    "model's embedding",
    "--cross": "columns whose combination is a feature of its own, as in user_id,tab; they may be ids, "
    "lists, or numbers with --edges. Repeat the flag for each cross",
    "--list_weights": "the column that has a weight for each item of a list, as in tags=tag_scores; a "
    "Parquet map brings its own",
    "--share": "columns whose ids stand for the same things, as in item,history; they share one "
    "table, which has the name of the first. Repeat the flag for each such set",
    "--group": "the column that says which user a sample belongs to, for per-user AUC",
    "--max_length": "keep only the newest N items of a column's lists, as in history=50; the "
    "newest are the last, unless --newest_first names the column",
    "--newest_first": "the columns whose lists have their newest item first",
    "--disjoint": "lists of --share that may have no id in common with the column whose table they "
    "share, which is otherwise refused as a likely mistake",
    "--log": "the numeric columns to store on a logarithmic scale, as sign(x) log(1 + |x|)",
    "--edges": "turn a numeric column into a categorical feature, whose id is the bucket that the "
    "number falls in between these edges, as in price=1,5,20",
}
_EVENT_FLAGS = {
    "--events": "make samples with histories from a log that has a user, an item and a time in "
    "each row, instead of reading DIN's own files",
    "--eval_output": "with --events: a second data file, for evaluation, which gets the samples of "
    "each user's last event",
    "--header": "with --events: whether the first row is a header; say yes or no if the converter "
    "cannot tell",
} | {
    f"--{role}": f"with --events: the column of the {role}, by name or by number from 1"
    for role in _EVENT_ROLES
}

_SWITCH = {"action": "store_true"}
_ANSWER = {"choices": _ANSWERS, "default": "auto"}
_ONE_COLUMN = {"action": console.Once, "type": str.strip, "metavar": "COL"}
_COLUMNS = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLS"}
_SET_OF_COLUMNS = {"action": "append", "default": [], "metavar": "COL,COL"}
_BUCKET_COUNT = console.number(int, lambda n: 0 < n <= 2**32, "between 1 and 2^32")
# The arguments of `add_argument` for each flag. A flag that is not listed takes one column.
_PARSING: dict[str, Mapping[str, Any]] = {
    "inputs": {"nargs": "+", "metavar": "INPUT"},
    "--output": {"required": True, "metavar": "FILE"},
    "--eval_output": {"metavar": "FILE"},
    "--features": {"action": console.Once, "metavar": "TOML"},
    "--list_separator": {"action": console.Once, "metavar": "TEXT"},
    "--where": {"action": "append", "default": [], "metavar": "TEST"},
    **dict.fromkeys(["--share", "--cross"], _SET_OF_COLUMNS),
    "--buckets_per_slot": {"type": _BUCKET_COUNT, "metavar": "N"},
    "--key_version": {"type": int, "choices": NORMALIZATIONS, "default": NEWEST_KEY_VERSION},
    "--padding": _COLUMNS | {"metavar": "COL=ID"},
    "--list_weights": _COLUMNS | {"metavar": "COL=COL"},
    "--max_length": _COLUMNS | {"metavar": "COL=N"},
    "--edges": _COLUMNS | {"metavar": "COL=X,X"},
    **dict.fromkeys(["--categorical", "--multi_valued", "--numeric", "--real_label"], _COLUMNS),
    **dict.fromkeys(["--newest_first", "--disjoint", "--log", "--vector"], _COLUMNS),
    **dict.fromkeys(["--header", "--labels"], _ANSWER),
    **dict.fromkeys(["--skip_bad_rows", "--keep_blank_rows", "--events"], _SWITCH),
    **dict.fromkeys(["--by_name", "--no_labels", "--validation"], _SWITCH),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="format", required=True, metavar="FORMAT")
    parser.set_defaults(id_column=None, buckets_per_slot=None)  # Not all formats have these.
    for name, summary in _FORMATS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, formatter_class=parser.formatter_class
        )
        _add_flags(subparser, _COMMON_FLAGS)
        add_text_flags(subparser.add_argument)
    formats = subparsers.choices
    formats["criteo"].epilog = formats["table"].epilog = _COLUMNS_HELP
    formats["movielens"].epilog = formats["sequences"].epilog = (
        "COL is a name in any letter case, or a number from 1. The rating and the time may be "
        f"`{event_columns.NO_COLUMN}`."
    )
    _add_flags(formats["criteo"], _ID_FLAGS | _CRITEO_FLAGS)
    _add_flags(formats["movielens"], _MOVIELENS_FLAGS)
    _add_flags(formats["sequences"], _MOVIELENS_FLAGS | _SEQUENCE_FLAGS)
    formats["sequences"].add_argument(
        "--max_length",
        type=console.up_to(limits.NNZ),
        default=_SEQUENCE_LENGTH,
        metavar="N",
        help="a model reads each user's newest N items; older ones only count as seen",
    )
    _add_flags(formats["table"], _TABLE_FLAGS | _ID_FLAGS)
    naming = formats["table"].add_argument_group(
        "Named features",
        "With any of these flags, or with several labels, each feature keeps its column's "
        "name. Otherwise features are known only by their order.",
    )
    _add_flags(naming, _NAMING_FLAGS)
    formats["din"].add_argument(
        "--max_length",
        type=console.up_to(limits.NNZ),
        metavar="N",
        help="keep only the newest N items of each history "
        f"(default: all, or {_EVENT_HISTORY} with --events)",
    )
    _add_flags(formats["din"], _EVENT_FLAGS | _ID_FLAGS)


def _add_flags(parser: argparse._ActionsContainer, helps: Mapping[str, str]) -> None:
    for flag, text in helps.items():
        parser.add_argument(flag, help=text, **_PARSING.get(flag, _ONE_COLUMN))


def add_text_flags(add: Callable[..., object]) -> None:
    """Gives a command the flags for logs that are text. It takes the parser's `add_argument`."""
    add(
        "--encoding",
        type=_encoding,
        help="the character encoding of logs that are text files, such as cp1252 (default: UTF-8)",
    )
    add(
        "--column_names",
        type=lambda names: [name.strip() for name in names.split(",")],
        default=[],
        metavar="NAMES",
        help="the names of all columns, separated by commas, for text without a header, such as Hive's",
    )


def _encoding(name: str) -> str:
    try:
        check_encoding(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return name


def run(args: argparse.Namespace) -> None:
    command = repr([item for item in vars(args).items() if not callable(item[1])])
    with converting_workers(command) as workers:
        if workers:
            _convert(args, workers)


def _convert(args: argparse.Namespace, workers: Workers) -> None:
    options = Options(
        args.inputs,
        args.output,
        args.skip_bad_rows,
        args.id_column,
        args.buckets_per_slot,
        args.encoding,
        args.where,
        args.column_names,
        workers,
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
        file = movielens.convert(options, _stated(args, event_columns.ROLES))
    elif args.format == "sequences":
        stated, header = _stated(args, event_columns.ROLES), _ANSWERS[args.header]
        file = sequences.convert(options, stated, args.max_length, args.validation, header)
    elif args.format == "din":
        file = _convert_din(args, options)
    else:
        file = _convert_table(args, options, names)
    console.info(f"Wrote {file.samples:,} samples ({file.schema.describe()}) to {args.output}")


def _stated(args: argparse.Namespace, roles: tuple[str, ...]) -> dict[str, str]:
    """Returns the columns that the flags give these roles."""
    return {role: name for role in roles if (name := getattr(args, role))}


def _convert_din(args: argparse.Namespace, options: Options) -> Header:
    stated = _stated(args, _EVENT_ROLES)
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
    labels = names([args.label or ""])
    if len(labels) > 1:  # unless one column has the comma in its name
        hints = Hints(names=(args.label.lower(),), header=_ANSWERS[args.header])
        if _first_input(args, hints).has_column(args.label):
            labels = [args.label]
    fields: dict[str, object] = {
        "real_label": names(args.real_label),
        "share": [names([columns]) for columns in args.share],
        "vector": names(args.vector),
        "cross": [names([columns]) for columns in args.cross],
        "list_weights": _settings("list_weights", args.list_weights, _word),
        "group": args.group,
        "max_length": _settings("max_length", args.max_length, console.positive_int),
        "newest_first": names(args.newest_first),
        "disjoint": names(args.disjoint),
        "log": names(args.log),
        "edges": _settings("edges", args.edges, lambda text: list(map(float, text.split(",")))),
    }
    named = any([*fields.values(), len(labels) > 1, args.features, args.by_name, args.no_labels])
    fields |= {"label": labels, "padding": _settings("padding", args.padding, _word)}
    for role in ("categorical", "multi_valued", "numeric"):
        fields[role] = names(getattr(args, role))
    for flag in _AS_THEY_ARE.split():
        fields[flag] = getattr(args, flag)
    config = read_feature_config(fields)
    if named:
        config = read_feature_config(args.features or {}).joined_with(config)
        if args.key_version != NEWEST_KEY_VERSION:
            raise DenseDemoError("--key_version 1 is for features that go by place. Leave it out.")
    if args.no_labels:
        config = config.without_labels()
    hints = Hints(header=_ANSWERS[args.header], blank_rows=args.keep_blank_rows)
    return table.by_config(options, config, hints, named, args.key_version).convert()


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


def _word(text: str) -> str:
    if not text.strip():
        raise ValueError("no value")
    return text.strip()


def _first_input(args: argparse.Namespace, hints: Hints) -> Source:
    features = getattr(args, "features", None)
    encoding = args.encoding or (features and read_feature_config(features).text_encoding())
    return Log(find_logs(args.inputs), hints, encoding).first()


class _ColumnNames:
    """Expands comma-separated lists, and ranges such as 5-9, unless a column has that very name."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args

    def __call__(self, words: list[str]) -> list[str]:
        names: list[str] = []
        for word in words:
            is_whole = "," not in word or self._source.has_column(word)
            for name in filter(None, map(str.strip, [word] if is_whole else word.split(","))):
                span = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", name)
                if span and int(span[1]) <= int(span[2]) and not self._source.has_column(name):
                    names += map(str, range(int(span[1]), int(span[2]) + 1))
                else:
                    names.append(name)
        return names

    @functools.cached_property
    def _source(self) -> Source:
        header = _ANSWERS[getattr(self._args, "header", "auto")]
        return _first_input(self._args, Hints(header=header))
