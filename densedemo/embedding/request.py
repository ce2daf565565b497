"""What an engine answers to requests, which are in kernels/requests.py. It imports no TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from densedemo.arrays import Tensor
from densedemo.embedding.table import Table

# Keys, and their rows in each of a table's matrices: the values, then the optimizer state.
Rows = tuple[np.ndarray, list[np.ndarray]]


@dataclass(frozen=True)
class Lookup:
    """The answer to some requests. Each engine adds what its backward pass needs."""

    requests: Sequence[Any]  # of the kinds that the engine takes
    outputs: list[Tensor]  # for each request, a row for each key or bag


@dataclass(frozen=True)
class RowGradients:
    """A lookup's gradients, sent to the owners of the rows. Each engine adds them in its own form."""

    tables: Sequence[Table]
    refusals: Tensor  # float32 [tables, Refusal]: 1 where this worker could not create rows
    probe: Tensor  # finite if those that this worker has sent are
    # Those of replicated tables, as a vector that waits for the all-reduce.
    to_reduce: Tensor | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class KeyGradients:
    """An owner's gradients for some of its keys of one table."""

    keys: Tensor
    values: Tensor
