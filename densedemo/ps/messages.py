"""The records that the chief, the workers and the servers send each other.

A *round* is the training between two moments at which the chief has the dense weights. Tables go by the
numbers that the chief gave them, and batches are numbered from the start of the chief's process.
"""

import math

import msgspec

from densedemo.arrays import Array
from densedemo.kernels.placement import Placement, placement_named
from densedemo.ps.packing import PackedBatch


class PlacementSpec(msgspec.Struct):
    """A table's placement on the servers."""

    name: str
    servers: int
    first_owner: int
    owners_end: int

    @classmethod
    def of(cls, placement: Placement) -> "PlacementSpec":
        return cls(placement.name, placement.workers, placement.owners.start, placement.owners.stop)

    def build(self) -> Placement:
        return placement_named(self.name, self.servers, range(self.first_owner, self.owners_end))


class DenseSlice(msgspec.Struct):
    """One server's slice of the dense weights, which are laid end to end."""

    weights: Array
    statistics: Array  # The weights that the forward pass changes. The first server has them all.
    version: int  # The number of batches that have been applied.
    state: dict[str, Array] = {}  # The optimizer's state for this slice, by kind.


# From the chief to a server.


class RoundStart(msgspec.Struct):
    """All that a server needs to apply the batches of a round."""

    number: int
    dense: DenseSlice
    optimizer: dict[str, object]  # Keras's config of the dense weights' optimizer.
    iterations: int
    rules: dict[int, tuple[str, list[float]]]  # The name and fields of each trained table's rule.
    forecasts_room: bool  # Whether replies are to estimate `batches_until_full`.


class ServerSums(msgspec.Struct):
    """A server's sums over the batches that it has applied since it last gave them."""

    batches: int
    dense_squares: float  # Those of the gradients of its slice.
    tables: dict[int, tuple[int, float]]  # The `UpdateSums` of each trained table.


# Between the chief and a worker.


class ModelSignature(msgspec.Struct):
    """What must be equal in the chief's model and a worker's."""

    table_widths: dict[str, int]
    trained_tables: list[str]
    weight_shapes: list[list[list[int]]]


class RoundPlan(msgspec.Struct):
    """What a worker asks of the chief before its first batch of a round."""

    flags: dict[str, str]  # Those of a runner's flags on which the two must agree.
    model: ModelSignature
    tables: dict[str, tuple[int, PlacementSpec]]  # Each table's number and placement, by name.
    dense_servers: int  # So many of the first servers hold slices of the dense weights.
    constants: list[Array]  # The weights that no step changes.


class Rates(msgspec.Struct):
    """The learning rates of one step."""

    dense: float
    tables: dict[int, float]


class WorkItem(msgspec.Struct):
    """A batch for a worker, or in synchronous training a part of one."""

    batch: int
    part: int
    parts: int
    samples: int  # Those of the whole batch.
    rates: Rates
    data: PackedBatch
    step: int = 0  # The optimizer's count of steps, for messages.
    # If so, it runs alone, and is applied only when the chief commits it.
    needs_commit: bool = False
    seeds: list[list[int]] = []  # The state of each of `shared_seeds` at the start of this batch.
    round: int = 0
    min_version: int = 0  # The oldest version of the dense weights that it may be computed on.


class WorkResult(msgspec.Struct):
    """What a worker reports of a `WorkItem`."""

    batch: int
    part: int
    loss: float = 0  # The sum over its samples.
    task_losses: dict[str, float] = {}  # The same for each label, if there are several.
    # If its gradient was clipped, the squared norms before that: the dense weights', and the whole.
    unclipped_squares: list[float] = []
    seconds: float = 0
    staleness: int | None = None  # It is given if these gradients completed their batch.
    batches_until_full: float = math.inf
    error: str | None = None
    has_diverged: bool = False  # Whether the error is that numbers are no longer finite.


# Between a worker and a server. The chief also looks keys up, to evaluate.


class ServerKeys(msgspec.Struct):
    """One lookup's distinct keys for one server, table after table."""

    tables: list[int]
    counts: Array  # Its shape is [1, 2, tables], as `kernels/routing.py` describes.
    keys: Array
    gradients: Array | None = None


class Gradients(msgspec.Struct):
    """One server's share of the gradients of a `WorkItem`'s summed loss."""

    round: int
    batch: int
    part: int
    parts: int
    samples: int
    needs_commit: bool
    rates: Rates
    version: int  # That of the dense weights on which they were computed.
    lookups: list[ServerKeys]
    dense: Array
    statistics: Array  # Two rows: what the forward pass read, and its change times its samples.


class PushReply(msgspec.Struct):
    """A server's reply to gradients."""

    dense: DenseSlice
    staleness: int | None  # It is given if these gradients completed their batch.
    refusal: str | None  # Why the batch will not be applied.
    batches_until_full: float  # About how many more batches the server's tables have room for.
