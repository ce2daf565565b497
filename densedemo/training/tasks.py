"""What a run learns from its labels: the model's outputs, the losses and the metrics."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches

import keras
import tensorflow as tf

from densedemo.arrays import Nest
from densedemo.checkpoint.format.retention import goal_of
from densedemo.data.batches.base import Batches
from densedemo.data.names import folded
from densedemo.data.schema import Schema
from densedemo.embedding.placeholder import answered_by
from densedemo.errors import DenseDemoError
from densedemo.layers.fusion import stock_ops_only
from densedemo.layers.retrieval import LOG_PROBABILITY, RetrievalLoss, retrieval_layer_of
from densedemo.layers.sampled_softmax import sampled_softmax_of
from densedemo.models import catalog
from densedemo.training.inputs import batches, feeding
from densedemo.training.inputs.tensors import as_batch
from densedemo.training.labels import Labels, losses_for
from densedemo.training.losses import Loss
from densedemo.training.metrics.evaluation import Evaluation

_KEEPING_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "StridedSlice")


@dataclass(frozen=True)
class Task:
    """The labels of some data that a model learns, with the loss of each."""

    losses: dict[str, Loss]
    labels: Labels
    batches: Batches

    @classmethod
    def of(cls, model: keras.Model, data: Batches, loss_weights: Mapping[str, float]) -> "Task":
        """Returns the task. A retrieval model learns the first label, and any other those that it names."""
        losses = losses_for(data.schema.labels)
        is_functional = isinstance(model, keras.Function)
        outputs = model.output if is_functional else _traced(model, data.schema).structured_outputs
        if retrieval_layer_of(model):
            losses = {next(iter(losses)): RetrievalLoss()}
        elif isinstance(outputs, Mapping) and not data.schema.holds_sequences:
            losses = {label: loss for label, loss in losses.items() if label in outputs}
        if unknown := [label for label in loss_weights if label not in losses]:
            raise DenseDemoError(
                f"--loss_weights names {unknown[0]!r}; the model learns {', '.join(losses)}."
            )
        return cls(losses, Labels(model, losses, loss_weights), data)

    def new_evaluation(self) -> Evaluation:
        """Returns an evaluation with the default metrics of each label."""
        return Evaluation(self.labels, ranked_among=self.batches.eval_group)

    def metric_names(self) -> list[str]:
        """Returns the names of an evaluation's results."""
        x, y, *_ = as_batch(self.batches.schema.no_samples(), self.batches.schema)
        return self.new_evaluation().names_for(x, y, dict.fromkeys(self.losses))

    def has_reached(self, metrics: dict[str, float], name: str, target: float) -> bool:
        """Returns whether a metric is at least as good as the target."""
        return metrics[name] <= target if goal_of(name).falls else metrics[name] >= target


def check_outputs(name: str, model: keras.Model, outputs: Nest, schema: Schema) -> None:
    """Refuses a runner's model whose outputs do not suit the labels. `name` is its `--model`."""
    if schema.holds_sequences or sampled_softmax_of(model):
        _check_next_item_model(name, model, outputs, schema)
        return
    if retrieval_layer_of(model):
        if not (isinstance(outputs, Mapping) and {"query", "item", "item_key"} <= set(outputs)):
            raise DenseDemoError(
                f"the model of {name} must give the whole dict of its InBatchSoftmax."
            )
        return
    labels = list(losses_for(schema.labels))
    by_only_label = {labels[0]: outputs} if len(labels) == 1 else {}
    named = outputs if isinstance(outputs, Mapping) else by_only_label
    names_a_label = bool(set(named) & set(labels))
    if not names_a_label and (schema.named or not named):
        given = f"gives {', '.join(named)}" if named else "its output has no name"
        raise DenseDemoError(
            f"the model of {name} must give a dict with outputs for some of the labels "
            f"{', '.join(labels)}, but {given}. spec.outputs makes one."
        )
    if schema.named:
        _check_spelling(name, list(named), labels)
    for label, output in named.items():
        is_one_number = tuple(getattr(output, "shape", (0, 0)))[1:] in ((), (1,))
        if is_one_number and names_a_label:
            continue
        if isinstance(outputs, Mapping) and label in labels:
            raise DenseDemoError(
                f"the model of {name} must give one logit a sample for {label!r}, but gives {output}."
            )
        raise DenseDemoError(
            f"the model of {name} must give one logit a sample, but gives {outputs}."
        )


