"""What the layer and the optimizer ask of an engine, and which engine this process uses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks, pooling
from densedemo.embedding.request import Request as Request
from densedemo.embedding.request import Rows as Rows
from densedemo.embedding.rules import Rule
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.hashing import salt
from densedemo.runtime.host import machine

if TYPE_CHECKING:
    from densedemo.embedding.kernels.interface import Kernels

_PIECE_FLOATS = 1 << 21


def rows_per_piece(table: Table) -> int:
    """How many rows to read or write at once: at most 24 MB, with their keys and state."""
    return max(1, _PIECE_FLOATS // (table.width + 1))


@dataclass(frozen=True)
class Delivery:
    """A lookup's gradients, arrived at the owners of the rows."""

    tables: Sequence[Table]
    refusals: tf.Tensor  # float32 [tables, reasons]: 1 where this worker could not create rows
    total: tf.Tensor  # the gradients' sum, to test that they are finite
    payload: Any  # for the engine's `update`


@dataclass(frozen=True)
class Lookup:
    """The answer to some requests."""

    outputs: list[tf.Tensor]  # for each request, a row for each key or bag
    unpooled: Callable[[int], tf.Tensor]  # a row for each key of one request
    send_back: Callable[[list[tf.Tensor]], Delivery]  # takes the outputs' gradients; a collective
    bag_factors: Callable[[Request], tf.Tensor] = pooling.bag_factors  # as in the outputs


class Engine(ABC):
    """Stores tables and moves their rows. `lookup` runs inside `cluster.run`, the rest outside."""

    name: str
    kernels: str
    dense_kernels: "Kernels | None" = None  # its kernels, if they run where the dense layers do

    def __init__(self, cluster: Communicator, seed: int) -> None:
        self.cluster, self.seed = cluster, seed
        self.rules: WeakKeyDictionary[Table, Rule] = WeakKeyDictionary()  # of attached tables

    def state_of(self, table: Table) -> dict[str, int]:
        """The names and widths of the table's matrices of optimizer state."""
        return self.rules[table].state(table.width) if table in self.rules else {}

    def stream_of(self, table: Table) -> int:
        """What `hashing.initial_values` needs to give this table's rows."""
        return salt(self.seed, "table", table.name)

    def check_fits(self, tables: Sequence[Table], rule: Rule | None = None) -> None:
        """Refuses fixed tables that, with their optimizer state, exceed this host's memory.

        Linux would grant the memory, and then kill a process that touched it.
        """
        devices = self.cluster.devices
        share = devices.count * devices.processes_on_host / self.cluster.size
        floats = [
            (t.rows or 0) * (t.width + sum(rule.state_widths(t.width) if rule else []))
            for t in tables
        ]
        needed, limit = 4 * sum(floats) * share, machine.memory_limit_bytes()
        if needed > limit and devices.tables_on_host:
            raise DenseDemoError(
                f"the tables do not fit: this host's part of {', '.join(t.name for t in tables)} "
                f"needs {needed / 2**30:,.1f} GB, and it has {limit / 2**30:,.1f} GB. Use more "
                "hosts, fewer rows, narrower vectors, or an optimizer with less state."
            )

    @abstractmethod
    def lookup(self, requests: Sequence[Request], training: bool, wire: Any = tf.float32) -> Lookup:
        """A collective. It changes no table: new rows are created on the way back.

        Vectors and their gradients cross between workers as `wire`, and are float32 otherwise.
        """

    @abstractmethod
    def attach(self, table: Table, rule: Rule) -> None:
        """Gives the table fresh optimizer state, and notes the rule in `rules`."""

    @abstractmethod
    def update(
        self,
        local_index: int,
        deliveries: Sequence[Delivery],
        rule: Rule,
        rate: tf.Tensor,
        step: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        """Steps one worker's rows once, by `scale` times their summed gradients. `step` is from 1."""

    @abstractmethod
    def row_counts(self, table: Table) -> list[int]:
        """The rows held by each of this process's workers."""

    @abstractmethod
    def read(self, table: Table, local_index: int, state: bool = False) -> Iterator[Rows]:
        """The rows of one of this process's workers, in pieces and in no particular order."""

    @abstractmethod
    def write(self, table: Table, keys: np.ndarray, *matrices: np.ndarray) -> None:
        """Stores values, and state if given, for those of these distinct, valid keys owned here."""

    @abstractmethod
    def clear(self, table: Table) -> None:
        """Returns the table and its optimizer state to how they were before any training."""

    def read_whole(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """All keys, ascending, and their values, in the first process; none in the others."""
        nothing = np.zeros(0, np.int64), np.zeros((0, table.width), np.float32)
        workers = range(len(self.cluster.local_ranks))
        pieces = [(keys, values) for i in workers for keys, (values,) in self.read(table, i)]
        keys, values = (
            np.concatenate([empty, *self.cluster.gather_arrays(np.concatenate(parts), True)])
            for empty, parts in zip(nothing, zip(nothing, *pieces, strict=True), strict=True)
        )
        order = np.argsort(keys)
        return keys[order], values[order]

    def load(self, table: Table, keys: np.ndarray, values: np.ndarray) -> None:
        """`write`, for rows that come from a user."""
        if (
            keys.ndim != 1
            or keys.dtype.kind not in "iu"
            or values.shape != (len(keys), table.width)
        ):
            raise DenseDemoError(
                f"table {table.name!r} takes n integer keys and values of shape (n, {table.width}), "
                f"not {keys.dtype} keys {keys.shape} and values {values.shape}."
            )
        keys = keys.astype(np.int64)
        if len(np.unique(keys)) < len(keys):
            raise DenseDemoError(f"the rows given for table {table.name!r} repeat a key.")
        check_keys_fit(table, keys)
        self.write(table, keys, values.astype(np.float32, copy=False))


def check_keys_fit(table: Table, keys: np.ndarray) -> None:
    outside = (keys < table.first_key) | (keys >= table.fixed_keys.stop)
    for key in keys[outside] if table.rows else []:
        raise DenseDemoError(checks.key_outside(table).replace(checks.VALUE, str(key)))


_active: list[Engine] = []


def activate(engine: Engine) -> None:
    _active[:] = [engine]


def is_active() -> bool:
    return bool(_active)


def active_engine() -> Engine:
    if not _active:
        raise DenseDemoError("call densedemo.init() first, at the start of the program.")
    return _active[0]
