"""What a set of kernels does. Nothing here imports TensorFlow.

Exchanged keys, vectors and gradients are flat, ordered by worker and then by table. `counts` is
[workers, 2, tables]: the words of keys in each such segment, and its vectors. Where the two are equal,
the words are distinct keys. Otherwise the owner pools: the words are the keys of bags, and then the bags'
splits. `csrc/common/segments.h` says which form is taken.

`bounds` is [tables, 2]: each table's smallest and largest key. Keys that are valid for the table may
be left out, and with no keys the two are the wrong way round.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, TypeAlias

import numpy as np

from densedemo.embedding.placement.base import Placement
from densedemo.embedding.placement.registry import kernel_fields
from densedemo.embedding.request import AnyRequest, Marks, Refusal, Request, Rows, Tensor
from densedemo.embedding.table import DTYPES, Table
from densedemo.hashing import initial_unit, signed
from densedemo.kernels.rules import RowStep

# Where keys lie in their shards, in a form that only the kernels that found them read.
RowNumbers: TypeAlias = Any
DIGIT_BITS = 12  # of the ranks by which a cut orders keys
DIGITS = 1 << DIGIT_BITS
VERDICT_FIELDS = 3  # the scale; 1 if something has overflowed; 1 if something else stops the step
_MARKS, _WAITING_MARKS = -1, -2  # the numbers of those matrices


@dataclass(frozen=True)
class ShardSpec:
    """Holds no Table, so that a shard is freed with its table."""

    width: int
    owner: int
    placement: Placement
    valid_keys: tuple[int, int]  # the lowest and highest of the whole table
    grows: bool
    fixed_rows: range  # as the placement gives them
    max_rows: int  # of this shard, if it grows
    seed: int  # of the initial values
    normal: bool
    unit: float  # the step between possible initial values
    device: str
    dtype: str = "float32"
    admit_after: int = 0  # from 1, if keys come and go
    expire_after: int = 0
    by_count: bool = False  # whether cuts go by a key's count, and not by its last step

    @classmethod
    def of(
        cls, table: Table, placement: Placement, owner: int, seed: int, device: str
    ) -> "ShardSpec":
        own, grows = placement.fixed_rows(table, owner), not table.rows
        most = min(table.max_rows_per_worker or 2**31, 2**31 - 1)
        keys, unit = table.valid_keys, initial_unit(table.init_scale, table.is_normal)
        rows = keys, grows, own, most
        start = signed(seed), table.is_normal, unit
        steps = table.admit_after or int(table.has_lifetimes), table.expire_after or 0
        return cls(
            table.width,
            owner,
            placement,
            *rows,
            *start,
            device,
            table.dtype,
            *steps,
            table.evict == "lfu",
        )

    def integers(self) -> list[int]:
        """The integer fields of `TableSpec` in csrc/common/core.h."""
        place = self.placement.workers, *kernel_fields(self.placement)
        shard = self.fixed_rows.start, -1 if self.grows else len(self.fixed_rows), self.max_rows
        life = DTYPES.index(self.dtype), self.admit_after, self.expire_after, self.by_count, 0, 0
        return [
            self.width,
            *place,
            *self.valid_keys,
            0,
            self.owner,
            *shard,
            self.seed,
            *life,
            self.normal,
        ]


@dataclass(frozen=True)
class Routing:
    """Where one worker sends the keys of a lookup's tables."""

    placements: Mapping[Table, Placement]  # as seen from that worker
    float_bytes: int = 0  # of a float on the wire, if owners may pool

    @property
    def tables(self) -> list[Table]:
        return list(self.placements)

    @property
    def workers(self) -> int:
        return next(iter(self.placements.values())).workers

    @property
    def replicated(self) -> list[Table]:
        return [table for table, placement in self.placements.items() if placement.is_replicated]

    def pooled(self, requests: Sequence[AnyRequest]) -> set[Table]:
        """The tables whose owners may be asked to pool."""
        in_bags = {
            table
            for request in requests
            for table, size in zip(request.tables, request.bag_sizes, strict=True)
            if request.owners_can_pool and size != 1
        }
        return in_bags - set(self.replicated) if self.float_bytes else set()

    def fields(self, requests: Sequence[AnyRequest]) -> list[tuple[int, ...]]:
        """Those of each table's `TableSpec`, from `placement` to `vector_bytes`."""
        pooled = self.pooled(requests)
        return [
            (
                *kernel_fields(placement),
                *t.valid_keys,
                2 * self.float_bytes * t.width * (t in pooled),
            )
            for t, placement in self.placements.items()
        ]

    def as_routed(self, requests: Sequence[AnyRequest]) -> list[AnyRequest]:
        """Without the bags that no owner will see."""
        pooled = self.pooled(requests)
        return [
            r.unpooled()
            if isinstance(r, Request) and not (r.owners_can_pool and r.table in pooled)
            else r
            for r in requests
        ]


