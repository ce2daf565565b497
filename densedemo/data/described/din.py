"""The text files of DIN's and DIEN's authors, and the samples that they hold."""

from dataclasses import replace

from densedemo.data.convert.chunk import Chunk
from densedemo.data.convert.conversion import Conversion, Options
from densedemo.data.convert.layout import Hints
from densedemo.data.convert.text import TextSource
from densedemo.data.described.conversion import Columns, convert_as
from densedemo.data.header import Header
from densedemo.data.samples import Samples
from densedemo.errors import DenseDemoError
from densedemo.features.description import Label, history_samples

_FIELDS = ("label", "user", "item", "category", "item_history", "category_history")


def convert(options: Options, max_length: int | None) -> Header:
    conversion = Conversion(options, Hints(min_columns=len(_FIELDS)))
    for source in conversion.sources:
        if source.width < len(_FIELDS) or any(any(row[len(_FIELDS) :]) for row in source.sample):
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
    return convert_as(conversion, described, group=columns["user"], check=_check_lengths)


def _check_lengths(chunk: Chunk, columns: Columns, samples: Samples) -> None:
    unequal = samples["list_0"].lengths != samples["list_1"].lengths
    chunk.reject(unequal, columns["category_history"], "a category for each item of the history")
