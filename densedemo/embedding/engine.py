"""What the layer, the optimizer and checkpoints ask of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Generic, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf
from typing_extensions import TypeVar

from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.request import KeyGradients, Lookup, RowGradients, Rows
from densedemo.embedding.table import INITIALIZERS, Initializer, Table
from densedemo.errors import DenseDemoError
from densedemo.hashing import initial_values
from densedemo.kernels import pooling
from densedemo.kernels.interface import CoreKernels, Kernels
from densedemo.kernels.requests import AnyRequest, Request
from densedemo.kernels.rules import Rule
from densedemo.kernels.shard import ShardRows
from densedemo.runtime.host import machine

# An engine's own kinds of these records, which its callers only hand back to it.
LookupT = TypeVar("LookupT", bound=Lookup, default=Any)
GradientsT = TypeVar("GradientsT", bound=RowGradients, default=Any)
_PIECE_FLOATS = 1 << 21


def rows_per_piece(table: Table) -> int:
    """How many rows to read or write at once: at most 24 MB, with their keys and state."""
    return max(1, _PIECE_FLOATS // (table.width + 1))


@dataclass(frozen=True)
class TableHistory:
    """What has happened to a table, on all workers."""

    clock: int = 0  # the steps that have trained it
    tally: dict[str, int] = field(
        default_factory=dict
    )  # if its keys come and go: see `core_shard.COUNTERS`
    rows: int = 0
    waiting: int = 0  # keys


@dataclass(frozen=True)
class Baseline:
    """How a table stood at a save, which tells the rows that have changed since."""

    clock: int
    rows: list[int]  # in each of this process's shards
    cuts: int
    edits: int


# A worker of this process and a table, by their numbers; and rows.
Saved = Generator[tuple[int, int, ShardRows], None, None]


class PendingSave(Protocol):
    """A checkpoint that is being written while training goes on."""

    def advance(self, wait: bool) -> None:
        """A collective that moves it on, with `wait` until it is complete. It raises if the write failed."""

    def await_rows(self) -> None:
        """Returns once this process's rows are written."""


