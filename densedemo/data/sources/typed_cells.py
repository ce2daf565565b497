"""Writes a typed column of Parquet or ORC as the text that a CSV of it would hold."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.arrays import Array
from densedemo.data.normalization import LIST_SEPARATOR
from densedemo.data.sources.values import as_mask

# From these sizes on, a float stands for several whole numbers.
_FIRST_INEXACT = {pa.float16(): 2**11, pa.float32(): 2**24, pa.float64(): 2**53}
_LISTS = ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")
_BYTES = ("binary", "large_binary", "fixed_size_binary", "binary_view")
_STRINGS = ("string", "large_string", "string_view")
_UTF8 = "UTF-8 text. Store binary ids as hexadecimal text"


class Cells(NamedTuple):
    """One column as text. A mask is None where no cell is concerned."""

    texts: pa.Array
    unreadable: Array | None = None  # cells that have no text; theirs only serves messages
    wanted: str = ""  # what those should have been
    inexact: Array | None = None  # floats that are too large to be an id


class Items(NamedTuple):
    """A column's values, or the items of its lists, as text that is kept once for all that are equal.

    The dictionary may have texts that no cell has. The masks are as in `Cells`, with an entry for each row.
    """

    texts: pa.DictionaryArray
    lengths: Array | None  # those of the lists
    unreadable: Array | None = None
    wanted: str = ""
    inexact: Array | None = None


def stored_type(kind: pa.DataType) -> pa.DataType:
    """Returns the type of the values beneath a dictionary or an extension type."""
    if pa.types.is_dictionary(kind):
        return stored_type(kind.value_type)
    return stored_type(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def is_list(kind: pa.DataType) -> bool:
    return _is_one_of(_LISTS, kind)


def has_text(kind: pa.DataType) -> bool:
    """Returns whether a type holds values or lists of values, and no structs, maps or lists of lists."""
    kind = stored_type(kind)
    return not stored_type(kind.value_type if is_list(kind) else kind).num_fields


def is_words(kind: pa.DataType) -> bool:
    return _is_one_of(_BYTES + _STRINGS, kind)


def is_whole(kind: pa.DataType) -> bool:
    """Returns whether a type's values are integers, whose text needs no normalising."""
    return bool(pa.types.is_integer(kind))


def is_number(kind: pa.DataType) -> bool:
    """Returns whether a type's values, or the items of its lists, are numbers that NumPy has."""
    kind = kind.value_type if is_list(kind) else kind
    return bool(pa.types.is_integer(kind) or kind in (pa.bool_(), pa.float32(), pa.float64()))


def plain(column: pa.Array) -> pa.Array:
    """Returns the values beneath a dictionary or an extension type. UUIDs become their usual text."""
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary_decode())
    if getattr(column.type, "extension_name", None) == "arrow.uuid":
        return uuids_as_text(column)
    return plain(column.storage) if isinstance(column, pa.ExtensionArray) else column


def list_lengths(lists: pa.Array) -> Array:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def rows_with(mask: Array, lengths: Array) -> Array:
    """Returns which lists have an item where the mask is set."""
    if not mask.any():
        return np.zeros(len(lengths), bool)
    return np.diff(np.append(0, np.cumsum(mask))[np.append(0, np.cumsum(lengths))]) > 0


def single_values(column: pa.Array) -> pa.Array:
    """Returns lists of at most one item as those items, and any other column as it is."""
    if not is_list(column.type) or (lengths := list_lengths(column)).max(initial=0) > 1:
        return column
    items = plain(column.flatten())
    return (
        items if lengths.all() else items.take(pa.array(np.cumsum(lengths) - 1, mask=lengths == 0))
    )


def uuids_as_text(column: pa.Array) -> pa.Array:
    """Returns values or lists of 16 bytes each in the form 8-4-4-4-12, in lower case."""
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if is_list(column.type):
        offsets = np.append(0, np.cumsum(list_lengths(column))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, uuids_as_text(column.flatten()))
    if not len(column):
        return pa.array([], pa.string())
    data = np.frombuffer(column.buffers()[1], np.uint8, 16 * len(column), 16 * column.offset)
    digits = np.frombuffer(data.tobytes().hex().encode(), np.uint8).reshape(-1, 32)
    rows = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    texts = pa.Array.from_buffers(pa.binary(36), len(rows), [None, pa.py_buffer(rows.tobytes())])
    return pc.if_else(column.is_valid(), texts.cast(pa.binary()).cast(pa.string()), None)


def as_items(column: pa.Array) -> Items:
    """Returns a plain column whose type `has_text`. Of whole numbers, only the distinct ones get a text."""
    lengths = list_lengths(column) if is_list(column.type) else None
    values = column if lengths is None else plain(column.flatten())
    if pa.types.is_integer(values.type):
        return Items(_of_integers(values), lengths)
    if lengths is None:
        cells = as_cells(values)
        return Items(cells.texts.dictionary_encode(), None, *cells[1:])
    cells = _in_rows(_of_items(values), lengths)
    return Items(cells.texts.dictionary_encode(), lengths, *cells[1:])


