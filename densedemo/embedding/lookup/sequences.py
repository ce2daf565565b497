"""Keys that are strings or padding, and those that keep their order instead of being pooled."""

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.data.names import key_prefix
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError

PER_ITEM = "per_item"  # It names the scope of ops whose first axis counts the items of sequences.


def hashed(texts: Tensor, table: Table) -> Tensor:
    """Returns the keys that `convert table` gives these strings in a table of this name."""
    keys = tf.bitcast(tf.fingerprint(tf.strings.join([key_prefix(table.name), texts])), tf.int64)
    return table.first_key + keys % table.rows if table.rows else keys


def is_present(keys: Tensor, padding_key: int | str) -> Tensor:
    """Returns a mask of the keys that are not padding."""
    if isinstance(padding_key, str) != (keys.dtype == tf.string):
        raise DenseDemoError(
            f"the padding_key {padding_key!r} does not suit keys of type {keys.dtype.name}. Give one "
            "for each feature, as for a combiner."
        )
    return tf.not_equal(keys if keys.dtype == tf.string else tf.cast(keys, tf.int64), padding_key)


def _as_ragged(keys: tf.RaggedTensor | tf.SparseTensor) -> tf.RaggedTensor:
    if isinstance(keys, tf.RaggedTensor):
        return keys
    keys = tf.sparse.reorder(keys)
    rows, count = keys.indices[:, 0], keys.dense_shape[0]
    return tf.RaggedTensor.from_value_rowids(keys.values, rows, count, validate=False)


def padded(sequences: tf.RaggedTensor) -> Tensor:
    """Returns the sequences padded with zeros, to at least one step, as Keras's recurrent layers need."""
    longest = tf.reduce_max(tf.concat([sequences.row_lengths(), [1]], axis=0))
    rest = tuple(sequences.shape[2:])
    dense = sequences.to_tensor(shape=tf.stack([sequences.nrows(), longest, *rest]))
    return tf.ensure_shape(dense, [sequences.shape[0], None, *rest])


@keras.saving.register_keras_serializable(package="densedemo")
class KeyMask(keras.Operation):
    """Gives true where a sequence has a key. As an operation, it can stand in a functional model's graph."""

    def __init__(self, padding_key: int | str | None = None, name: str | None = None) -> None:
        super().__init__(name=name)
        self.padding_key = padding_key

    def compute_output_spec(self, keys: keras.KerasTensor) -> keras.KerasTensor:
        is_dense = not (keys.sparse or getattr(keys, "ragged", False))
        return keras.KerasTensor(keys.shape if is_dense else (keys.shape[0], None), "bool")

    def call(self, keys: Tensor | tf.RaggedTensor | tf.SparseTensor) -> Tensor:
        padding = self.padding_key
        if not isinstance(keys, tf.RaggedTensor | tf.SparseTensor):
            assert padding is not None
            return is_present(tf.convert_to_tensor(keys), padding)
        lists = _as_ragged(keys)
        if padding is None:
            return padded(lists.with_values(tf.ones_like(lists.values, tf.bool)))
        return padded(lists.with_values(is_present(lists.values, padding)))

    def get_config(self) -> dict[str, object]:
        return {"padding_key": self.padding_key, "name": self.name}
