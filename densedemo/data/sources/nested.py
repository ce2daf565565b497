"""The fields inside Arrow's structs, lists of structs and maps, which are columns named like `user.city`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa

from densedemo.data.sources.typed_cells import is_list, list_lengths, stored_type

MAP_FIELDS = ("key", "value")  # whatever the writer has called them


@dataclass(frozen=True)
class Field:
    """A column of a file, or a field inside one.

    Attributes:
        column: the place of the file's own column that holds it.
        steps: the names of the fields that lead to it from there.
        type: as it is read, so a field of a list of structs is a list.
        leaf: the number of the first of Parquet's own columns that store it.
        needs: the numbers of all those that must be read for it.
        is_marked_uuid: whether its metadata names Arrow's type for UUIDs, which this Arrow does not know.
    """

    name: str
    column: int
    steps: tuple[str, ...]
    type: pa.DataType
    leaf: int
    needs: range
    is_marked_uuid: bool

    def inner(self) -> Iterator["Field"]:
        """Yields the fields inside this one, at any depth."""
        kind = stored_type(self.type)
        is_repeated = is_list(kind) or pa.types.is_map(kind)
        if pa.types.is_map(kind):
            children = list(zip(MAP_FIELDS, (kind.key_field, kind.item_field), strict=True))
        elif pa.types.is_struct(item := stored_type(kind.value_type) if is_repeated else kind):
            children = [(child.name, child) for child in item]
        else:
            return
        leaves = list(accumulate((_leaf_count(c.type) for _, c in children), initial=self.leaf))
        # Arrow can read a part of a struct, but not of a map.
        is_whole = pa.types.is_map(kind) or len(self.needs) > leaves[-1] - leaves[0]
        for i, (name, child) in enumerate(children):
            field = Field(
                f"{self.name}.{name}",
                self.column,
                (*self.steps, name),
                pa.list_(child.type) if is_repeated else child.type,
                leaves[i],
                self.needs if is_whole else range(leaves[i], leaves[i + 1]),
                _is_marked_uuid(child),
            )
            yield field
            yield from field.inner()

    def values_in(self, column: pa.Array) -> pa.Array:
        """Returns its values, given those of the file's column. A null struct has nulls in all fields."""
        return _descend(column, self.steps)


def fields_of(schema: pa.Schema) -> list[Field]:
    """Returns a file's own columns."""
    leaves = list(accumulate((_leaf_count(field.type) for field in schema), initial=0))
    return [
        Field(f.name, i, (), f.type, leaves[i], range(*leaves[i : i + 2]), _is_marked_uuid(f))
        for i, f in enumerate(schema)
    ]


def _descend(values: pa.Array, steps: tuple[str, ...]) -> pa.Array:
    if not steps:
        return values
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if pa.types.is_map(values.type):
        pairs = pa.StructArray.from_arrays(values.values.flatten(), MAP_FIELDS)
        values = pa.ListArray.from_arrays(values.offsets, pairs)
    if is_list(values.type):
        offsets = np.append(0, np.cumsum(list_lengths(values))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, _descend(values.flatten(), steps))
    return _descend(values.flatten()[values.type.get_field_index(steps[0])], steps[1:])


def _is_marked_uuid(field: pa.Field) -> bool:
    field = field.type.value_field if is_list(field.type) else field
    return (field.metadata or {}).get(b"ARROW:extension:name") == b"arrow.uuid"


def _leaf_count(kind: pa.DataType) -> int:
    """Returns how many of Parquet's own columns store a column of this type."""
    kind = stored_type(kind)
    return sum(_leaf_count(kind.field(i).type) for i in range(kind.num_fields)) or 1
