"""What a model function is told: the shape of the data, and the model's flags."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from densedemo.console import natural, positive_int
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.flags import flag


@dataclass(frozen=True)
class ModelConfig:
    """Model."""

    embedding_vec_size: int | None = flag(None, "the width of a vector (default: 4)", positive_int)
    num_dense_layers: int = flag(6, "ReLU layers", natural)
    dense_units: int = flag(1024, "units in each", positive_int)
    vocabulary_size: int | None = flag(
        None, "use a fixed table of this many rows, which keys index", positive_int
    )
    max_vocabulary_size_per_gpu: int | None = flag(
        None, "use a growing table with at most this many rows a worker", positive_int
    )


@dataclass(frozen=True)
class ModelSpec:
    """The argument of a model function, which returns a Keras model with one logit a sample.

    Attributes:
        slots, nnz, lists, floats, key_ranges: as in the data file. Lists follow the slots in
            `key_ranges`, which is None if the file states none.
        flags: the model's command-line flags.
    """

    slots: int
    nnz: int
    lists: int = 0
    floats: int = 0
    key_ranges: tuple[tuple[int, int], ...] | None = None
    flags: ModelConfig = field(default_factory=ModelConfig)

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
    ) -> tuple[Table, int]:
        """A table for the keys of these slots (default: all), fixed or growing as the flags say.

        Also returns what to subtract from the keys, so that a slot's own table starts at 0. It
        is the same for both kinds, so they give the same answer.
        """
        ranges = self.key_ranges
        if ranges and slots is not None:
            ranges = tuple(ranges[slot] for slot in slots)
        first = min(low for low, _ in ranges) if ranges and slots is not None else 0
        needed = max(high for _, high in ranges) - first if ranges else None
        rows, cap = self.flags.vocabulary_size, self.flags.max_vocabulary_size_per_gpu
        if rows and needed and rows < needed:
            raise DenseDemoError(
                f"the data has keys up to {needed - 1}, outside a table of --vocabulary_size={rows} "
                f"rows. Raise it to {needed}, or leave it out."
            )
        if rows or not cap:
            return Table(name, width, rows=rows or needed, init_scale=init_scale), first
        return Table(name, width, max_rows_per_worker=cap, init_scale=init_scale), first