class Engine(ABC, Generic[LookupT, GradientsT]):
    """Stores tables and moves their rows. Lookups and their gradients run inside `Communicator.run`."""

    name: str
    kernels: str
    description: str  # for the user
    pools = False  # whether owners pool bags
    dense_kernels: Kernels | None = None  # those that run where the dense layers do
    can_skip = False  # whether `update` does nothing at a scale of 0, and `take_back` works
    freezes = False  # whether it can tell changed rows, and keep rows for saving while steps go on
    pending_save: PendingSave | None = None
    is_remote = False  # whether its rows are on parameter servers
    settler: Callable[[bool], int] | None = None  # what `settle` calls, while they train

    def __init__(self, comm: Communicator, seed: int) -> None:
        self.comm, self.seed = comm, seed
        # The one place that makes every worker an owner of rows.
        self.placements = Placements(comm.size)
        self.local_owners = comm.local_ranks
        self.rules: WeakKeyDictionary[Table, Rule] = WeakKeyDictionary()  # of attached tables
        self._restored: WeakKeyDictionary[Table, Initializer] = WeakKeyDictionary()

    @property
    def packed_kernels(self) -> CoreKernels | None:
        """The same, if lookups take a `PackedRequest`."""
        return self.dense_kernels if isinstance(self.dense_kernels, CoreKernels) else None

    def state_of(self, table: Table) -> dict[str, int]:
        """The names and widths of the table's matrices of optimizer state."""
        return self.rules[table].state(table.width) if table in self.rules else {}

    def initializer_of(self, table: Table) -> Initializer:
        return self._restored.get(table) or Initializer.of(
            self.seed, table.name, table.init_scale, table.is_normal
        )

    def reseed(self, table: Table, initializer: Initializer) -> None:
        """Gives a restored table the initial values that it was trained with. Rows stay as they are."""
        self._restored[table] = initializer

    def initial_values(self, table: Table, keys: np.ndarray) -> np.ndarray:
        return initial_values(keys, table.width, *astuple(self.initializer_of(table)))

    def check_fits(self, tables: Sequence[Table], rule: Rule | None = None) -> None:
        """Refuses fixed tables that, with their optimizer state, exceed this host's memory.

        Linux would grant the memory, and then kill a process that touched it.
        """
        devices = self.comm.devices
        here, shared, copied = devices.count * devices.processes_on_host, 0.0, 0
        by_owner = np.zeros(self.comm.size)
        for table in tables:
            state = sum(rule.for_table(table).state_widths(table.width) if rule else [])
            size, placement = (
                (table.rows or 0) * (table.value_bytes + 4 * state),
                self.placements[table],
            )
            if placement.is_replicated:
                copied += size
            elif len(placement.owners) == placement.workers:
                shared += size / placement.workers
            else:
                by_owner[placement.owners] += size / len(placement.owners)
        whole = max(by_owner.max(), here * by_owner.mean())
        needed = here * (shared + copied) + whole
        limit = machine.memory_limit_bytes(devices.memory_limit_gb)
        if needed > limit and devices.tables_on_host:
            raise DenseDemoError(
                f"the tables do not fit: this host's part of {', '.join(t.name for t in tables)} "
                f"needs {needed / 2**30:,.1f} GB, and it has {limit / 2**30:,.1f} GB. Use more "
                "hosts, fewer rows, narrower vectors, or an optimizer with less state"
                f"{', or the placement auto' * bool(copied or whole)}. "
                "--memory_limit_gb or DENSEDEMO_MEMORY_LIMIT_GB states another limit."
            )

    @abstractmethod
    def lookup(self, requests: Sequence[Any], training: bool, wire: tf.DType) -> LookupT:
        """A collective. It changes no table: new rows are created on the way back.

        Vectors and their gradients cross between workers as `wire`, and are float32 otherwise.
        """

    def lookup_for_process(self, requests: Sequence[AnyRequest]) -> list[tf.Tensor]:
        """For a call from outside MirroredStrategy's replicas: the first asks, the others only serve."""

        def ask() -> list[tf.Tensor]:
            own = [r.without_keys() for r in requests] if self.comm.local_index() else requests
            return self.lookup(own, False, tf.float32).outputs

        return self.comm.run(ask)[0]

    @abstractmethod
    def unpooled(self, lookup: LookupT, i: int) -> tf.Tensor:
        """A vector for each key of request i."""

    def bag_factors(self, request: Request) -> tf.Tensor:
        """What the combiner multiplied each bag's sum by."""
        return pooling.bag_factors(request)

    @abstractmethod
    def return_gradients(self, lookup: LookupT, gradients: list[tf.Tensor]) -> GradientsT:
        """A collective that sends the gradients of the lookup's outputs to the rows' owners."""

    def replicas_from(self, sent: GradientsT, summed: tf.Tensor) -> GradientsT:
        """The gradients of its replicated tables, given the sum of all workers' `to_reduce`."""
        raise NotImplementedError

    def await_gradients(self, sent: GradientsT) -> GradientsT:
        """Call it once, before the gradients are used. Until then they travel beside other work."""
        return sent

    @abstractmethod
    def attach(self, table: Table, rule: Rule) -> None:
        """Gives the table fresh optimizer state, and notes the rule in `rules`."""

    @abstractmethod
    def update(
        self,
        arrived: Sequence[GradientsT],
        rules: Mapping[Table, tuple[Rule, tf.Tensor]],
        step: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        """Steps one worker's rows once, by `scale` times their summed gradients.

        `rules` has each table's rule and rate, and `step` counts from 1. Those are in host memory.
        """

    def take_back(self, arrived: Sequence[GradientsT], when: tf.Tensor) -> None:
        """After `update`: if `when` says that its scale was 0, removes what is left of the step."""
        raise NotImplementedError

    def cut_if_due(self, tables: Sequence[Table]) -> None:
        """A collective, after all of this process's workers have updated these tables."""

    @abstractmethod
    def discard(self, arrived: Sequence[GradientsT]) -> None:
        """In place of `update`, for a step that failed: removes the rows that it created."""

    @abstractmethod
    def gradients_by_key(self, arrived: GradientsT) -> dict[Table, KeyGradients]:
        """For the options that need gradients before the update. Keys may repeat."""

    @abstractmethod
    def from_keys(self, local_index: int, gradients: Mapping[Table, KeyGradients]) -> GradientsT:
        """The reverse, for distinct keys of one of `local_owners`."""

    @abstractmethod
    def row_counts(self, table: Table) -> list[int]:
        """The rows held by each of `local_owners`."""

    def rows_by_owner(self, tables: Sequence[Table]) -> dict[str, list[int]]:
        """A collective: the rows that each worker owns, by table. Further copies do not count."""

        def owned(table: Table) -> list[int]:
            return [n * self.saves(table, i) for i, n in enumerate(self.row_counts(table))]

        by_process = self.comm.gather(lambda: list(map(owned, tables)))
        return {t.name: [n for own in by_process for n in own[i]] for i, t in enumerate(tables)}

    def take_lookup_counts(self) -> dict[str, list[int]]:
        """By table: the keys that training has asked of each of `local_owners` since the last call."""
        return {}

    def saves(self, table: Table, local_index: int) -> bool:
        """Whether that worker's shard has rows which no earlier worker's has."""
        return self.local_owners[local_index] in self.placements[table].owners

    @abstractmethod
    def read(self, table: Table, local_index: int, state: bool = False) -> Iterator[Rows]:
        """The rows of one of `local_owners`, in pieces and in no particular order."""

    @abstractmethod
    def write(self, table: Table, keys: np.ndarray, *matrices: np.ndarray) -> None:
        """Stores values, and state if given, for those of these distinct, valid keys held here."""

    def erase(self, table: Table, keys: np.ndarray) -> None:
        """These keys read their initial values again. A growing table drops their rows."""
        self.write(table, keys, self.initial_values(table, keys))

    @abstractmethod
    def clear(self, table: Table) -> None:
        """Returns the table and its optimizer state to how they were before any training."""

    def settle(self, afresh: bool = False) -> int:
        """With parameter servers: lets the batches in flight finish, and fetches the dense weights.

        Returns how many have been applied beyond those whose losses `Trainer.train` has given.
        `afresh` forgets those, and the batches that were read ahead.
        """
        return self.settler(afresh) if self.settler else 0

    def finish_saving(self, wait: bool = True) -> None:
        """A collective, for the checkpoint that is being written in the background, if any."""
        if self.pending_save:
            self.pending_save.advance(wait)

    def histories(self, tables: Sequence[Table]) -> list[TableHistory]:
        """A collective."""
        return [TableHistory(rows=sum(rows)) for rows in self.rows_by_owner(tables).values()]

    def take_up(self, table: Table, history: TableHistory) -> None:
        """Gives a table that was just cleared the clock and the tally of a saved one."""

    def baseline(self, table: Table) -> Baseline:
        """If it `freezes`. From now on the table notes which rows change."""
        raise NotImplementedError

    def cuts_since(self, table: Table, baseline: Baseline) -> list[list[int]] | None:
        """The step and the rank of each. None if the table has also changed in a way that no delta holds."""
        return None

    def rows_to_save(
        self, tables: Sequence[Table], state: bool, since: Sequence[Baseline] | None = None
    ) -> Saved:
        """This process's rows, or those that have changed. If it `freezes`, as they are at this call."""
        for index in range(len(self.local_owners)):
            for number, table in enumerate(tables):
                for rows in self.read(table, index, state) if self.saves(table, index) else ():
                    yield index, number, ShardRows(*rows)

    def write_saved(self, table: Table, rows: ShardRows) -> None:
        """Takes what the table has a place for."""
        if rows.matrices:
            self.write(table, rows.keys, *rows.matrices)

    def read_own(self, table: Table, state: bool = False) -> Rows:
        """All rows that this process holds, in no particular order."""
        widths = [table.width, *(self.state_of(table).values() if state else [])]
        pieces = [[np.zeros(0, np.int64), *(np.zeros((0, n), np.float32) for n in widths)]]
        pieces += ([keys, *matrices] for keys, matrices in self._read_each_once(table, state))
        keys, *matrices = map(np.concatenate, zip(*pieces, strict=True))
        return keys, matrices

    def read_whole(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """All keys, ascending, and their values, in the first process; none in the others."""
        own_keys, (own_values,) = self.read_own(table)
        if not any(self.saves(table, i) for i in range(len(self.local_owners))):
            own_keys, own_values = own_keys[:0], own_values[:0]
        keys, values = (
            np.concatenate([own[:0], *self.comm.gather_arrays(own, first_only=True)])
            for own in (own_keys, own_values)
        )
        order = np.argsort(keys)
        return keys[order], values[order]

    def keep_only(self, table: Table, keys: np.ndarray) -> None:
        """Erases every other key."""
        self.erase(table, np.setdiff1d(self.keys_held(table), keys, assume_unique=True))

    def keys_held(self, table: Table) -> np.ndarray:
        """The keys that have a row in this process."""
        return np.concatenate([np.zeros(0, np.int64), *(k for k, _ in self._read_each_once(table))])

    def _read_each_once(self, table: Table, state: bool = False) -> Iterator[Rows]:
        for i in range(1 if self.placements[table].is_replicated else len(self.local_owners)):
            yield from self.read(table, i, state)


def check_same_initializer(table: Table, saved: Initializer) -> None:
    """Steps that are traced already follow another seed or scale, but not another kind."""
    if saved.normal != table.is_normal:
        raise DenseDemoError(
            f"table {table.name!r} was saved with the initializer {INITIALIZERS[saved.normal]}, and has "
            f"{table.initializer} here. Give it the one that it was trained with."
        )


def check_values_fit(table: Table, values: np.ndarray) -> None:
    if (
        table.dtype == "float16"
        and (largest := np.abs(values).max(initial=0)) > np.finfo(np.float16).max
    ):
        raise DenseDemoError(
            f"table {table.name!r} is given values up to {largest:g}, too large for float16. Use bfloat16."
        )


def check_keys_fit(table: Table, keys: np.ndarray) -> None:
    outside = (keys < table.first_key) | (keys >= table.fixed_keys.stop)
    for key in keys[outside] if table.rows else []:
        raise DenseDemoError(checks.key_outside(table).describe(key))
