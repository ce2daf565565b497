"""What a model function is told: the shape of the data, and the model's flags."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.models import catalog


@dataclass(frozen=True)
class ModelSpec:
    """The argument of a model function, which returns a Keras model with one logit a sample.

    Attributes:
        slots, nnz, lists, floats, key_ranges: as in the data file. Lists follow the slots in
            `key_ranges`, which is None if the file states none.
        flags: the command-line flags of all models, by name.
    """

    slots: int
    nnz: int
    lists: int = 0
    floats: int = 0
    key_ranges: tuple[tuple[int, int], ...] | None = None
    flags: Any = field(default_factory=lambda: catalog.all_flags()())

    def input(self, name: str) -> Any:
        """A `keras.Input` for one column: "keys", "floats", or "list_0", "list_1" and so on."""
        import keras

        if name == "keys":
            return keras.Input((self.slots, self.nnz), dtype="int64", name=name)
        if name == "floats" and self.floats:
            return keras.Input((self.floats,), name=name)
        if name in (f"list_{i}" for i in range(self.lists)):
            return keras.Input((None,), dtype="int64", ragged=True, name=name)
        raise DenseDemoError(f"the model asks for the column {name!r}, which the data lacks.")

    def table(
        self, name: str, width: int, slots: Iterable[int] | None = None, init_scale: float = 0.05
    ) -> Table:
        """A table for the keys of these slots (default: all), fixed or growing as the flags say."""
        rows, cap = self.flags.vocabulary_size, self.flags.max_vocabulary_size_per_gpu
        if not rows and (cap or not self.key_ranges):
            return Table(name, width, max_rows_per_worker=cap, init_scale=init_scale)
        first = 0
        if self.key_ranges:
            ranges = self.key_ranges if slots is None else [self.key_ranges[i] for i in slots]
            first = 0 if slots is None else min(low for low, _ in ranges)
            end = max(high for _, high in ranges)
            if rows and first + rows < end:
                raise DenseDemoError(
                    f"the data has keys up to {end - 1}, outside table {name!r} with "
                    f"--vocabulary_size={rows}. Raise it to {end - first}, or leave it out."
                )
            rows = rows or end - first
        return Table(name, width, rows=rows, first_key=first, init_scale=init_scale)