def _check_next_item_model(name: str, model: keras.Model, outputs: Nest, schema: Schema) -> None:
    layer = sampled_softmax_of(model)
    if not (schema.holds_sequences and schema.key_ranges):
        raise DenseDemoError(
            f"the model of {name} has a SampledSoftmax, for which a runner needs a file from "
            "`densedemo convert sequences`."
        )
    if not (layer and isinstance(outputs, Mapping) and {"query", LOG_PROBABILITY} <= set(outputs)):
        raise DenseDemoError(
            f"on sequences, the model of {name} must give the whole dict of a SampledSoftmax."
        )
    items = range(*schema.key_ranges[0])
    if layer.table.rows and layer.table.fixed_keys != items:
        raise DenseDemoError(
            f"all rows of table {layer.table.name!r} are ranked, so it needs one for each of the "
            f"{len(items):,} items, and not {layer.table.rows:,}. Leave out --vocabulary_size."
        )


def _check_spelling(name: str, outputs: list[str], labels: list[str]) -> None:
    """Refuses an output whose name is nearly that of a label which has no output."""
    unlearnt = {folded(label): label for label in labels if label not in outputs}
    for output in outputs:
        if output not in labels and (close := get_close_matches(folded(output), unlearnt, 1, 0.8)):
            raise DenseDemoError(
                f"the model of {name} gives {output!r}, which would not be trained: the label is "
                f"{unlearnt[close[0]]!r}."
            )


def drop_final_sigmoid(name: str, model: keras.Model, schema: Schema) -> None:
    """Takes the sigmoid off a model's last layer, and refuses a model that ends in any other.

    Keras trains such a model rightly, but metrics and scores would apply a second sigmoid.
    """
    if name in catalog.built_in() or not _ends_in_sigmoid(model, schema):
        return
    last = model.layers[-1] if isinstance(model, keras.Function | keras.Sequential) else None
    if (
        last
        and getattr(last, "activation", None) is keras.activations.sigmoid
        and len(model.outputs) == 1
    ):
        last.activation = keras.activations.linear
    if _ends_in_sigmoid(model, schema):
        raise DenseDemoError(
            f"the model of {name} must give a logit, but ends in a sigmoid. Take that off: its "
            "checkpoints stay valid, and probabilities are computed for you."
        )


def _ends_in_sigmoid(model: keras.Model, schema: Schema) -> bool:
    """Returns whether a sigmoid gives the output for some binary label."""
    function = _traced(model, schema)
    labels = schema.labels
    outputs = tf.nest.pack_sequence_as(function.structured_outputs, function.outputs)
    named = outputs if isinstance(outputs, Mapping) else {labels[0].name if labels else "": outputs}
    for name in set(named) - {label.name for label in labels if label.is_real}:
        op = named[name].op
        while op.type in _KEEPING_VALUES:
            op = op.inputs[0].op
        if op.type == "Sigmoid":
            return True
    return False


def _traced(model: keras.Model, schema: Schema) -> tf.types.experimental.ConcreteFunction:
    """Traces the model on the data's inputs, without looking anything up."""

    def forward(x: Nest) -> Nest:
        return model(feeding.inputs_for(model, x), training=False)

    specs = batches.spec_of(as_batch(schema.no_samples(), schema)[0])
    with answered_by(feeding.zeros_for), stock_ops_only():
        return tf.function(forward, autograph=False).get_concrete_function(specs)
