"""What an analysis asks of its data."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol
from zlib import crc32

import keras
import numpy as np
import pyarrow as pa

from densedemo.arrays import Array, Nest
from densedemo.data.samples import Bags
from densedemo.embedding.table import Table
from densedemo.hashing import salt
from densedemo.runtime.group import ProcessGroup

Listener = Callable[[Nest], object]
SHUFFLE = salt("importance")  # The random stream that says whose inputs a sample gets.


@dataclass(frozen=True)
class ColumnReader:
    """Gives the text of a column's value for each sample, with "" for a blank.

    `is_number` says that the column is known to hold quantities, and not ids.
    """

    read: Callable[[Nest], pa.Array]
    is_number: bool = False


@dataclass(frozen=True)
class KeyReader:
    """Gives each sample's keys of one feature, which are looked up in these tables."""

    read: Callable[[Nest], Bags]
    tables: Sequence[Table]


class EvaluationData(Protocol):
    """This process's evaluation samples. Its readers take what `batches` gives to its listener."""

    def batches(self, listener: Listener | None = None) -> Iterator[Nest]:
        """Yields the batches, always in the same order."""

    def column(self, name: str) -> ColumnReader:
        """Returns the reader of a column, or refuses the name."""

    def keys(self, name: str, model: keras.Model) -> KeyReader:
        """Returns the reader of a feature's keys, or refuses the name."""

    def inputs_to_shuffle(self) -> list[list[str]]:
        """A collective that returns the model's inputs, in the sets that can only be shuffled together."""

    def shuffled(self, names: Sequence[str]) -> Iterator[Nest]:
        """A collective that returns the batches, with these inputs taken from other samples."""


def spelled(values: Array) -> pa.Array:
    """Returns values as a `ColumnReader` gives them. NaN is a blank."""
    return pa.array(values, from_pandas=True).cast(pa.string()).fill_null("")


def aligned_lists(comm: ProcessGroup, lengths: Iterable[Mapping[str, Array]]) -> list[list[str]]:
    """A collective that returns the names of lists, in sets whose lengths vary and are always equal.

    Such lists go item by item, as a history's items and their categories do. `lengths` has each batch's.
    """
    checksums: dict[str, int] = {}
    seen: dict[str, set[int]] = {}
    for by_name in lengths:
        for name, own in by_name.items():
            checksums[name] = crc32(own.astype(np.int64).tobytes(), checksums.get(name, 0))
            seen.setdefault(name, set()).update(np.unique(own)[:2].tolist())
    by_process = comm.gather(lambda: {n: (checksums[n], sorted(seen[n])[:2]) for n in checksums})
    by_process = list(filter(None, by_process))
    sets: dict[object, list[str]] = {}
    for name in by_process[0] if by_process else ():
        varies = len({length for own in by_process for length in own[name][1]}) > 1
        sets.setdefault(tuple(own[name][0] for own in by_process) if varies else name, []).append(
            name
        )
    return list(sets.values())