class Shard(ABC):
    """One worker's rows of one table. These methods run eagerly."""

    spec: ShardSpec

    @abstractmethod
    def reset_state(self, widths: list[int], fill: float) -> None: ...

    @abstractmethod
    def clear(self) -> None:
        """Returns to the untrained table, in place: traced steps refer to this shard."""

    @abstractmethod
    def reseed(self, spec: ShardSpec) -> None:
        """Takes a spec that differs in its initial values alone. Rows stay as they are."""

    @abstractmethod
    def row_count(self) -> int: ...

    @abstractmethod
    def read(self, start: int, stop: int, matrices: int) -> Rows:
        """These rows of the first so many matrices."""

    @abstractmethod
    def write(self, keys: np.ndarray, matrices: Sequence[np.ndarray]) -> Refusal | None:
        """Takes distinct keys. If it refuses, it has written nothing."""

    @abstractmethod
    def erase(self, keys: Tensor) -> None:
        """Removes rows of a growing table. Others take their numbers, so call it between steps."""


class Purpose(IntEnum):
    """What keys are looked up or claimed for, as in csrc/common/core.h."""

    READING = 0
    TRAINING = 1
    LOADING = 2
    LOADING_WAITING = 3


class CoreShard(Shard):
    """A shard of the native or CUDA kernels, whose keys may come and go and whose rows can be frozen.

    It stores absent keys until a cut, and the methods of `Shard` count those too.
    """

    widths: list[int]  # of its matrices
    # The words that each of `call`'s functions gives.
    RESULTS: ClassVar = {"clock": 1, "tally": 6, "histogram": DIGITS + 2, "cut": 0}

    @abstractmethod
    def call(self, function: str, words: Tensor) -> Tensor:
        """One of the `ShardCall`s that csrc/common/core.h describes. It may be traced."""

    @abstractmethod
    def read_matrix(
        self, matrix: int, width: int, start: int, count: int
    ) -> tuple[np.ndarray, np.ndarray]: ...

    @abstractmethod
    def write_matrices(
        self, keys: np.ndarray, matrices: Mapping[int, np.ndarray], purpose: Purpose
    ) -> Refusal | None: ...

    @abstractmethod
    def freeze(self, wanted: np.ndarray, piece_rows: int = 0, budget: int = 0) -> None:
        """Keeps the wanted rows as they are, until `take` has given them. An empty mask ends that."""

    @abstractmethod
    def take(self, only_copies: bool, piece_rows: int) -> tuple[np.ndarray, Rows]:
        """Some frozen rows, and their numbers: first those that steps have had to copy."""

    def read(self, start: int, stop: int, matrices: int) -> Rows:
        found = [self.read_matrix(i, self.widths[i], start, stop - start) for i in range(matrices)]
        return found[0][0], [values for _, values in found]

    def read_marks(self, start: int, stop: int, waiting: bool = False) -> tuple[np.ndarray, Marks]:
        keys, words = self.read_matrix(
            _WAITING_MARKS if waiting else _MARKS, 2, start, stop - start
        )
        return keys, words.view(np.uint32)

    def write(
        self, keys: np.ndarray, matrices: Sequence[np.ndarray], marks: Marks | None = None
    ) -> Refusal | None:
        """Where keys come and go they need marks. With no matrices, they are keys that wait."""
        numbered = dict(enumerate(matrices))
        if marks is not None:
            numbered[_MARKS if matrices else _WAITING_MARKS] = marks.view(np.float32)
        waits = marks is not None and not matrices
        return self.write_matrices(
            keys, numbered, Purpose.LOADING_WAITING if waits else Purpose.LOADING
        )

    def _taken(
        self, count: int, rows: np.ndarray, keys: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, Rows]:
        """From the buffers that dd_take has filled."""
        flat = np.split(values, len(rows) * np.cumsum(self.widths[:-1], dtype=np.int64))
        return rows[:count], (keys[:count], [each.reshape(len(rows), -1)[:count] for each in flat])


