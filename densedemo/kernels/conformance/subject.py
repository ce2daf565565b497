"""What the cases run on: a set of kernels, behind TensorFlow or on bare arrays."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.testing import assert_allclose

from densedemo.arrays import Array, Nest, Tensor
from densedemo.kernels.caches import CacheSpec
from densedemo.kernels.interface import CoreKernels, Kernels
from densedemo.kernels.requests import Request
from densedemo.kernels.tables import TableT


class NotApplicableError(Exception):
    """A case is about something that these kernels do not have. The message says what."""


@dataclass(frozen=True)
class Subject:
    """A set of kernels, and how arrays get to and from it."""

    kernels: Kernels
    to_device: Callable[[Array], Tensor]
    to_host: Callable[[Tensor], Array]
    to_variable: Callable[[Array], Tensor]  # which `step_dense` and `assign` can change
    device: str = ""
    as_graph: Callable[[Callable[[], Nest]], Nest] = lambda function: function()
    cache: CacheSpec | None = None  # for every table whose rule allows one

    def core(self, feature: str) -> CoreKernels:
        """Returns the kernels if they are a core's, and otherwise ends the case for want of the feature."""
        if not isinstance(self.kernels, CoreKernels):
            raise NotApplicableError(f"the {self.kernels.name} kernels have no {feature}")
        return self.kernels

    def request(self, request: Request[TableT]) -> Request[TableT]:
        """Returns the request with its arrays on the device."""
        arrays = request.keys, request.splits, request.weights
        keys, splits, weights = (None if a is None else self.to_device(a) for a in arrays)
        return replace(request, keys=keys, splits=splits, weights=weights)


def assert_close(actual: Array, expected: Array, what: str) -> None:
    """Allows for float32's rounding, relative to the largest number in each row."""
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    size = np.maximum(1, np.abs(expected).max(axis=-1, keepdims=True, initial=0))
    assert_allclose(actual / size, expected / size, rtol=0, atol=2e-5, err_msg=what)
