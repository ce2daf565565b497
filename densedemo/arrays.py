"""Names for the types of tensors and arrays. Importing them loads neither TensorFlow nor Keras."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from tensorflow import Tensor as Tensor
else:
    Tensor = object  # Only type checkers read annotations.

Array: TypeAlias = np.ndarray
# Tensors or arrays in any arrangement of tuples, lists and dicts that `tf.nest` can walk.
Nest: TypeAlias = Any
