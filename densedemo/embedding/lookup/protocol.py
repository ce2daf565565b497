"""What the layer and the training step ask of an engine's lookup, and what they get back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import tensorflow as tf
from typing_extensions import TypeVar

from densedemo.arrays import Tensor
from densedemo.embedding.table import Table
from densedemo.kernels.requests import AnyRequest


@dataclass(frozen=True)
class LookupResult:
    """The answer to some requests. Each engine adds what its backward pass needs."""

    requests: Sequence[AnyRequest[Table]]
    outputs: list[Tensor]  # Each request's has a row for each key, or for each bag.


@dataclass(frozen=True)
class KeyGradients:
    """An owner's gradients for some of its keys of one table."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class ReplicatedGradients:
    """A lookup's gradients of replicated tables, which travel in the dense all-reduce.

    Attributes:
        to_reduce: this worker's part, as a vector.
        finish: turns the sum of all workers' vectors into gradients for the updater.
    """

    to_reduce: Tensor
    finish: Callable[[Tensor], "RowGradients"]


@dataclass(frozen=True)
class RowGradients:
    """A lookup's gradients, sent to the owners of the rows. Each engine adds them in its own form.

    Attributes:
        refusals: a float32 matrix with a 1 for each table and `Refusal` that this worker has met.
        finiteness: a number that is finite if the gradients that this worker has sent are.
    """

    tables: Sequence[Table]
    refusals: Tensor
    finiteness: Tensor
    replicated: ReplicatedGradients | None = field(default=None, kw_only=True)

    def arrived(self) -> Self:
        """Waits for the gradients, which until then travel beside other work. Call it once."""
        return self


# An engine's own kinds of these records, which its callers only hand back to it.
ResultT = TypeVar("ResultT", bound=LookupResult, default=Any)


class Lookup(Protocol[ResultT]):
    """Fetches the vectors of keys, and sends their gradients back. It runs inside `Communicator.run`.

    `stages.py` does this in the first four of the five stages. The fifth is the `Updater`.
    """

    @property
    def pools_bags(self) -> bool:
        """Whether owners sum the vectors of a bag before they send them."""

    def forward(
        self, requests: Sequence[AnyRequest[Table]], training: bool, wire: tf.DType
    ) -> ResultT:
        """A collective that answers the requests. It creates no row: that happens on the way back.

        Vectors and their gradients cross between workers as `wire`, and are float32 otherwise. A
        `PackedRequest` comes only if the engine's `dense_kernels` are `CoreKernels`.
        """

    def unpooled(self, result: ResultT, i: int) -> Tensor:
        """Returns a vector for each key of request `i`, which has weights."""

    def return_gradients(self, result: ResultT, gradients: list[Tensor]) -> RowGradients:
        """A collective that sends the gradients of the result's outputs to the rows' owners."""
