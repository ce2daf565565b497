"""Names for the types of tensors and arrays. Importing them loads neither TensorFlow nor Keras."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import tensorflow as tf

Array: TypeAlias = np.ndarray
Tensor: TypeAlias = "tf.Tensor"
# Tensors or arrays in any arrangement of tuples, lists and dicts that `tf.nest` can walk.
Nest: TypeAlias = Any
