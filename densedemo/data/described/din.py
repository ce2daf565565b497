"""The text files of DIN's and DIEN's authors, and the samples that they hold."""

from collections.abc import Mapping
from dataclasses import replace

from densedemo.data.convert.chunk import Chunk
from densedemo.data.convert.columns import Source, find_column, has_column
from densedemo.data.convert.conversion import Conversion, Options
from densedemo.data.convert.layout import Hints
from densedemo.data.convert.lists import Lists
from densedemo.data.convert.text import TextSource
from densedemo.data.described.conversion import Parser, convert_as
from densedemo.data.described.history_checks import misaligned
from densedemo.data.described.matching import GROUP_FLAG, Columns
from densedemo.data.description import Label, history_samples
from densedemo.data.header import Header
from densedemo.errors import DenseDemoError

_FIELDS = ("label", "user", "item", "category", "item_history", "category_history")


def convert(options: Options, max_length: int | None) -> Header:
    conversion = Conversion(options, Hints(min_columns=len(_FIELDS)))
    for source in conversion.sources:
        further = (source.first_cells(i) for i in range(len(_FIELDS), source.width))
        if source.width < len(_FIELDS) or any(map(any, further)):
            raise DenseDemoError(
                f"{source.path} has {source.width} columns, not the six of DIN's files: "
                f"{', '.join(_FIELDS)}. For a log of events, pass --events."
            )
        # The other fields are words, so a row with a bad label looks like a header. pandas numbers one.
        if (
            isinstance(source, TextSource)
            and source.header
            and source.header[0].lower() not in ("label", "0")
        ):
            raise DenseDemoError(
                f"{source.path}: its first row begins with {source.header[0]!r}, which is neither 0, 1 nor "
                "the heading label. Mend or remove the row."
            )
    columns = {name: str(i + 1) for i, name in enumerate(_FIELDS)}
    described = history_samples(max_length, options.buckets)
    described = replace(
        described,
        features=tuple(replace(f, column=columns[f.name]) for f in described.features),
        labels=(Label("label", column=columns["label"]),),
        list_separator="\x02",
    )
    found = [_columns_of(source) for source in conversion.sources]
    return convert_as(conversion, Parser(described, check=_check_pairs), found)


def _columns_of(source: Source) -> Columns:
    """By place, unless a header has the six names in another order."""
    places = {name: i for i, name in enumerate(_FIELDS)}
    if all(has_column(source, name) for name in _FIELDS):
        places = {name: find_column(source, name, name) for name in _FIELDS}
    return places | {GROUP_FLAG: places["user"]}


def _check_pairs(chunk: Chunk, columns: Columns, lists: Mapping[str, Lists]) -> None:
    unpaired = misaligned(lists["item_history"], lists["category_history"])
    chunk.reject(unpaired, columns["category_history"], "a category for each item of the history")
