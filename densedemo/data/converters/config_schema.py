"""Makes the schema that a feature config asks for, with its features by name or by place."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from densedemo import limits
from densedemo.data.converters.conversion import all_labelled
from densedemo.data.converters.feature_config import FeatureConfig
from densedemo.data.converters.lists import padding_item
from densedemo.data.converters.matching import label_is_a_feature
from densedemo.data.converters.number_lists import read_numbers
from densedemo.data.features import Bucketized, Crossed, Feature, ItemWeights, Label, Number
from densedemo.data.names import GROUP, folded, identifier
from densedemo.data.normalization import NEWEST_KEY_VERSION
from densedemo.data.schema import Schema, in_name_order, named_schema, positional_schema
from densedemo.data.sources.layout import column_number, without_type
from densedemo.data.sources.log import Log
from densedemo.data.sources.nested import MAP_FIELDS
from densedemo.data.sources.source import Source
from densedemo.errors import DenseDemoError

_VECTORS_SAMPLED = 4096


def schema_by_name(config: FeatureConfig, source: Source, log: Log) -> Schema:
    """Returns the schema of named features. `source` names the columns that were picked by number.

    Features and numbers are sorted by name, and the labels keep the user's order.
    """

    name_of = partial(_name_of, source)

    def key(column: str) -> str:
        """Returns what is equal for all ways to write one column."""
        return folded(name_of(column))

    def unless_name(column: str) -> str | None:
        return None if name_of(column) == column else column

    def distinct(columns: list[str]) -> list[str]:
        return list({key(column): column for column in reversed(columns)}.values())[::-1]

    lists = set(map(key, config.multi_valued))
    for flag in ("max_length", "newest_first", "padding", "disjoint", "list_weights"):
        for column in getattr(config, flag):
            if key(column) not in lists:
                raise _not_a_list(flag, column)
    rules = {key(column): _bucket_rule(column, edges) for column, edges in config.edges.items()}
    max_lengths = {key(column): length for column, length in config.max_length.items()}
    fillers = {key(c): padding_item(item, NEWEST_KEY_VERSION) for c, item in config.padding.items()}
    newest_first, tables = set(map(key, config.newest_first)), _shared_tables(config, name_of)
    features = [
        Feature(
            name_of(column),
            table=tables.get(key(column), name_of(column)),
            is_list=key(column) in lists,
            rule=rules.get(key(column)),
            column=unless_name(column),
            max_length=max_lengths.get(key(column)),
            newest_first=key(column) in newest_first,
            padding=fillers.get(key(column)),
        )
        for column in (*config.categorical, *config.multi_valued, *config.edges)
    ]
    weights = {
        key(c): ItemWeights(name_of(w), unless_name(w)) for c, w in config.list_weights.items()
    }
    features = [
        _weighed(feature, weights.get(folded(feature.name)), source, log)
        if feature.is_list
        else feature
        for feature in features
    ]
    by_key = {folded(feature.name): feature for feature in features}
    in_crosses = distinct([column for columns in config.cross for column in columns])
    crossed_only = [
        Feature(name_of(c), name_of(c), column=unless_name(c))
        for c in in_crosses
        if key(c) not in by_key
    ]
    by_key |= {folded(feature.name): feature for feature in crossed_only}
    features += _crosses([[by_key[key(column)] for column in columns] for columns in config.cross])
    logged, real = set(map(key, config.log)), set(map(key, config.real_label))
    numeric = distinct([c for c in config.numeric if key(c) not in rules] + config.log)
    numbers = [Number(name_of(c), key(c) in logged, unless_name(c)) for c in numeric]
    numbers += [
        Number(name_of(c), False, unless_name(c), _length_of(c, source, log))
        for c in distinct(config.vector)
    ]
    if clash := [n.name for n in numbers for f in crossed_only if folded(n.name) == folded(f.name)]:
        raise DenseDemoError(
            f"--cross combines ids, buckets and lists, and {clash[0]!r} is a number. Give it --edges."
        )
    declared = distinct(config.label + config.real_label)
    schema = named_schema(
        in_name_order(features),
        sorted(numbers, key=lambda number: folded(number.name)),
        [Label(name_of(c), key(c) in real, unless_name(c)) for c in declared],
        crossed_only=in_name_order(crossed_only),
        group=name_of(config.group) if config.group else None,
        weight=name_of(config.weight) if config.weight else None,
        buckets=config.buckets_per_slot,
        list_separator=config.list_separator,
    )
    limits.FLOATS.check(schema.floats, "--numeric with --vector")
    _check_names(schema)
    _check_columns_differ(source, config)
    return schema


def schema_by_place(config: FeatureConfig, sources: Sequence[Source], key_version: int) -> Schema:
    """Returns the schema of features that go by place, in the order in which the config lists them.

    Its `source` is all that a file keeps of them, so the names and order of its entries are a format.
    """
    first, buckets = sources[0], config.buckets_per_slot
    labelled = all_labelled(sources, [_has_labels(source, config) for source in sources])
    roles = {role: getattr(config, role) for role in ("categorical", "multi_valued", "numeric")}
    picked = {role: [first.find_column(role, name) for name in roles[role]] for role in roles}
    lists, stated = picked["multi_valued"], {}
    for name, item in config.padding.items():
        if (column := first.find_column("padding", name)) not in lists:
            raise _not_a_list("padding", name)
        stated[column] = padding_item(item, key_version)

    source: dict[str, object] = {"kind": "table"}
    source |= {role: [name.lower() for name in names] for role, names in roles.items()}
    source["list_separator"] = config.list_separator
    source["spaced_lists"] = [i for i, column in enumerate(lists) if first.is_spaced(column)]
    if any(stated.values()):
        source["padding"] = [stated.get(column) for column in lists]
    by_number = any(column_number(name) for names in roles.values() for name in names)
    if first.header and first.has_names() and by_number:  # other files must agree in these
        source["headings"] = [
            without_type(first.name_of(i)) for role in roles for i in picked[role]
        ]
    source["buckets_per_slot"] = buckets
    keyed = ", ".join(name.lower() for name in config.categorical + config.multi_valued)
    source["keys"] = f"hashes of {keyed} in {buckets} buckets" if buckets else f"hashes of {keyed}"

    # The file notes its columns in lower case, but they must be found as the user wrote them.
    as_written = source | roles | {"key_versions": [key_version]}
    shape = len(config.categorical), 1, len(lists), len(config.numeric)
    schema = positional_schema(*shape, labels=labelled, source=as_written)
    labels = tuple(replace(label, column=config.label[0]) for label in schema.labels)
    return replace(schema, labels=labels, source=source)


def _has_labels(source: Source, config: FeatureConfig) -> bool:
    """Returns whether a log by place has labels. A label column that begins with blanks has none."""
    if not config.label:
        return False
    advice = "For rows without labels, leave out --label."
    column = source.find_column("label", config.label[0], advice)
    if config.weight and source.find_column("weight", config.weight) == column:
        raise label_is_a_feature(config.label[0])
    return bool(source.first_values(column))


def _name_of(source: Source, column: str) -> str:
    """Returns a column's name. One that was picked by number has the header's, or `column_<number>`."""
    if not column_number(column) or source.has_column(column):
        return column
    index = source.find_column("features", column)
    cell = source.name_of(index) if index < source.width else ""
    return cell[: len(without_type(cell))] if cell else f"column_{column_number(column)}"


def _having(column: str, first: Source, log: Log) -> Iterator[tuple[Source, int]]:
    """Yields the files that have this column: the first that is read, and then any, from the newest."""
    with suppress(LookupError):
        if column not in first.lacks:
            yield first, first.index_of(column)
    yield from log.having(column)


def _weighed(feature: Feature, weights: ItemWeights | None, first: Source, log: Log) -> Feature:
    """Returns a list with its weights. A map is the list of its keys, which its values weigh."""
    source, column = next(_having(feature.column or feature.name, first, log), (None, 0))
    if source and source.is_map(column):
        keys, values = (f"{source.name_of(column)}.{part}" for part in MAP_FIELDS)
        is_own = not weights or folded(weights.name) == folded(feature.name)
        return replace(feature, column=keys, weights=ItemWeights(values) if is_own else weights)
    return replace(feature, weights=weights)


def _crosses(groups: Sequence[Sequence[Feature]]) -> list[Feature]:
    crosses: dict[frozenset[str], Feature] = {}
    for members in groups:
        names = tuple(member.name for member in members)
        if len(set(names)) < max(len(names), 2):
            raise DenseDemoError(
                "--cross takes two or more different columns, such as user_id,tab."
            )
        name, is_list = "_x_".join(names), any(member.is_list for member in members)
        crosses.setdefault(
            frozenset(names), Feature(name, name, is_list, Crossed(names), column="")
        )
    return list(crosses.values())


def _length_of(name: str, first: Source, log: Log) -> int:
    """Returns the most frequent length among the first vectors of a column that are not blank."""
    for source, column in _having(name, first, log):
        for chunk, _ in source.chunks([column], most_rows=_VECTORS_SAMPLED):
            lengths = read_numbers(chunk, column)[1] if len(chunk) else np.zeros(0, np.int64)
            if (known := lengths[(lengths > 0) & chunk.good_rows()]).size:
                return int(np.bincount(known).argmax())
    if not log.has_column(name):
        raise first.no_column("vector", name)
    raise DenseDemoError(
        f"no row has a list of numbers in {name!r}, so its length is not known. Leave out --vector."
    )


def _shared_tables(config: FeatureConfig, name_of: Callable[[str], str]) -> dict[str, str]:
    """Returns the table of each column that shares one, by folded name. The first names the table."""
    keyed = {folded(name): name for name in map(name_of, config.categorical + config.multi_valued)}
    tables: dict[str, str] = {}
    for columns in config.share:
        if len(columns) < 2:
            raise DenseDemoError("--share takes two or more columns, such as video_id,history.")
        names = [folded(name_of(column)) for column in columns]
        for column, name in zip(columns, names, strict=True):
            if name not in keyed:
                raise DenseDemoError(
                    f"--share names {column!r}, which is neither --categorical nor --multi_valued."
                )
            table = tables.get(names[0], keyed[names[0]])
            if tables.setdefault(name, table) != table:
                raise DenseDemoError(
                    f"--share gives {column!r} two tables. List all that share one together."
                )
    return tables


def _bucket_rule(column: str, edges: list[float]) -> Bucketized:
    in_range = all(math.isfinite(edge) and abs(edge) < 1e38 for edge in edges)
    if not (edges and in_range and (np.diff(np.array(edges, np.float32)) > 0).all()):
        raise DenseDemoError(f"the --edges of {column!r} must be numbers that rise, not {edges}.")
    return Bucketized(tuple(edges))


def _check_names(schema: Schema) -> None:
    """Refuses names that a batch or a model could not tell apart."""
    inputs = [item.name for item in (*schema.inputs, *schema.crossed_only)]
    for label in schema.labels:
        if folded(label.name) in map(folded, inputs):
            raise label_is_a_feature(label.name)
    counts = Counter(identifier(folded(name)) for name in [*inputs, GROUP])
    for name in inputs:
        if counts[identifier(folded(name))] > 1:
            raise DenseDemoError(
                f"two features would be called {name!r}. Give that column one role."
            )


def _check_columns_differ(source: Source, config: FeatureConfig) -> None:
    """Refuses two columns of one name, in any letter case, which would become one number or label."""
    indices: dict[str, int] = {}
    for column in config.columns():
        if not (source.has_column(column) or column_number(column)):
            continue  # matching will name the flag that it is missing for
        name, index = _name_of(source, column), source.find_column("features", column)
        if (other := indices.setdefault(folded(name), index)) != index:
            raise DenseDemoError(
                f"in {source.path}, both of {source.describe([other, index])} would be called "
                f"{name!r}. Rename one."
            )


def _not_a_list(flag: str, column: str) -> DenseDemoError:
    return DenseDemoError(f"--{flag} names {column!r}, which is not --multi_valued.")
