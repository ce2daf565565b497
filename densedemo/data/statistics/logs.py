"""Reads the values of a log's columns: as a schema's features, or else each as it is written."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.converters import fingerprint, kept, keys, matching, number_lists
from densedemo.data.converters.conversion import Conversion
from densedemo.data.converters.findings import Findings
from densedemo.data.converters.lists import MarkCheck, read_lists
from densedemo.data.converters.matching import Columns
from densedemo.data.converters.pieces import Parser
from densedemo.data.features import Bucketized, Feature, Hashed, Input, Label, Number
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.data.sources import typed_cells
from densedemo.data.sources.chunk import Chunk
from densedemo.data.sources.layout import column_number
from densedemo.data.sources.source import Source
from densedemo.data.statistics.values import Values

ByName = dict[str, Values]
# Reading a column may find bad rows. So it gives a function, which gets the rows that are good in the end.
_Read = Callable[[Array], Values]


def missing_from(conversion: Conversion, schema: Schema) -> list[Input | Label]:
    """Returns the inputs and labels for which no file of the log has a column."""

    def has(item: Input | Label) -> bool:
        names = item.column or item.name, item.name
        return any(column_number(name) or conversion.log.has_column(name) for name in names)

    items: list[Input | Label] = [*schema.read_features, *schema.numbers, *schema.labels]
    return [item for item in items if conversion.first.has_names() and not has(item)]


def features_of(
    conversion: Conversion, schema: Schema, match: Callable[[Source], Columns] | None = None
) -> Iterator[tuple[int, ByName]]:
    """Yields the count and the values of each chunk's good rows, for the columns that the log has."""
    missing = missing_from(conversion, schema)
    present = replace(
        schema,
        features=tuple(replace(f, weights=None) for f in schema.read_features if f not in missing),
        numbers=tuple(number for number in schema.numbers if number not in missing),
        labels=tuple(label for label in schema.labels if label not in missing),
        crossed_only=(),
        group=None,
        source={},
    )

    def readers(source: Source) -> tuple[dict[str, Callable[[Chunk], _Read]], list[int]]:
        columns = match(source) if match else matching.match_schema(source, present)
        by_name: dict[str, Callable[[Chunk], _Read]] = {}
        for feature in present.features:
            own = replace(feature, spaced=columns[feature.name] in columns.spaced)
            by_name[feature.name] = partial(
                _feature, own, schema.list_separator, columns[feature.name]
            )
        by_name |= {n.name: partial(_number, n, columns[n.name]) for n in present.numbers}
        by_name |= {y.name: partial(_label, y, columns[y.name]) for y in present.labels}
        return by_name, [columns[name] for name in by_name]

    return _read(conversion, readers)


def columns_of(conversion: Conversion) -> Iterator[tuple[int, ByName]]:
    """Does the same for every column that has text, of a log that nothing describes."""
    names = {name: None for source in conversion.sources for name in _column_names(source)}

    def readers(source: Source) -> tuple[dict[str, Callable[[Chunk], _Read]], list[int]]:
        columns = {name: source.find_column("stats", name.removeprefix("#")) for name in names}
        return {name: partial(_as_written, column) for name, column in columns.items()}, list(
            columns.values()
        )

    return _read(conversion, readers)


def _column_names(source: Source) -> list[str]:
    """Returns the names of a file's columns, its path's too. One without a name of its own goes by number."""
    header = [source.name_of(i) for i in range(source.width)]
    usable = [i for i in range(source.width) if source.first_cells(i)]
    names = [
        header[i] if header[i] and header.count(header[i]) == 1 else f"#{i + 1}" for i in usable
    ]
    return [*names, *(name for name, _ in source.file.partition)]


def _read(
    conversion: Conversion,
    readers_for: Callable[[Source], tuple[dict[str, Callable[[Chunk], _Read]], Sequence[int]]],
) -> Iterator[tuple[int, ByName]]:
    found: list[tuple[int, ByName]] = []

    def parser_for(source: Source) -> Parser:
        readers, columns = readers_for(source)

        def parse(chunk: Chunk, _: Findings) -> Samples:
            reads = {name: reader(chunk) for name, reader in readers.items()}
            good = chunk.good_rows()
            found.append((int(good.sum()), {name: read(good) for name, read in reads.items()}))
            return {}

        return Parser(parse, columns)

    for _ in conversion.rows(list(map(parser_for, conversion.sources))):
        yield found.pop()


