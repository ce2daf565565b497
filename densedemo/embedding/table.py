"""The descriptions of a table, and of several that are looked up as one. Rows live in the engine."""

import math
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from types import MappingProxyType
from typing import Any

from densedemo import limits
from densedemo.errors import DenseDemoError
from densedemo.hashing import salt
from densedemo.kernels.rules import rule_named
from densedemo.kernels.tables import DTYPES, TableSpec
from densedemo.tiers import TABLE_NAMES, Tiers

PLACEMENTS = ("rows", "hashed", "replicated", "whole", "auto")
INITIALIZERS = ("uniform", "normal")
DTYPE_ALIASES = MappingProxyType(dict(zip(("fp32", "fp16", "bf16"), DTYPES, strict=True)))
EVICTIONS = ("lru", "lfu")
LIFETIME_OPTIONS = ("admit_after", "expire_after", "capacity", "evict", "cut_every", "max_waiting")
_COUNTS = ("admit_after", "expire_after", "capacity", "cut_every", "max_waiting")


@dataclass(frozen=True)
class Initializer:
    """Decides a table's initial values. It has what `hashing.initial_values` needs beside the keys.

    Pickled weights name this class by its module, so it must stay here.
    """

    stream: int
    scale: float
    normal: bool = False

    @classmethod
    def of(cls, seed: int, table_name: str, scale: float, normal: bool = False) -> "Initializer":
        return cls(salt(seed, "table", table_name), float(scale), normal)

    def given_to(self, table: "Table") -> "Table":
        """Returns a copy of the table with this kind and scale of initial values."""
        return replace(table, init_scale=self.scale, initializer=INITIALIZERS[self.normal])


