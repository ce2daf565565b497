"""What a user says of a log's columns, by flags or in a TOML file, and the description that it gives."""

import math
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Annotated, Any

import msgspec
import numpy as np

from densedemo.data.convert.decoding import check_encoding
from densedemo.data.description import Description, Feature, Label, Number
from densedemo.data.names import GROUP, folded, identifier
from densedemo.errors import DenseDemoError

_LISTS = (
    "label",
    "real_label",
    "categorical",
    "multi_valued",
    "numeric",
    "log",
    "newest_first",
    "disjoint",
)
_LARGEST_FILE = 1 << 20  # bytes
# tomllib's memory grows with the square of a dotted key's parts, and ours have two at most.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_Size = Annotated[int, msgspec.Meta(gt=0, le=2**32)]


class Recipe(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The fields are the flags of `convert table`, and the keys of a `--features` file."""

    label: list[str] = []
    real_label: list[str] = []
    categorical: list[str] = []
    multi_valued: list[str] = []
    numeric: list[str] = []
    share: list[list[str]] = []
    max_length: dict[str, _Size] = {}
    newest_first: list[str] = []
    padding: dict[str, str | int] = {}
    disjoint: list[str] = []
    log: list[str] = []
    edges: dict[str, list[float]] = {}
    where: list[str] = []
    group: str | None = None
    weight: str | None = None
    id_column: str | None = None
    list_separator: str | None = None
    encoding: str | None = None
    buckets_per_slot: _Size | None = None

    def joined_with(self, later: "Recipe") -> "Recipe":
        """Lists add up, and a single value of the later one wins."""

        def join(name: str) -> Any:
            ours, theirs = getattr(self, name), getattr(later, name)
            if isinstance(ours, list):
                known = set(map(str, ours))
                return ours + [each for each in theirs if str(each) not in known]
            return ours | theirs if isinstance(ours, dict) else theirs or ours

        return Recipe(**{name: join(name) for name in self.__struct_fields__})

    def without_labels(self) -> "Recipe":
        """For rows that are yet to be scored."""
        return msgspec.structs.replace(self, label=[], real_label=[], weight=None, group=None)

    def text_encoding(self) -> str | None:
        """`encoding`, once it is known to be one."""
        try:
            check_encoding(self.encoding or "utf-8")
        except ValueError as error:
            raise DenseDemoError(f"the `encoding` of the features {error}.") from None
        return self.encoding

    def columns(self) -> list[str]:
        roles = [self.label, self.real_label, self.categorical, self.multi_valued, self.numeric]
        others = [*self.log, *self.edges, self.group, self.weight]
        return list(dict.fromkeys(filter(None, chain(*roles, others))))

    def describe(
        self, name_of: Callable[[str], str], padding_item: Callable[[str], str | None]
    ) -> Description:
        """`name_of` names a column that was picked by its number, and `padding_item` spells a filler."""

        def key(column: str) -> str:
            return folded(name_of(column))

        def named(column: str) -> dict[str, Any]:
            return {
                "name": name_of(column),
                "column": None if name_of(column) == column else column,
            }

        def each_once(columns: list[str]) -> list[str]:
            return list({key(column): column for column in reversed(columns)}.values())[::-1]

        lists, real = set(map(key, self.multi_valued)), set(map(key, self.real_label))
        edges = {key(column): _edges_of(column, each) for column, each in self.edges.items()}
        longest = {key(column): length for column, length in self.max_length.items()}
        padding = {key(column): padding_item(str(each)) for column, each in self.padding.items()}
        newest_first = set(map(key, self.newest_first))
        for flag in ("max_length", "newest_first", "padding", "disjoint"):
            for column in (column for column in getattr(self, flag) if key(column) not in lists):
                raise DenseDemoError(f"--{flag} names {column!r}, which is not --multi_valued.")
        tables = self._tables(key, name_of)
        features = [
            Feature(
                **named(column),
                table=tables.get(key(column), name_of(column)),
                is_list=key(column) in lists,
                max_length=longest.get(key(column)),
                newest_first=key(column) in newest_first,
                padding=padding.get(key(column)),
                edges=edges.get(key(column)),
            )
            for column in (*self.categorical, *self.multi_valued, *self.edges)
        ]
        logged = set(map(key, self.log))
        plain = [column for column in self.numeric if key(column) not in edges]
        numbers = [Number(**named(c), log=key(c) in logged) for c in each_once(plain + self.log)]
        declared = each_once(self.label + self.real_label)
        labels = [Label(**named(column), is_real=key(column) in real) for column in declared]
        _check_names(features, numbers, labels)
        return Description(
            tuple(features),
            tuple(numbers),
            tuple(labels),
            self.group and name_of(self.group),
            self.buckets_per_slot,
            self.list_separator,
        ).in_order()

    def _tables(self, key: Callable[[str], str], name_of: Callable[[str], str]) -> dict[str, str]:
        """For the columns that share one. It has the name of the first."""
        keyed = {key(column): name_of(column) for column in self.categorical + self.multi_valued}
        tables: dict[str, str] = {}
        for columns in self.share:
            if len(columns) < 2:
                raise DenseDemoError("--share takes two or more columns, such as video_id,history.")
            for column in (column for column in columns if key(column) not in keyed):
                raise DenseDemoError(
                    f"--share names {column!r}, which is neither --categorical nor --multi_valued."
                )
            table = tables.get(key(columns[0]), keyed[key(columns[0])])
            for column in columns:
                if tables.setdefault(key(column), table) != table:
                    raise DenseDemoError(
                        f"--share gives {column!r} two tables. List all that share one together."
                    )
        return tables


def read_recipe(source: str | os.PathLike[str] | Mapping[str, Any]) -> Recipe:
    """From a TOML file, or from a dict with the same keys."""
    what = "features" if isinstance(source, Mapping) else os.fspath(source)
    try:
        fields = dict(source) if isinstance(source, Mapping) else _read_toml(what)
        return msgspec.convert({n: _as_flags_allow(n, v) for n, v in fields.items()}, Recipe)
    except OSError as error:
        raise DenseDemoError(f"cannot read {what}: {error.strerror}.") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        keys = ", ".join(Recipe.__struct_fields__)
        raise DenseDemoError(
            f"{what} does not describe features: {error}. It takes {keys}."
        ) from error


def _read_toml(path: str) -> dict[str, Any]:
    with open(os.path.expanduser(path), "rb") as file:
        data = file.read(_LARGEST_FILE + 1)
    if len(data) > _LARGEST_FILE:
        raise DenseDemoError(
            f"{path} is larger than the limit of {_LARGEST_FILE:,} bytes for a features file. "
            "--features takes the TOML file that describes a log, and not the log."
        )
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8, as TOML must be") from error
    if _DEEP_KEY.search(text):
        raise ValueError("a key is nested too deeply")
    return tomllib.loads(re.sub(r"\r\n?", "\n", text))


def _as_flags_allow(name: str, value: Any) -> Any:
    """`"a,b"` stands for `["a", "b"]`, and one list of shared columns for a list of such."""
    if name == "share":
        are_names = isinstance(value, list) and all(
            isinstance(v, str) and "," not in v for v in value
        )
        groups = [value] if value and (isinstance(value, str) or are_names) else value
        return [_as_flags_allow("label", g) for g in groups] if isinstance(groups, list) else value
    if isinstance(value, str) and name in _LISTS:
        return [part.strip() for part in value.split(",") if part.strip()]
    if isinstance(value, list) and name in _LISTS:
        return [str(each) if type(each) is int else each for each in value]
    return [value] if isinstance(value, str) and name == "where" else value


def _edges_of(column: str, edges: list[float]) -> tuple[float, ...]:
    """They are compared as float32, in which a served model gets its numbers."""
    in_range = all(math.isfinite(edge) and abs(edge) < 1e38 for edge in edges)
    if not (edges and in_range and (np.diff(np.array(edges, np.float32)) > 0).all()):
        raise DenseDemoError(f"the --edges of {column!r} must be numbers that rise, not {edges}.")
    return tuple(edges)


def _check_names(features: list[Feature], numbers: list[Number], labels: list[Label]) -> None:
    if not features:
        raise DenseDemoError("there is nothing to look up. Give --categorical or --multi_valued.")
    inputs = [each.name for each in features] + [each.name for each in numbers]
    taken = set(map(folded, inputs))
    for label in (label for label in labels if folded(label.name) in taken):
        raise DenseDemoError(f"the label {label.name!r} is also named as a feature. Drop it there.")
    counts = Counter(identifier(folded(name)) for name in [*inputs, GROUP])
    for name in (name for name in inputs if counts[identifier(folded(name))] > 1):
        raise DenseDemoError(f"two features would be called {name!r}. Give that column one role.")
