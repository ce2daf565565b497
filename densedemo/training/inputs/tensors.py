"""Turns a file's samples into a batch of tensors."""

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import Schema


def as_batch(samples: Samples, schema: Schema, widen: bool = True) -> Nest:
    """Returns `(x, y)` or `(x, y, weights)`. With several labels `y` is a dict, and with none it is
    None. If some labels are unknown, the weights are a dict too.

    Without `widen`, keys keep the file's type and not int64. Those of int32 are always widened,
    because TensorFlow would keep them off a GPU.
    """

    # All conversions are NumPy's, because each eager op would cost more than its work.
    def tensor(column: Array | Bags) -> Tensor:
        if isinstance(column, Bags):
            splits = np.zeros(len(column.lengths) + 1, np.int64)
            np.cumsum(column.lengths, out=splits[1:])
            return tf.RaggedTensor.from_row_splits(tensor(column.keys), splits, validate=False)
        if column.dtype.kind == "f":
            return tf.constant(column.astype("float32", copy=False))
        is_narrow = not widen and column.dtype != "int32"
        return tf.constant(column if is_narrow else column.astype("int64", copy=False))

    with tf.device("/device:CPU:0"):
        x = {name: tensor(column) for name, column in schema.model_inputs(samples).items()}
        labels = {name: tensor(column) for name, column in schema.label_columns(samples).items()}
        y = labels if len(labels) > 1 else next(iter(labels.values()), None)
        if len(labels) > 1 and any(label.has_unknown for label in schema.labels):
            by_label = ~np.isnan(samples["labels"].T) * samples.get("weights", np.float32(1))
            return x, y, dict(zip(labels, map(tensor, by_label), strict=True))
        return (x, y, tensor(samples["weights"])) if "weights" in samples else (x, y)