def as_cells(column: pa.Array) -> Cells:
    """Returns a column whose type `has_text` as text. A cell's text never depends on its neighbours."""
    column = plain(column)
    kind = column.type
    if is_list(kind):
        return _of_lists(column)
    if pa.types.is_floating(kind):
        return _of_floats(column)
    if is_words(kind):
        cells = _of_bytes(column.cast(pa.binary()).fill_null(b""))
        return _without_separators(cells) if _is_one_of(_BYTES, kind) else cells
    texts = column.cast(pa.string()).fill_null("")
    if pa.types.is_temporal(kind):  # Arrow writes "<value out of range: 1152921504606846976>"
        return Cells(texts, as_mask(pc.starts_with(texts, "<")), "a time in the calendar")
    return Cells(texts)


def _is_one_of(names: tuple[str, ...], kind: pa.DataType) -> bool:
    """Returns whether a type is of a named kind. Older versions of Arrow lack the view types."""
    return any(test(kind) for name in names if (test := getattr(pa.types, f"is_{name}", None)))


def _of_integers(values: pa.Array) -> pa.DictionaryArray:
    """Returns integers with a text for each distinct one. Dense ids get one for each of their whole range."""
    low, high = (bound.as_py() for bound in pc.min_max(values).values())
    if len(values) and not values.null_count and 8 * (high - low) < len(values) and high < 2**62:
        codes = np.empty(len(values), np.int32)
        np.subtract(values.to_numpy(), low, out=codes, dtype=np.int64, casting="unsafe")
        distinct = pa.array(np.arange(low, high + 1))
    else:
        encoded = values.dictionary_encode(null_encoding="encode")
        codes, distinct = encoded.indices, encoded.dictionary
    return pa.DictionaryArray.from_arrays(
        codes, distinct.cast(pa.string()).fill_null(""), safe=False
    )


def _of_lists(column: pa.Array) -> Cells:
    lengths = list_lengths(column)
    items = _in_rows(_of_items(column.flatten()), lengths)
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    joined = pc.binary_join(pa.ListArray.from_arrays(offsets, items.texts), LIST_SEPARATOR)
    marked = pc.binary_join_element_wise("", joined, LIST_SEPARATOR)
    return items._replace(texts=pc.if_else(pa.array(lengths == 0), "", marked))


def _of_items(values: pa.Array) -> Cells:
    items = as_cells(values)
    return _without_separators(items) if _is_one_of(_STRINGS, stored_type(values.type)) else items


def _in_rows(items: Cells, lengths: Array) -> Cells:
    """Returns the items of lists, with masks that have an entry for each list."""
    unreadable, inexact = (
        None if mask is None else rows_with(mask, lengths)
        for mask in (items.unreadable, items.inexact)
    )
    return Cells(items.texts, unreadable, items.wanted, inexact)


def _of_floats(column: pa.Array) -> Cells:
    """Returns floats as text, with whole numbers in full and not as 1e+10."""
    first_inexact = _FIRST_INEXACT[column.type]
    if column.type == pa.float16():
        column = pa.array(column.to_numpy(zero_copy_only=False).astype(np.float32))
    column = pc.if_else(pc.is_nan(column), None, column)
    wide = column.cast(pa.float64())
    whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**63))
    digits = pc.if_else(whole, wide, None).cast(pa.int64()).cast(pa.string())
    inexact = as_mask(pc.greater_equal(pc.abs(wide), float(first_inexact)).fill_null(False))
    texts = pc.coalesce(digits, column.cast(pa.string()), "")
    return Cells(texts, inexact=inexact if inexact.any() else None)


def _of_bytes(column: pa.Array) -> Cells:
    """Returns bytes as text. Strings come here too, as readers of Parquet do not check them for UTF-8."""
    try:
        return Cells(column.cast(pa.string()))
    except pa.ArrowInvalid:
        cells = column.to_pylist()
    texts = [cell.decode("utf-8", "backslashreplace") for cell in cells]
    unreadable = np.array([text.encode() != cell for text, cell in zip(texts, cells, strict=True)])
    return Cells(pa.array(texts, pa.string()), unreadable, _UTF8)


def _without_separators(cells: Cells) -> Cells:
    """Marks the cells that hold LIST_SEPARATOR as unreadable, since it would cut them in two."""
    cut = as_mask(pc.match_substring(cells.texts, LIST_SEPARATOR))
    if not cut.any():
        return cells
    texts = pc.replace_substring(cells.texts, LIST_SEPARATOR, "\\x01")
    return Cells(texts, cut if cells.unreadable is None else cut | cells.unreadable, _UTF8)