@dataclass(frozen=True, eq=False)
class Table:
    """A table of vectors, whose rows are divided among the workers.

    Features and layers share rows by using the same Table object.

    Attributes:
        name: unique within a model. With the seed and the key, it decides a row's initial value.
        width: the length of a vector.
        rows: makes a fixed table of that many consecutive keys, from `first_key`; any other is an
            error. Without it the table grows: any int64 is a key, and gets a row when first trained on.
        max_rows_per_worker: caps a growing table; a key that finds no room is an error.
        initializer, init_scale: initial values are "uniform" in ±init_scale, "normal" with that standard
            deviation, or "zeros". Keras's `RandomUniform`, `RandomNormal` and `Zeros` stand for these.
        placement: who holds the rows, which never changes the answer. "rows" is by key mod workers,
            "hashed" by a hash of the key, "whole" on one worker, and "replicated", for a small fixed
            table, on every worker. "auto" chooses from a sample of the keys.
        optimizer, learning_rate, weight_decay: for this table, in place of the `Optimizer`'s.
        l2: each row that a step moves adds `l2` times its squared length to what is minimised.
        l1: the same for its absolute values. Only the rule "ftrl" takes it.
        dtype: "float16" or "bfloat16" keeps values in 16 bits, and rounds their steps stochastically.
        admit_after: a key of a growing table gets its row in the step that is the Nth to look it up.
        expire_after: a key that no step has looked up for more than so many loses its row.
        capacity, evict: the table is cut back to so many rows over all workers. Those go that were
            seen longest ago ("lru", the default) or least often ("lfu").
        cut_every: the steps from one cut to the next: by default 1 for each 16,384 rows of capacity,
            and at least 10.
        max_waiting: the capacity for keys that wait for admission: by default `capacity`, or 2^22.
        device, cache_mb, host_cache_mb, dir: where the rows lie, in place of `init`'s `table_device` and
            so on. "auto" keeps a small table in the worker's own memory. A cache of this size is the
            table's own, beside the one that the others share.
        mixed_ids: says that it holds the ids of unrelated columns, which are not meant to share rows.
            Without it, a table is refused for features whose keys a converter has salted apart.

    Example:
        items = densedemo.Table("items", width=32)  # grows
        cities = densedemo.Table("cities", width=4, rows=500, placement="replicated")  # keys 0 to 499
        users = densedemo.Table("users", width=16, admit_after=2, capacity=10_000_000)
    """

    name: str
    width: int
    _: KW_ONLY
    rows: int | None = None
    first_key: int = 0
    max_rows_per_worker: int | None = None
    init_scale: float = 0.05
    placement: str = "rows"
    initializer: Any = "uniform"
    optimizer: str | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    l1: float = 0.0
    l2: float = 0.0
    dtype: Any = "float32"
    admit_after: int | None = None
    expire_after: int | None = None
    capacity: int | None = None
    evict: str | None = None
    cut_every: int | None = None
    max_waiting: int | None = None
    device: str | None = None
    cache_mb: float | None = None
    host_cache_mb: float | None = None
    dir: Any = None
    mixed_ids: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise DenseDemoError(f"a table's first argument is its name, not {self.name!r}.")
        for field in ("width", "rows", "max_rows_per_worker", *_COUNTS):
            value = getattr(self, field)
            if value is None and field != "width":
                continue
            if not hasattr(value, "__index__") or value < 1:
                raise DenseDemoError(
                    f"table {self.name!r}: {field} must be a whole number above 0, not {value!r}."
                )
            object.__setattr__(self, field, int(value))
        limits.WIDTH.check(self.width, f"table {self.name!r}: width")
        if self.rows and self.max_rows_per_worker:
            raise DenseDemoError(
                f"table {self.name!r}: rows makes a fixed table and max_rows_per_worker caps a "
                "growing one. Give only one."
            )

        first = self.first_key
        if (
            not hasattr(first, "__index__")
            or abs(first) + (self.rows or 0) > 2**62
            or (first and not self.rows)
        ):
            raise DenseDemoError(
                f"table {self.name!r}: first_key needs rows, and the keys must lie within ±2^62."
            )
        object.__setattr__(self, "first_key", int(first))
        check_placement(self, self.placement)
        self._normalize_initializer()
        self._check_training()
        self._normalize_dtype()
        self._check_lifetimes()
        if isinstance(self.dir, os.PathLike):
            object.__setattr__(self, "dir", os.fspath(self.dir))
        tiers = Tiers(self.device or "auto", self.cache_mb, self.host_cache_mb, self.dir)
        tiers.check_values(TABLE_NAMES, f"table {self.name!r}: ")

    def _normalize_dtype(self) -> None:
        """Replaces an alias, or a type of NumPy's or TensorFlow's, by its name."""
        dtype = self.dtype
        given = getattr(dtype, "name", None) or getattr(dtype, "__name__", str(dtype))
        if (name := DTYPE_ALIASES.get(given, given)) not in DTYPES:
            raise DenseDemoError(
                f"table {self.name!r}: dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}."
            )
        object.__setattr__(self, "dtype", name)

    def _check_lifetimes(self) -> None:
        needs = {
            "evict": (self.capacity, "a capacity"),
            "cut_every": (self.has_lifetimes, "admit_after, expire_after or a capacity"),
            "max_waiting": (self.admits, "an admit_after of 2 or more"),
        }
        for option in LIFETIME_OPTIONS:
            if (value := getattr(self, option)) is None:
                continue
            what = f"table {self.name!r}: {option}"
            if self.rows:
                raise DenseDemoError(
                    f"{what} is for a growing table, and a fixed one keeps all its rows. Leave out rows "
                    "(--vocabulary_size)."
                )
            if option in needs and not needs[option][0]:
                raise DenseDemoError(f"{what} needs {needs[option][1]}.")
            if option == "evict" and value not in EVICTIONS:
                raise DenseDemoError(f"{what} must be lru or lfu, not {value!r}.")
            limit = 2**62 if option in ("capacity", "max_waiting") else 2**31
            if option != "evict" and value >= limit:
                raise DenseDemoError(f"{what} is too large: {value}.")

    def _normalize_initializer(self) -> None:
        """Replaces "zeros" or an initializer of Keras's by a kind and an `init_scale`."""
        given = self.initializer
        kind = given if isinstance(given, str) else type(given).__name__
        if kind in ("zeros", "Zeros"):
            kind, scale = "uniform", 0.0
        elif kind == "RandomUniform" and getattr(given, "minval", 1) == -getattr(
            given, "maxval", 1
        ):
            kind, scale = "uniform", given.maxval
        elif kind == "RandomNormal" and getattr(given, "mean", 1) == 0:
            kind, scale = "normal", given.stddev
        elif kind in INITIALIZERS:
            scale = self.init_scale
        else:
            raise DenseDemoError(
                f"table {self.name!r}: the initializer must be uniform, normal or zeros, with a mean of "
                f"0, not {given!r}."
            )
        object.__setattr__(self, "initializer", kind)
        object.__setattr__(self, "init_scale", scale)

    def _check_training(self) -> None:
        for field in ("learning_rate", "weight_decay", "l1", "l2"):
            if (value := getattr(self, field)) is None and field not in ("l1", "l2"):
                continue
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise DenseDemoError(
                    f"table {self.name!r}: {field} must be a number, 0 or more, not {value!r}."
                )
            object.__setattr__(self, field, float(value))
        if self.optimizer is not None:
            rule_named(self.optimizer).for_table(self)

    @property
    def is_normal(self) -> bool:
        return bool(self.initializer == "normal")

    @property
    def value_bytes(self) -> int:
        return TableSpec(self.name, self.width, dtype=self.dtype).value_bytes

    @property
    def has_lifetimes(self) -> bool:
        """Whether its keys come and go."""
        return bool(self.admit_after or self.expire_after or self.capacity)

    @property
    def admits(self) -> bool:
        """Whether keys wait for their rows."""
        return (self.admit_after or 1) > 1

    @property
    def waiting_capacity(self) -> int:
        return self.max_waiting or self.capacity or 2**22

    @property
    def cut_period(self) -> int:
        """The steps from one cut to the next. A cut reads every key's counters, so large tables have few."""
        return self.cut_every or max(10, (self.capacity or self.waiting_capacity) // 16384)

    @property
    def needs_a_core(self) -> str | None:
        """The first of its options that only the native and CUDA kernels have."""
        given = (option for option in (*LIFETIME_OPTIONS, "cache_mb") if getattr(self, option))
        return next(given, None if self.dtype == "float32" else "dtype")

    @property
    def fixed_keys(self) -> range:
        """The keys of a fixed table. It is empty if the table grows."""
        return range(self.first_key, self.first_key + (self.rows or 0))

    @property
    def valid_keys(self) -> tuple[int, int]:
        """The lowest and the highest key that the table takes."""
        return (self.first_key, self.fixed_keys[-1]) if self.rows else (-(2**63), 2**63 - 1)


def spec_of(table: Table, seed: int) -> TableSpec:
    """Returns what the kernels need to store a table whose initial values come from this stream."""
    return TableSpec(
        table.name,
        table.width,
        rows=table.rows or 0,
        first_key=table.first_key,
        max_rows_per_worker=table.max_rows_per_worker,
        dtype=table.dtype,
        seed=seed,
        init_scale=table.init_scale,
        normal=table.is_normal,
        admit_after=table.admit_after or int(table.has_lifetimes),
        expire_after=table.expire_after or 0,
        evicts_by_count=table.evict == "lfu",
    )


def check_placement(table: Table, placement: str) -> None:
    """Refuses the name of a placement that does not exist, or that the table cannot have."""
    if placement not in PLACEMENTS:
        raise DenseDemoError(
            f"table {table.name!r}: unknown placement {placement!r}; choose from "
            f"{', '.join(PLACEMENTS)}."
        )
    if placement == "replicated" and not table.rows:
        raise DenseDemoError(
            f"table {table.name!r} grows, and only a fixed table can be replicated. Give it rows "
            "(--vocabulary_size), or use the placement auto, which replicates those that gain by it."
        )


@dataclass(frozen=True, eq=False)
class Packed:
    """Several features whose keys come in one tensor, and whose vectors leave in one.

    Give it to `Embedding` in the place of a table. The keys are `[samples, features]`, or with a
    combiner `[samples, features, keys in a bag]`. The output is `[samples, the sum of the widths]`.
    It equals a list of the tables with its outputs joined, and adds no op for each table.

    Attributes:
        tables: one for each feature. A table may stand several times.
        bag_sizes: for bags of different sizes. The keys are then `[samples, the sum of these]`.

    Example:
        layer = densedemo.Embedding(densedemo.Packed([items, cities], bag_sizes=[5, 1]), "sum")
    """

    tables: Sequence[Table]
    bag_sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        tables, sizes = self.tables, self.bag_sizes
        if not (
            isinstance(tables, Sequence) and tables and all(isinstance(t, Table) for t in tables)
        ):
            raise DenseDemoError("Packed takes a list of densedemo.Table, one for each feature.")
        object.__setattr__(self, "tables", tuple(tables))
        if sizes is None:
            return
        whole = hasattr(sizes, "__len__") and all(hasattr(n, "__index__") and n > 0 for n in sizes)
        if not whole or len(sizes) != len(tables):
            raise DenseDemoError(
                f"bag_sizes must be {len(tables)} whole numbers above 0, one for each table, not "
                f"{sizes!r}."
            )
        object.__setattr__(self, "bag_sizes", tuple(map(int, sizes)))

    @property
    def width(self) -> int:
        """The width of the output."""
        return sum(table.width for table in self.tables)
