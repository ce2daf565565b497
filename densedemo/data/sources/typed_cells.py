"""Writes a typed column of Parquet or ORC as the text that a CSV of it would hold."""

import uuid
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


def as_cells(column: pa.Array) -> Cells:
    """Returns a column whose type `has_text` as text. A cell's text never depends on its neighbours."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return as_cells(column.dictionary_decode())
    if getattr(kind, "extension_name", None) == "arrow.uuid":
        ids = column.storage.to_pylist()
        return Cells(pa.array([str(uuid.UUID(bytes=b)) if b else "" for b in ids], pa.string()))
    if isinstance(kind, pa.BaseExtensionType):
        return as_cells(column.storage)
    if is_list(kind):
        return _of_lists(column)
    if pa.types.is_floating(kind):
        return _of_floats(column)
    if _is_one_of(_BYTES + _STRINGS, kind):
        cells = _of_bytes(column.cast(pa.binary()).fill_null(b""))
        return _without_separators(cells) if _is_one_of(_BYTES, kind) else cells
    texts = column.cast(pa.string()).fill_null("")
    if pa.types.is_temporal(kind):  # Arrow writes "<value out of range: 1152921504606846976>"
        return Cells(texts, as_mask(pc.starts_with(texts, "<")), "a time in the calendar")
    return Cells(texts)


def _is_one_of(names: tuple[str, ...], kind: pa.DataType) -> bool:
    """Returns whether a type is of a named kind. Older versions of Arrow lack the view types."""
    return any(test(kind) for name in names if (test := getattr(pa.types, f"is_{name}", None)))


def _of_lists(column: pa.Array) -> Cells:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    values = column.flatten()
    items = as_cells(values)
    if _is_one_of(_STRINGS, stored_type(values.type)):
        items = _without_separators(items)
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    joined = pc.binary_join(pa.ListArray.from_arrays(offsets, items.texts), LIST_SEPARATOR)
    marked = pc.binary_join_element_wise("", joined, LIST_SEPARATOR)

    def in_rows(mask: Array | None) -> Array | None:
        return None if mask is None else np.diff(np.append(0, np.cumsum(mask))[offsets]) > 0

    texts = pc.if_else(pa.array(lengths == 0), "", marked)
    return Cells(texts, in_rows(items.unreadable), items.wanted, in_rows(items.inexact))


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
