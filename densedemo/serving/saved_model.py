"""Traces a trained model, with its tables and converter, into a SavedModel of stock ops."""

from collections.abc import Callable, Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.checkpoint import provenance, restoring, vocabularies
from densedemo.checkpoint.contents import dense_weights
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.engine import Engine
from densedemo.embedding.placeholder import answered_by
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.requests import Request
from densedemo.layers.fusion import stock_ops_only
from densedemo.layers.preprocessing import layers_in
from densedemo.serving import frozen, signatures, trained, updates
from densedemo.serving.options import Options
from densedemo.serving.outputs import named_outputs
from densedemo.serving.signatures import Inputs
from densedemo.training.inputs import feeding


class ServedModel:
    """A checkpoint's model, whose lookups go to whole tables.

    Attributes:
        inputs: those of the default signature, which takes raw values if the data was converted.
        key_inputs: those of the signature `keys`.
    """

    def __init__(self, engine: Engine, checkpoint: Checkpoint, options: Options) -> None:
        frozen.check_room(checkpoint)
        self.checkpoint = checkpoint
        self.schema = provenance.schema_of(checkpoint)
        self._options = options
        rebuilt = trained.rebuild(
            engine.comm, checkpoint, self.schema, options.model, options.inputs
        )
        self._model = rebuilt.model
        self._gives_logits = rebuilt.gives_logits or options.logits
        restoring.check_fits(engine, checkpoint, self._model, None, same_rows=False)
        self._weights = list(dense_weights(self._model).values())
        if self._model is options.model:
            self._dense = _saved_beside(checkpoint, self._model, self._weights)
        else:
            restoring.assign_arrays(checkpoint, self._model, None)
            self._dense = [weight.value for weight in self._weights]
        self.state = self.state_in(options.quantize)
        self.key_inputs = self.inputs = signatures.key_inputs(
            self._model, self.schema, rebuilt.inputs
        )
        if self.schema and self.schema.is_converted:
            self.inputs = signatures.raw_inputs(self.schema, dict(checkpoint.arrays("data/")))
        self._default = self._trace(self.inputs)

    def state_in(self, quantize: str | None) -> updates.ServedState:
        """Returns the dense weights and the tables, with the rows stored as `quantize` says."""
        tables = tables_of(self._model.weights)
        updatable = self._options.updatable or bool(self._options.since)
        return updates.ServedState(self.checkpoint, self._dense, tables, quantize, updatable)

    def outputs(
        self,
        x: Nest,
        served: updates.ServedState,
        strict: bool,
        change: Callable[[Request[Table]], Request[Table]] = lambda r: r,
    ) -> dict[str, Tensor]:
        """Runs the model on this state. `change` gets each request before its table does.

        With `strict`, a key outside a fixed table is an error.
        """
        dense, held, _ = served.read()
        tables = {frozen_table.table: frozen_table for frozen_table in served.tables}

        def answer(request: Request[Table]) -> Tensor:
            return tables[request.table].answer(change(request), held[request.table], strict)

        with (
            stock_ops_only(),
            answered_by(answer),
            keras.StatelessScope(list(zip(self._weights, dense, strict=True))),
        ):
            output = self._model(feeding.inputs_for(self._model, x), training=False)
        return named_outputs(output, self._gives_logits, self.schema)

    def write(self, folder: Path) -> list[str]:
        """Writes the SavedModel, and returns lines that describe its default signature."""
        keys = self._default if self.inputs is self.key_inputs else self._trace(self.key_inputs)
        functions = {"serving_default": self._default, "keys": keys}
        towers = signatures.tower_inputs(self._model, self.schema) if self.schema else {}
        functions |= {name: self._trace(inputs, only=name) for name, inputs in towers.items()}
        if self._options.updatable:
            functions["update"] = self.state.update_signature(self.fingerprint())
        root = tf.Module()
        root.state = self.state.variables
        root.ids = list(self.inputs.known_ids)
        root.others = list(self._default.variables)  # such as the seeds of random layers
        root.vocabularies = [
            layer.lookup_table for layer in layers_in(self._model) if hasattr(layer, "lookup_table")
        ]
        no_gradients = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, str(folder), functions, no_gradients)
        outputs = dict(sorted(self._default.structured_outputs.items()))
        lines = [f"Inputs: {_with_types(self.inputs.specs)}", f"Outputs: {_with_types(outputs)}"]
        renamed = self.inputs.renamed.items()
        return lines + [f"The input {name} is the column {column!r}." for name, column in renamed]

    def fingerprint(self) -> str:
        """Returns a digest of all in the model that no update can change."""
        names = sorted(self.inputs.specs), sorted(self._default.structured_outputs)
        tokens = [array.tobytes() for array in vocabularies.arrays_of(self._model).values()]
        return updates.fingerprint(self._default, [repr(names).encode(), *tokens])

    def _trace(
        self, inputs: Inputs, only: str | None = None
    ) -> tf.types.experimental.ConcreteFunction:
        """Returns a signature with these inputs, and with all outputs or `only` one."""

        def serve(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
            outputs = self.outputs(inputs.prepare(columns), self.state, strict=not inputs.known_ids)
            return {only: outputs[only]} if only else outputs

        return tf.function(serve, autograph=False).get_concrete_function(inputs.specs)


def _saved_beside(
    checkpoint: Checkpoint, model: keras.Model, weights: list[keras.Variable]
) -> list[tf.Variable]:
    """Returns new variables with the checkpoint's dense weights, so that a program's model keeps its own."""
    arrays = (array for _, array in checkpoint.arrays("weights/"))
    saved = {id(weight): array for weight, array in zip(weights, arrays, strict=True)}
    for layer in layers_in(model):
        is_copied = isinstance(layer, keras.layers.Normalization)  # it computes with copies
        if is_copied and not all(np.array_equal(w.numpy(), saved[id(w)]) for w in layer.weights):
            raise DenseDemoError(
                f"layer {layer.name!r} is adapted otherwise than in {checkpoint.path}. Restore that "
                "checkpoint into the model first."
            )
    return [tf.Variable(tf.cast(saved[id(w)], w.value.dtype), False) for w in weights]


def _with_types(tensors: Mapping[str, tf.TensorSpec]) -> str:
    return ", ".join(f"{name} ({tensor.dtype.name})" for name, tensor in tensors.items())
