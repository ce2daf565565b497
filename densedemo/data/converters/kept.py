"""Keeps further columns of a log beside its samples, as text, so that an evaluation can slice by them.

They take the place of the id column in a cached copy. A byte that UTF-8 never has ends each cell.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.data.normalization import LIST_SEPARATOR, NEWEST_KEY_VERSION, NORMALIZATIONS
from densedemo.data.samples import Bags
from densedemo.data.sources import values
from densedemo.data.sources.chunk import Chunk, one_item_as_value
from densedemo.data.texts import as_bags, as_texts
from densedemo.errors import DenseDemoError

_END = b"\xff"


def distinct_values(chunk: Chunk, column: int) -> pa.DictionaryArray:
    """Returns a column in the spelling that its keys would go by. Unlike those, it refuses no cell."""
    cells, rules = chunk.distinct(column), NORMALIZATIONS[NEWEST_KEY_VERSION]
    texts = one_item_as_value(pc.utf8_trim_whitespace(cells.dictionary))
    return pa.DictionaryArray.from_arrays(
        cells.indices, values.normalize(texts, rules, chunk.dialect.decimal_comma)
    )


def join(chunk: Chunk, columns: Sequence[int]) -> Bags:
    """Returns the bytes of each row's cells."""
    texts = []
    for column in columns:
        cells = distinct_values(chunk, column)
        if pc.any(pc.starts_with(cells.dictionary, LIST_SEPARATOR)).as_py():
            raise holds_lists(chunk.name(column))
        texts.append(cells.dictionary.cast(pa.binary()).take(cells.indices))
    return as_bags(pc.binary_join_element_wise(*texts, b"", _END))


def split(joined: Bags, count: int) -> list[pa.Array]:
    """Returns the so many columns that `join` has joined."""
    ends = np.flatnonzero(joined.keys == _END[0])
    cells = as_texts(Bags(np.delete(joined.keys, ends), np.diff(ends, prepend=-1) - 1))
    return [cells.take(np.arange(i, len(cells), count)) for i in range(count)]


def holds_lists(name: str) -> DenseDemoError:
    return DenseDemoError(f"{name} holds lists, and a slice goes by one value for each sample.")