class Route(ABC):
    """The asking worker's side of one lookup."""

    counts: Tensor
    bounds: Tensor
    tensors: Any  # a nest of all that the methods below know of the keys

    def with_tensors(self, tensors: Any) -> "Route":
        """The route of other keys, which were routed by the same ops. Bags and weights stay."""
        route = copy.copy(self)
        route.tensors = tensors
        return route

    @abstractmethod
    def keys(self, counts: Tensor) -> Tensor:
        """The words for all owners.

        Like `collapse`, it takes `counts` back from the caller, who has brought it to the host.
        """

    @abstractmethod
    def expand(self, vectors: Tensor) -> list[Tensor]:
        """From the owners' reply to each request's output."""

    @abstractmethod
    def unpooled(self, vectors: Tensor, request: int) -> Tensor:
        """A vector for each key, of a request that owners cannot pool."""

    @abstractmethod
    def collapse(self, gradients: list[Tensor], counts: Tensor) -> Tensor:
        """The gradient of `expand`."""

    @abstractmethod
    def densify(self, sums: Tensor, counts: Tensor) -> Tensor:
        """From what `collapse` gave to one vector, with a gradient for every row of the replicated tables.

        After all those it has a 1 for each row that was asked for, and a 0 for each other.
        """


@dataclass(frozen=True)
class Received:
    """The keys that all workers ask of one owner."""

    shards: Sequence[Any]
    keys: Tensor
    counts: Tensor
    left_out: frozenset[int] = frozenset()  # the places of the shards that `update` passes over
    training: bool = (
        False  # whether they are for the next step, which some keys may not live to see
    )


@dataclass(frozen=True)
class Local:
    """A lone worker's requests, which it asks of its own shards with no exchange."""

    shards: Sequence[Any]
    tables: list[Table]
    requests: Sequence[Any]
    training: bool = False


@dataclass(frozen=True)
class Evidence:
    """All that decides whether a step is taken.

    `summary` is a vector of sums over all workers. It has `totals` numbers that must be finite, then
    `stops` numbers that stop the step if they are above 0, then the count of samples, and then anything.
    """

    gradients: Sequence[Tensor]  # which must be finite
    failed: Sequence[Tensor]  # booleans, any of which stops the step
    summary: Tensor
    totals: int
    stops: int
    halted: Tensor  # one more boolean, in host memory
    loss_factor: Tensor  # by which the loss was multiplied; in host memory


