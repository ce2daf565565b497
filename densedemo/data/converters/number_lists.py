"""Reads columns whose cells are lists of numbers: vectors, and the weights of a list's items."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.converters.lists import Lists
from densedemo.data.normalization import NEWEST_KEY_VERSION, NORMALIZATIONS
from densedemo.data.sources import typed_cells, values
from densedemo.data.sources.chunk import Chunk
from densedemo.data.sources.typed_cells import rows_with

_LARGEST = np.finfo(np.float32).max


def read_numbers(chunk: Chunk, column: int, separator: str | None = None) -> tuple[Array, Array]:
    """Returns all numbers as float32, with NaN for a blank, and how many each row has."""
    stored = chunk.stored(column)
    if typed_cells.is_list(stored.type) and typed_cells.is_number(stored.type):
        lengths, items = typed_cells.list_lengths(stored), stored.flatten()
        wide = items if items.type == pa.float32() else items.cast(pa.float64(), safe=False)
        numbers = wide.to_numpy(zero_copy_only=False)
        bad = np.abs(numbers) > _LARGEST
    else:
        cells, rules = chunk.as_written(column), NORMALIZATIONS[NEWEST_KEY_VERSION]
        lists = values.split(pc.utf8_trim_whitespace(cells), rules, separator, False, as_ids=False)
        lengths = typed_cells.list_lengths(lists)
        numbers, missing = chunk.parse(lists.flatten().fill_null(""))
        bad = ~((np.abs(numbers) <= _LARGEST) | missing)
    wanted = "a list of finite numbers"
    if chunk.name(column).endswith(".value"):
        wanted += ". For a map's keys alone, name its field `key`"
    chunk.reject(rows_with(bad, lengths), column, wanted)
    return np.where(bad, 0, numbers).astype(np.float32, copy=False) + np.float32(0), lengths


def read_vectors(chunk: Chunk, column: int, length: int) -> Array:
    """Returns `[rows, length]`. A blank vector is all zeros, and so is a blank within one."""
    numbers, lengths = read_numbers(chunk, column)
    is_whole = lengths == length
    chunk.reject(
        ~is_whole & (lengths > 0), column, f"a vector of {length:,} numbers, as others are"
    )
    numbers[np.isnan(numbers)] = 0
    if is_whole.all():
        return numbers.reshape(-1, length)
    vectors = np.zeros((len(chunk), length), np.float32)
    vectors[is_whole] = numbers[np.repeat(is_whole, lengths)].reshape(-1, length)
    return vectors


def read_weights(chunk: Chunk, column: int, lists: Lists, separator: str | None) -> Array:
    """Returns the weight of each item. A gap in the lists has a place among the weights too."""
    numbers, lengths = read_numbers(chunk, column, separator)
    fits = lengths == lists.places
    chunk.reject(
        ~fits & (lengths == 0), column, "a weight for each item: it is blank, or its part lacks it"
    )
    chunk.reject(~fits, column, "a weight for each item of its list: their counts differ")
    by_place = np.zeros(len(lists.is_item), np.float32)
    by_place[np.repeat(fits, lists.places)] = numbers[np.repeat(fits, lengths)]
    weights = by_place[lists.is_item]
    chunk.reject(
        rows_with(~(weights >= 0), lists.lengths), column, "a list of weights (each 0 or more)"
    )
    return weights
