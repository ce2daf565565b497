"""Lets an eager `GradientTape` loop apply any sum of its gradients to the tables.

An eager tensor does not know what it was computed from, and the tape itself adds up the gradients of a
layer that is called twice. So there the gradient of a layer's anchor has to say by its value which
backward passes went into it. The values are far too small to count in any norm.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from densedemo.arrays import Tensor

# Their sums are exact in float32 and all differ, and none is a small multiple of another.
_VALUES = tuple(math.ldexp(2 ** (15 + i) + 499 * (i + 1) ** 2 % 2039, -110) for i in range(8))


class ValueTags:
    """The `EagerTags` of every context."""

    def tag(self, number: int) -> Tensor:
        return tf.constant(np.float32(_VALUES[number % len(_VALUES)]))

    def terms_of(self, gradient: Tensor, passes: int) -> Sequence[int] | None:
        """Looks for two or more terms. A tag alone must be the very tensor, as clipping keeps its value.

        Among more passes than there are values, only the sum of all can be told.
        """
        sizes = range(2, passes + 1) if passes <= len(_VALUES) else [passes]
        for size in sizes:
            for terms in itertools.combinations(range(passes), size):
                total = sum(_VALUES[i % len(_VALUES)] for i in terms)
                if math.isclose(gradient, total, rel_tol=1e-6):
                    return terms
        return None
