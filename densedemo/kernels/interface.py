"""What a set of kernels does, with a typed method for each kernel. Nothing here imports TensorFlow.

A step on the owner's side is `lookup`, `insert_missing`, and then `update` or `undo_insert`. `routing.py`
has the asking worker's side, and describes the exchanged buffers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeAlias, TypeVar

from densedemo.arrays import Nest, Tensor
from densedemo.kernels.core_shard import CoreShard
from densedemo.kernels.requests import AnyRequest, Request
from densedemo.kernels.routing import Route, Routing
from densedemo.kernels.rules import RowStep
from densedemo.kernels.shard import Shard, ShardSpec
from densedemo.kernels.tables import TableShape, TableT

if TYPE_CHECKING:
    import tensorflow as tf


# Tensors that say where keys lie in their shards. Only the kernels that found the rows can read them.
RowNumbers: TypeAlias = Nest
# The scale; 1 if something has overflowed; 1 if something else stops the step; the gradients' squares.
VERDICT_FIELDS = 4
T = TypeVar("T")


@dataclass(frozen=True)
class ReceivedKeys:
    """The keys that all workers ask of one owner, as an exchanged buffer."""

    shards: Sequence[Shard]  # by table
    keys: Tensor
    counts: Tensor
    left_out: frozenset[int] = frozenset()  # the places of the shards that `update` passes over
    training: bool = False  # if so, a key that expires before the coming step counts as absent


@dataclass(frozen=True)
class LocalRequests(Generic[TableT]):
    """A lone worker's requests, which it asks of its own shards with no exchange."""

    shards: Sequence[Shard]  # by table
    tables: Sequence[TableT]
    requests: Sequence[AnyRequest[TableT]]
    training: bool = False


Asked: TypeAlias = ReceivedKeys | LocalRequests


class LookupGradients(NamedTuple):
    """One lookup's part in an update."""

    asked: Asked
    rows: RowNumbers  # from `insert_missing`
    gradients: Nest  # the reply's, in one buffer; or for local requests a list, with each output's


class UpdateSums(NamedTuple):
    """Sums over some updates of a shard or a table."""

    rows: int  # that had a gradient
    squares: float  # of those gradients, times their scale


@dataclass(frozen=True)
class StepChecks:
    """All that decides whether a step is taken.

    `summary` is a vector of sums over all workers. It has `totals` numbers that must be finite, then
    `stops` numbers that stop the step if they are above 0, then the count of samples, and then anything.
    """

    gradients: Sequence[Tensor]  # which must be finite
    failed: Sequence[Tensor]  # booleans, any of which stops the step
    summary: Tensor
    totals: int
    stops: int
    halted: Tensor  # one more such boolean, in host memory
    loss_factor: Tensor  # by which the loss was multiplied; in host memory


