"""The top of a two-tower model, and its loss."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.errors import DenseDemoError
from densedemo.layers.collectives import all_gather
from densedemo.layers.preprocessing import layers_in
from densedemo.layers.shapes import Shape, describe_shapes

LOG_PROBABILITY = "log_probability"
DECAY = 0.9999  # By default, each step multiplies the items' counts by it.
_MASKED_LOGIT = -1e9


def count_items(counts: keras.Variable, keys: Tensor, decay: float) -> Callable[[Tensor], Tensor]:
    """Counts a step's keys. Returns a function that gives the logarithm of how often some have come up."""
    size = counts.shape[0]
    seen = tf.math.unsorted_segment_sum(tf.ones_like(keys, tf.float32), keys % size, size)
    updated = decay * tf.convert_to_tensor(counts) + seen
    counts.assign(updated)
    return lambda asked: tf.math.log(tf.gather(updated, asked % size))


@keras.saving.register_keras_serializable(package="densedemo")
class InBatchSoftmax(keras.layers.Layer):
    """Takes `[query, item, item's key]`, and gives the outputs of a retrieval model, as a dict.

    "query" and "item" are the vectors at length 1, "item_key" is the key, and "score" is their cosine over
    the temperature. In training, "log_probability" is that of a sample's own item among all items of the
    global batch; otherwise it is NaN. Each item's logit is lowered by the logarithm of how often it has
    come up, which corrects for the sampling (Yi et al., 2019). Other copies of the own item are left out.

    Args:
        item_features: the features of the item tower, with its id first. With them, `export` and `predict`
            can run one tower.
        counters: how many counters the items' keys are hashed into.
        decay: what the counts are multiplied by in each step.

    Example:
        query, item, key = keras.Input((32,)), keras.Input((32,)), keras.Input((), dtype="int64")
        outputs = densedemo.InBatchSoftmax(item_features=["video_id"])([query, item, key])
    """

    def __init__(
        self,
        temperature: float = 0.1,
        item_features: Sequence[str] = (),
        counters: int = 262_139,
        decay: float = DECAY,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.temperature = temperature
        self.item_features = tuple(item_features)
        self.counters = counters
        self.decay = decay
        self.supports_jit = False

    def build(self, shapes: Sequence[Shape]) -> None:
        is_sound = len(shapes) == 3 and len(shapes[0]) == 2 and shapes[0][1:] == shapes[1][1:]
        if not is_sound or any(size != 1 for size in shapes[2][1:]):
            raise DenseDemoError(
                f"layer {self.name!r} takes a query and an item [samples, width], and the item's key "
                f"[samples], not {describe_shapes(shapes)}."
            )
        self.counts = self.add_weight((self.counters,), "zeros", trainable=False, name="counts")

    def compute_output_spec(
        self, inputs: Sequence[keras.KerasTensor], training: bool | None = None
    ) -> dict[str, keras.KerasTensor]:
        vectors = inputs[0].shape
        numbers = (vectors[0], 1)
        shapes = {"query": vectors, "item": vectors, "score": numbers, LOG_PROBABILITY: numbers}
        specs = {name: keras.KerasTensor(shape, "float32") for name, shape in shapes.items()}
        return specs | {"item_key": keras.KerasTensor(numbers, "int64")}

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Sequence[Tensor], training: bool | None = None) -> dict[str, Tensor]:
        query, item = (tf.math.l2_normalize(vectors, axis=1) for vectors in inputs[:2])
        key = tf.reshape(tf.cast(inputs[2], tf.int64), [-1, 1])
        score = tf.reduce_sum(query * item, axis=1, keepdims=True) / self.temperature
        log_probability = (
            self._log_probability(query, item, key) if training else score * float("nan")
        )
        return {
            "query": query,
            "item": item,
            "item_key": key,
            "score": score,
            LOG_PROBABILITY: log_probability,
        }

    def _log_probability(self, query: Tensor, item: Tensor, key: Tensor) -> Tensor:
        """Returns that of each sample's own item, and counts the global batch's items."""
        items, start = all_gather(item, return_start=True)
        keys = all_gather(key[:, 0])
        logits = tf.matmul(query / self.temperature, items, transpose_b=True)
        logits -= count_items(self.counts, keys, self.decay)(keys)
        own = start + tf.range(tf.shape(query, tf.int64)[0])[:, tf.newaxis]
        is_own = tf.equal(own, tf.range(tf.size(keys, tf.int64)))
        logits = tf.where(tf.equal(key, keys) & ~is_own, _MASKED_LOGIT, logits)
        own_logit = tf.reduce_sum(tf.where(is_own, logits, 0.0), axis=1, keepdims=True)
        return own_logit - tf.reduce_logsumexp(logits, axis=1, keepdims=True)

    def get_config(self) -> dict[str, object]:
        numbers = {name: getattr(self, name) for name in ("temperature", "counters", "decay")}
        return super().get_config() | numbers | {"item_features": list(self.item_features)}


@keras.saving.register_keras_serializable(package="densedemo")
class RetrievalLoss(keras.losses.Loss):
    """The loss for the outputs of `InBatchSoftmax`. Samples of label 0 only lend their items as negatives.

    Give it to `Trainer` as it is, or as `{label: loss}` if there are several labels. Under `model.fit`,
    compile it as `{"log_probability": loss}`.

    Example:
        losses = {"log_probability": densedemo.RetrievalLoss()}
    """

    kind = "retrieval"  # It decides which metrics an evaluation gives.

    def call(self, y_true: Tensor, y_pred: Tensor | dict[str, Tensor]) -> Tensor:
        log_probability = y_pred[LOG_PROBABILITY] if isinstance(y_pred, dict) else y_pred
        return -tf.reshape(tf.cast(y_true, log_probability.dtype), [-1]) * log_probability[:, 0]


def retrieval_layer_of(model: keras.Model) -> InBatchSoftmax | None:
    """Returns the model's `InBatchSoftmax`, or None if it is no retrieval model."""
    return next((layer for layer in layers_in(model) if isinstance(layer, InBatchSoftmax)), None)
