"""Converts the text files of DIN's and DIEN's authors."""

from collections.abc import Mapping
from dataclasses import replace

from densedemo.data.converters.conversion import Conversion, Options
from densedemo.data.converters.history_checks import misaligned
from densedemo.data.converters.lists import Lists
from densedemo.data.converters.matching import Columns
from densedemo.data.converters.row_parser import RowParser
from densedemo.data.converters.table import TableConversion
from densedemo.data.format.header import Header
from densedemo.data.schema import history_schema
from densedemo.data.sources.chunk import Chunk
from densedemo.data.sources.layout import Hints
from densedemo.data.sources.source import Source
from densedemo.errors import DenseDemoError

_FIELDS = ("label", "user", "item", "category", "item_history", "category_history")


def convert(options: Options, max_length: int | None) -> Header:
    """Converts the files, keeping the newest `max_length` items of each history."""
    conversion = Conversion(options, Hints(min_columns=len(_FIELDS)))
    columns = {source: _find_columns(source) for source in conversion.sources}
    numbers = {name: str(i + 1) for i, name in enumerate(_FIELDS)}
    schema = history_schema(max_length, options.buckets)
    schema = replace(
        schema,
        features=tuple(replace(f, column=numbers[f.name]) for f in schema.features),
        labels=tuple(replace(label, column=numbers[label.name]) for label in schema.labels),
        list_separator="\x02",
    )
    return TableConversion(
        conversion, RowParser(schema, check=_check_pairs), columns.__getitem__
    ).convert()


def _find_columns(source: Source) -> Columns:
    """Returns the six columns by place, unless a header has their names in another order."""
    further = (source.first_cells(i) for i in range(len(_FIELDS), source.width))
    if source.width < len(_FIELDS) or any(map(any, further)):
        raise DenseDemoError(
            f"{source.path} has {source.width} columns, not the six of DIN's files: "
            f"{', '.join(_FIELDS)}. For a log of events, pass --events."
        )
    # The other fields are words, so in text a row with a bad label looks like a header. A real one
    # begins with "label", or with the 0 that pandas writes.
    if source.delimiter and source.header and source.header[0].lower() not in ("label", "0"):
        raise DenseDemoError(
            f"{source.path}: its first row begins with {source.header[0]!r}, which is neither 0, 1 "
            "nor the heading label. Mend or remove the row."
        )
    places = {name: i for i, name in enumerate(_FIELDS)}
    if all(source.has_column(name) for name in _FIELDS):
        places = {name: source.find_column(name, name) for name in _FIELDS}
    return Columns(places, set(filter(source.is_spaced, places.values())), group=places["user"])


def _check_pairs(chunk: Chunk, columns: Columns, lists: Mapping[str, Lists]) -> None:
    unpaired = misaligned(lists["item_history"], lists["category_history"])
    chunk.reject(unpaired, columns["category_history"], "a category for each item of the history")