class Kernels(ABC):
    """The kernels that every set has."""

    name: str

    @abstractmethod
    def new_shard(self, spec: ShardSpec) -> Shard:
        """Returns an untrained shard with no optimizer state."""

    @abstractmethod
    def route(self, requests: Sequence[AnyRequest], routing: Routing) -> Route:
        """Groups the requests' keys by owner."""

    @abstractmethod
    def lookup(self, asked: ReceivedKeys) -> tuple[Tensor, RowNumbers]:
        """Returns the reply, and the rows that it found. A key with no row reads its initial value."""

    @abstractmethod
    def insert_missing(self, asked: Asked, found: RowNumbers) -> tuple[RowNumbers, Tensor]:
        """Creates the rows that a lookup did not find: for each table, all of them or none.

        Returns every key's row, and a float32 matrix with a 1 for each table and `Refusal` that it met.
        """

    @abstractmethod
    def undo_insert(self, asked: Asked, found: RowNumbers) -> None:
        """Removes the rows that `insert_missing` has created, given the same arguments."""

    @abstractmethod
    def all_finite(self, arrays: Sequence[Tensor]) -> Tensor:
        """Returns a float that is finite unless a value is not, or a sum of the values may not be.

        It is no boolean, so that it can travel in the all-reduce of the dense gradients.
        """

    @abstractmethod
    def update(
        self,
        lookups: Sequence[LookupGradients],
        step_of: Callable[[Shard], RowStep],
        scale: Tensor,
    ) -> None:
        """Steps each row once, by `scale` times the sum of its gradients in all these lookups."""

    @abstractmethod
    def take_update_sums(self, shards: Sequence[Shard]) -> list[UpdateSums]:
        """Returns the sums of one worker's shards since the last call. It runs eagerly, between steps."""

    @abstractmethod
    def concatenate(
        self, tensors: Sequence[Tensor], from_host: Tensor = (), zeroed: Tensor = 0
    ) -> Tensor:
        """Returns one vector with the floats of all tensors, and then those of a vector in host memory.

        The first `zeroed` tensors give zeros. That count is in host memory too.
        """

    @abstractmethod
    def check_step(self, checks: StepChecks) -> tuple[Tensor, Tensor]:
        """Returns the step's scale, and a vector of the `VERDICT_FIELDS` followed by the summary.

        The scale turns the gradients of the summed loss into those of its mean, or is 0 to skip the step.
        """

    @abstractmethod
    def bag_factors(self, request: Request) -> Tensor:
        """Returns what a combiner other than "sum" multiplies each bag's weighted sum by."""

    @abstractmethod
    def narrow(self, values: Tensor, wire: str) -> Tensor:
        """Rounds to "float16" or "bfloat16". Either is typed float16, which every back end takes."""

    @abstractmethod
    def widen(self, bits: Tensor, wire: str) -> Tensor:
        """Returns the float32 values of what `narrow` gave."""

    @abstractmethod
    def pairwise_dots(
        self, vectors: Sequence[Tensor]
    ) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        """Returns the output of `PairwiseDots`, and the function that gives its inputs' gradients.

        Each input is [samples, width] or [samples, n, width].
        """


class CoreKernels(Kernels):
    """The native or the CUDA kernels.

    Beyond the methods below, they take a `PackedRequest`, and their owners pool bags. At a scale of 0 their
    `update` changes nothing but the shards' clocks, so it can be queued before the verdict is known.
    """

    on_gpu: bool  # whether they are the CUDA kernels, on a GPU or emulated

    @abstractmethod
    def new_shard(self, spec: ShardSpec) -> CoreShard: ...

    @abstractmethod
    def unpack_keys(self, packed: Tensor, bag_sizes: Sequence[int]) -> Tensor:
        """Reorders keys from a row for each sample to the order of a `PackedRequest`."""

    def prefers_local(self, tables: Sequence[TableShape]) -> bool:
        """Returns whether `lookup_local` is faster for a lone worker than routing its keys."""
        return True

    @abstractmethod
    def lookup_local(self, asked: LocalRequests) -> tuple[list[Tensor], RowNumbers, Tensor]:
        """Returns each request's output, the rows that it found, and the bounds of the keys."""

    @abstractmethod
    def prefetch(self, asked: Asked) -> None:
        """Starts to read the rows that a later lookup of these keys would have to get from a disk."""

    @abstractmethod
    def roll_back(self, lookups: Sequence[tuple[Asked, RowNumbers]], when: Tensor) -> None:
        """Removes the traces of an `update` with a scale of 0, if the host's boolean `when` says it had one.

        It turns the shards' clocks back, and does what `undo_insert` does for each lookup.
        """

    @abstractmethod
    def step_dense(
        self,
        weights: "Sequence[tf.Variable]",
        states: "Sequence[Sequence[tf.Variable]]",
        gradients: Sequence[Tensor],
        step: RowStep,
        scale: Tensor,
    ) -> None:
        """Steps dense weights and each one's optimizer state, unless `scale` is 0.

        Each of `gradients` has those of one or more weights in turn.
        """

    @abstractmethod
    def assign(self, variables: "Sequence[tf.Variable]", values: Tensor) -> None:
        """Gives the variables the floats of a vector in turn. It is the reverse of `concatenate`."""


def all_of(kind: type[T], items: Sequence[object]) -> list[T]:
    """Returns the items as what they must be. A set of kernels takes only its own shards, for example."""
    fitting = [item for item in items if isinstance(item, kind)]
    if len(fitting) < len(items):
        raise TypeError(f"these kernels take only a {kind.__name__} here")
    return fitting
