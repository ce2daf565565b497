"""Finds the ids that keys stand for, by hashing a log's values once more."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from densedemo.data.converters import keys
from densedemo.data.features import Bucketized, Feature, Hashed
from densedemo.data.paths import expand
from densedemo.data.schema import Schema
from densedemo.data.sources.layout import Hints, column_number
from densedemo.data.sources.opening import open_source
from densedemo.data.sources.source import Source
from densedemo.errors import DenseDemoError

_COLUMNS = pa.schema({"key": pa.int64(), "id": pa.string(), "column": pa.string()})


def ids_in_logs(
    logs: Sequence[str], schema: Schema, table: str, encoding: str | None = None
) -> pa.Table:
    """Returns `key` and `id` for each distinct value that the logs have in this table's columns.

    Where equal ids of different columns have different keys, `column` says whose each id is.
    """
    features = _features_to_read(schema, table)
    distinct, waiting = _COLUMNS.empty_table(), []
    for part in _hash_logs(logs, encoding, features, schema.list_separator):
        waiting.append(part)
        if sum(map(len, waiting)) > max(len(distinct), 2**20):
            distinct, waiting = _distinct([distinct, *waiting]), []
    distinct = _distinct([distinct, *waiting])
    return distinct if len({f.rule for f in features}) > 1 else distinct.drop_columns("column")


def _features_to_read(schema: Schema, table: str) -> list[Feature]:
    """Returns the features whose values may be in this table.

    Reading too many does no harm, because a key that the table has shows whose it is. Only named
    features in buckets all have the same keys, so for them the table's name must say.
    """
    for feature in schema.features:
        if isinstance(feature.rule, Bucketized) and table in feature.model_tables:
            raise DenseDemoError(
                f"the keys of table {table!r} are the buckets of {feature.name}, not hashes. "
                "Drop --raw_ids."
            )
    hashed = [f for f in schema.features if isinstance(f.rule, Hashed) and f.column != ""]
    if not hashed:
        raise DenseDemoError(
            "--raw_ids reads logs for a model that was trained on `convert table` or `convert din`."
        )
    if not schema.named:
        return hashed
    of_table = [feature for feature in hashed if table in feature.model_tables]
    if not of_table and schema.buckets:
        tables = ", ".join(dict.fromkeys(feature.table for feature in hashed))
        raise DenseDemoError(
            f"it is not known which column the buckets of table {table!r} are of. Name a table as "
            f"its features do: {tables}."
        )
    return of_table or hashed


def _hash_logs(
    logs: Sequence[str], encoding: str | None, features: list[Feature], separator: str | None
) -> Iterator[pa.Table]:
    """Yields the distinct ids of each chunk and feature, with their keys."""
    names = [feature.column or feature.name for feature in features]
    hints = Hints(max(1, *map(column_number, names))).picking(names)
    # Features that share their keys go under the name of the first.
    titles = {f.rule: f.column or f.name for f in reversed(features)}
    for path in expand(logs, repeats=True):
        source = open_source(path, hints, encoding)
        columns = [_column_of(source, feature) for feature in features]
        for chunk, _ in source.chunks(columns):
            if not len(chunk):
                continue
            for feature, column in zip(features, columns, strict=True):
                rule, spaced = feature.hashing, source.is_spaced(column)
                if feature.is_list:
                    lists = keys.read_lists(chunk, column, rule.version, separator, spaced)
                    ids = pc.unique(lists.flatten().drop_null())
                else:
                    ids = pc.unique(keys.read_values(chunk, column, rule.version))
                title = pa.repeat(titles[rule], len(ids))
                yield pa.table([keys.hashed_keys(ids, rule), ids, title], schema=_COLUMNS)


def _column_of(source: Source, feature: Feature) -> int:
    """Returns a feature's column. Its name beats its number, as this log may have another order."""
    column = feature.column or feature.name
    if column_number(column) and source.has_column(feature.name):
        column = feature.name
    return source.find_column("raw_ids", column)


def _distinct(parts: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(parts).group_by(_COLUMNS.names, use_threads=False).aggregate([])