class Kernels(ABC):
    name: str
    packs = False  # whether a request may be a `PackedRequest`
    pools = False  # whether it knows the segments in which owners pool
    is_core = False  # whether its shards are `CoreShard`s

    @abstractmethod
    def new_shard(self, spec: ShardSpec) -> Shard: ...

    def unpack_keys(self, packed: Tensor, bag_sizes: Sequence[int]) -> Tensor:
        """From a row for each sample to the order of a `PackedRequest`."""
        raise NotImplementedError

    @abstractmethod
    def route(self, requests: Sequence[Any], routing: Routing) -> Route: ...

    @abstractmethod
    def serve(self, asked: Received) -> tuple[Tensor, RowNumbers]:
        """The vectors, and the rows found. A key with no row reads its initial value."""

    def suits_local(self, tables: list[Table]) -> bool:
        """Whether a lone worker should call `serve_locally` in place of routing."""
        return False

    def serve_locally(self, asked: Local) -> tuple[list[Tensor], RowNumbers, Tensor]:
        """Each request's output, the rows found, and the bounds."""
        raise NotImplementedError

    @abstractmethod
    def claim(self, asked: Any, found: RowNumbers) -> tuple[RowNumbers, Tensor]:
        """Creates all of a table's missing rows or none, for `Received` or `Local` keys.

        Returns the rows, and a float32 matrix with a 1 for each table and `Refusal` that it met.
        """

    @abstractmethod
    def discard(self, asked: Any, found: RowNumbers) -> None:
        """Removes the rows that `claim` has created."""

    @abstractmethod
    def probe(self, arrays: Sequence[Tensor]) -> Tensor:
        """A scalar that is finite unless a value is not, or a sum of the values may not be."""

    @abstractmethod
    def update(
        self,
        lookups: Sequence[tuple[Any, RowNumbers, Any]],
        step_of: Callable[[Any], RowStep],
        scale: Tensor,
    ) -> None:
        """Takes the keys, rows and gradients of each lookup. `step_of` takes a shard.

        The gradients of `Received` keys are collapsed, and those of `Local` ones are the outputs'.
        They are multiplied by `scale`. At a scale of 0 a core changes nothing but the shards' clocks.
        """

    def take_back(self, lookups: Sequence[tuple[Any, RowNumbers]], when: Tensor) -> None:
        """After a core's `update` that may have had a scale of 0, which the host's boolean `when` tells.

        If so, it turns the clocks back, and does what `discard` does for each lookup.
        """
        raise NotImplementedError

    @abstractmethod
    def concatenate(
        self, tensors: Sequence[Tensor], from_host: Tensor = (), zeroed: Tensor = 0
    ) -> Tensor:
        """One vector with the floats of all tensors, and then those of a vector in host memory.

        The first `zeroed` tensors give zeros. That count is in host memory too.
        """

    @abstractmethod
    def judge(self, evidence: Evidence) -> tuple[Tensor, Tensor]:
        """The step's scale, and a vector of the `VERDICT_FIELDS` followed by the summary.

        The scale turns the gradients of the summed loss into those of its mean, or is 0 to skip the step.
        """

    def step_dense(
        self,
        weights: Sequence[Any],
        states: Sequence[Sequence[Any]],
        gradients: Sequence[Tensor],
        step: RowStep,
        scale: Tensor,
    ) -> None:
        """Of a core: steps these variables, and those of each one's state, unless `scale` is 0.

        Each of `gradients` has those of one or more weights in turn.
        """
        raise NotImplementedError

    def assign(self, variables: Sequence[Any], values: Tensor) -> None:
        """Of a core: the reverse of `concatenate`."""
        raise NotImplementedError

    @abstractmethod
    def bag_factors(self, request: Request) -> Tensor:
        """What a combiner other than "sum" multiplies each bag's weighted sum by."""

    @abstractmethod
    def narrow(self, values: Tensor, wire: str) -> Tensor:
        """Rounds to "float16" or "bfloat16". Either is typed float16, which every back end takes."""

    @abstractmethod
    def widen(self, bits: Tensor, wire: str) -> Tensor: ...

    @abstractmethod
    def pairwise_dots(
        self, vectors: Sequence[Tensor]
    ) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        """`PairwiseDots`, and the function that gives its gradients.

        Each input is [samples, width] or [samples, n, width].
        """