def _keyed(texts: pa.DictionaryArray, distinct_keys: Array, wanted: Array) -> Values:
    """Returns the keys of the wanted texts, given the key of each distinct one."""

    def names(some: Array) -> list[str]:
        return [texts.dictionary[int((distinct_keys == key).argmax())].as_py() for key in some]

    return Values(None, distinct_keys[texts.indices.to_numpy()[wanted]], names)


def _singles(texts: pa.DictionaryArray, distinct_keys: Array, good: Array) -> Values:
    is_blank = np.asarray(pc.equal(texts.dictionary, ""))[texts.indices.to_numpy()[good]]
    return replace(_keyed(texts, distinct_keys, good), is_blank=is_blank)


def _feature(feature: Feature, separator: str | None, column: int, chunk: Chunk) -> _Read:
    if isinstance(feature.rule, Bucketized):
        buckets, read = (
            keys.bucket_keys(chunk, column, feature.rule),
            _number(Number(feature.name), column, chunk),
        )
        return lambda good: replace(read(good), keys=buckets[good], stored=None)
    rule = replace(feature.hashing, buckets=None)
    if not feature.is_list:
        texts = keys.read_values(chunk, column, rule.version)
        return partial(_singles, texts, keys.hashed_keys(texts.dictionary, rule))
    lists = read_lists(chunk, column, feature, separator, MarkCheck(feature.name), None)
    items = lists.items.dictionary_encode()
    distinct_keys = keys.hashed_keys(items.dictionary, rule)

    def read_list(good: Array) -> Values:
        values, lengths = (
            _keyed(items, distinct_keys, np.repeat(good, lists.lengths)),
            lists.lengths[good],
        )
        return replace(values, is_blank=lengths == 0, lengths=lengths)

    return read_list


def _number(number: Number, column: int, chunk: Chunk) -> _Read:
    if number.length:
        vectors = number_lists.read_vectors(chunk, column, number.length)
        is_blank = np.count_nonzero(vectors, axis=1) == 0
        return lambda good: Values(
            is_blank[good], numbers=vectors[good & ~is_blank].ravel(), stored=vectors[good].ravel()
        )
    numbers, is_blank = chunk.numbers(column, blank=0, words=True), chunk.missing(column)
    stored = number.as_stored(numbers.astype(np.float32))
    return lambda good: Values(
        is_blank[good], numbers=numbers[good & ~is_blank], stored=stored[good]
    )


def _label(label: Label, column: int, chunk: Chunk) -> _Read:
    labels = chunk.numbers(column, 0) if label.is_real else chunk.labels(column, may_be_blank=True)
    is_blank, stored = chunk.missing(column), labels.astype(np.float32)
    return lambda good: Values(
        is_blank[good], numbers=labels[good & ~is_blank], stored=stored[good & ~is_blank]
    )


def _as_written(column: int, chunk: Chunk) -> _Read:
    """Reads a column as a list if it is typed as one, and else as values, with those that are numbers."""
    if typed_cells.is_list(kind := chunk.stored(column).type):
        if pa.types.is_floating(kind.value_type):
            numbers, lengths = number_lists.read_numbers(chunk, column)
            is_number = ~np.isnan(numbers)
            return lambda good: Values(
                lengths[good] == 0,
                lengths=lengths[good],
                numbers=numbers[np.repeat(good, lengths) & is_number],
            )
        return _feature(Feature("", "", True, Hashed("")), None, column, chunk)
    texts = kept.distinct_values(chunk, column)
    numbers = chunk.parse(texts.dictionary)[0][texts.indices.to_numpy()]
    distinct_keys = fingerprint.of_texts(texts.dictionary)
    return lambda good: replace(
        _singles(texts, distinct_keys, good), numbers=numbers[good & np.isfinite(numbers)]
    )
