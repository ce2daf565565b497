"""Finds the ids that keys stand for, by hashing a log's values once more."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from densedemo.data.converters import keys
from densedemo.data.converters.conversion import Options
from densedemo.data.features import Bucketized, Feature, Hashed
from densedemo.data.schema import Schema
from densedemo.data.sources.layout import Hints, column_number
from densedemo.data.sources.listing import find_logs
from densedemo.data.sources.log import Log
from densedemo.data.sources.source import Source
from densedemo.errors import DenseDemoError

_COLUMNS = pa.schema({"key": pa.int64(), "id": pa.string(), "column": pa.string()})


def ids_in_logs(logs: Options, schema: Schema, table: str) -> pa.Table:
    """Returns `key` and `id` for each distinct value that the logs have in this table's columns.

    Where equal ids of different columns have different keys, `column` says whose each id is.
    """
    features = _features_to_read(schema, table)
    distinct, waiting = _COLUMNS.empty_table(), []
    for part in _hash_logs(logs, features, schema.list_separator):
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
        if feature.is_cross and table in feature.model_tables:
            raise DenseDemoError(
                f"the keys of table {table!r} stand for combinations, and have no ids. Drop --raw_ids, "
                "and pass --by_key."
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


def _hash_logs(logs: Options, features: list[Feature], separator: str | None) -> Iterator[pa.Table]:
    """Yields the distinct ids of each chunk and feature, with their keys."""
    names = [feature.column or feature.name for feature in features]
    hints = Hints(
        max(1, *map(column_number, names)), column_names=tuple(logs.column_names)
    ).picking(names)
    # Features that share their keys go under the name of the first.
    titles = {f.rule: f.column or f.name for f in reversed(features)}
    log = Log(find_logs(logs.inputs, repeats=True), hints, logs.encoding)
    for source in filter(None, map(log.open, log.files)):
        columns = [_column_of(source, feature) for feature in features]
        log.check_lacking(source)
        for chunk, _ in source.chunks(columns):
            if not len(chunk):
                continue
            for feature, column in zip(features, columns, strict=True):
                rule, spaced = feature.hashing, source.is_spaced(column)
                if feature.is_list:
                    cells, _ = keys.read_items(chunk, column, rule.version, separator, spaced)
                else:
                    cells = keys.read_values(chunk, column, rule.version)
                ids = cells.dictionary.take(pc.unique(cells.indices))
                ids = ids.filter(pc.not_equal(ids, "")) if feature.is_list else ids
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
