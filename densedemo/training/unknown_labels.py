"""The loss and the metrics of a label that is unknown in some samples."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.errors import DenseDemoError


@keras.saving.register_keras_serializable(package="densedemo")
class OverKnownLabels(keras.losses.Loss):
    """One of Keras's losses, as if the samples whose label is NaN were not in the batch.

    `Trainer` takes it apart, and divides by the count over all workers. `fit` calls it on the global batch.
    """

    def __init__(self, loss: keras.losses.Loss | dict[str, object]) -> None:
        self.loss = keras.losses.get(loss)
        super().__init__(name=self.loss.name)

    def __call__(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> Tensor:
        labels, known = known_part(tf.cast(y_true, tf.float32))
        weights = known if sample_weight is None else weighed(known, sample_weight)
        values = self.loss.call(labels, tf.cast(y_pred, tf.float32))
        return tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(known))

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return self(y_true, y_pred)

    def get_config(self) -> dict[str, object]:
        return {"loss": keras.losses.serialize(self.loss)}


@keras.saving.register_keras_serializable(package="densedemo")
class KnownLabelsMetric(keras.metrics.Metric):
    """One of Keras's metrics, as if the samples whose label is unknown were not in the batch.

    `model.compile` needs it around each metric of such a label. `Trainer`'s own metrics do not.

    Args:
        metric: the metric, such as `keras.metrics.AUC(from_logits=True)`. This one takes its name.
    """

    def __init__(self, metric: keras.metrics.Metric | dict[str, object]) -> None:
        if not isinstance(metric, keras.metrics.Metric | dict):
            raise DenseDemoError(f"KnownLabelsMetric takes a keras.metrics.Metric, not {metric!r}.")
        inner = keras.metrics.get(metric)
        super().__init__(name=inner.name)
        self._metric = inner

    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        is_known = known_part(tf.cast(y_true, tf.float32))[1] > 0
        y_true, y_pred, sample_weight = (
            None if values is None else tf.boolean_mask(values, is_known)
            for values in (y_true, y_pred, sample_weight)
        )
        self._metric.update_state(y_true, y_pred, sample_weight=sample_weight)

    def result(self) -> Tensor:
        return self._metric.result()

    def reset_state(self) -> None:
        self._metric.reset_state()

    def get_config(self) -> dict[str, object]:
        return {"metric": keras.metrics.serialize(self._metric)}


def check_compiled_metrics(model: keras.Model) -> None:
    """Refuses a metric that would count a label's unknown samples, as all of Keras's own do."""
    losses = getattr(model, "loss", None)
    if not isinstance(losses, Mapping):
        return
    for label in (name for name in losses if isinstance(losses[name], OverKnownLabels)):
        with tf.init_scope():  # The optimizer's config has the value of a variable.
            config = model.get_compile_config()
        for stated in map(config.get, ("metrics", "weighted_metrics")):
            is_by_label = isinstance(stated, Mapping) and "class_name" not in stated
            if not _are_over_known(stated.get(label) if is_by_label else stated):
                raise DenseDemoError(
                    f"{label!r} is sometimes unknown, and Keras's metrics would count those samples. Put "
                    "each of its metrics into densedemo.KnownLabelsMetric(...)."
                )


def _are_over_known(config: object) -> bool:
    """Takes what Keras has serialized: nothing, a metric, its name, or a list or a tuple of those."""
    if isinstance(config, list):
        return all(map(_are_over_known, config))
    if isinstance(config, Mapping) and config["class_name"] == "__tuple__":
        return _are_over_known(config["config"]["value"])
    return not config or (
        isinstance(config, Mapping) and config["class_name"] == "KnownLabelsMetric"
    )


def known_part(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns labels `[samples, 1]` with 0 for NaN, and a float for each sample: 1 if its label is known."""
    is_unknown = tf.math.is_nan(labels)
    return tf.where(is_unknown, 0.0, labels), tf.reshape(tf.cast(~is_unknown, tf.float32), [-1])


def weighed(known: Tensor, weights: Tensor) -> Tensor:
    return known * tf.reshape(tf.cast(weights, tf.float32), [-1])
