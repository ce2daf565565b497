"""Traces a trained model, with its tables and converter, into a SavedModel of stock ops."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from densedemo.checkpoint import state
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.checkpoint.weights import dense_weights
from densedemo.data.schema import Schema
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.engines.base import Engine
from densedemo.embedding.request import Request
from densedemo.embedding.stand_in import answered_by
from densedemo.embedding.step.preprocessing import layers_in
from densedemo.features.names import GROUP
from densedemo.layers.interaction import stock_ops_only
from densedemo.layers.retrieval import retrieval_layer_of
from densedemo.serving import frozen, raw, trained, updates
from densedemo.serving.options import Options
from densedemo.serving.outputs import named_outputs, of_one_tower
from densedemo.serving.raw import Inputs
from densedemo.training.inputs import batches, feeding
from densedemo.training.inputs.reader import as_batch


class ServedModel:
    """A checkpoint's model, whose lookups go to whole tables."""

    def __init__(self, engine: Engine, checkpoint: Checkpoint, options: Options) -> None:
        frozen.check_room(checkpoint)
        self.checkpoint, self.schema, self._options = (
            checkpoint,
            trained.schema_of(checkpoint),
            options,
        )
        rebuilt = trained.rebuild(engine.comm, checkpoint, self.schema, options.function)
        self._model, self._gives_logits = rebuilt.model, rebuilt.gives_logits or options.logits
        state.check_fits(engine, checkpoint, self._model, None, same_rows=False)
        state.assign_arrays(checkpoint, self._model, None)
        self.state, self.key_inputs = (
            self.state_in(options.quantize),
            _key_inputs(self._model, self.schema),
        )
        ids = dict(checkpoint.arrays("data/"))
        self.inputs = (self.schema and raw.raw_inputs(self.schema, ids)) or self.key_inputs

    def state_in(self, quantize: str | None) -> updates.ServedState:
        initializers = state.initializers_in(self.checkpoint.manifest)
        tables = [
            frozen.FrozenTable(self.checkpoint, table, initializers[table.name], quantize)
            for table in tables_of(self._model.weights)
        ]
        weights = list(dense_weights(self._model).values())
        return updates.ServedState(weights, tables, updates.version_of(self.checkpoint, quantize))

    def outputs(
        self,
        x: Any,
        served: updates.ServedState,
        strict: bool,
        change: Callable[[Request], Request] = lambda r: r,
    ) -> dict[str, tf.Tensor]:
        """`change` gets each request before its table does."""
        (_, dense, held), tables = served.read(), {each.table: each for each in served.tables}

        def answer(request: Request) -> tf.Tensor:
            return tables[request.table].answer(change(request), held[request.table], strict)

        with (
            stock_ops_only(),
            answered_by(answer),
            keras.StatelessScope(list(zip(served.weights, dense, strict=True))),
        ):
            output = self._model(feeding.inputs_for(self._model, x), training=False)
        return named_outputs(
            output, self._gives_logits, self.schema.description if self.schema else None
        )

    def write(self, folder: Path) -> list[str]:
        """Returns what there is to say of the default signature."""
        signatures = {"serving_default": self._default, "keys": self._trace(self.key_inputs)}
        signatures |= {
            name: self._trace(own, name) for name, own in _towers(self._model, self.schema).items()
        }
        signatures["update"] = self.state.update_signature(self._fingerprint())
        root = tf.Module()
        root.dense = [variable.value for variable in self._model.variables]
        root.state, root.ids = self.state.variables, list(self.inputs.variables)
        root.vocabularies = [layer.lookup_table for layer in self._lookup_layers()]
        tf.saved_model.save(root, str(folder), signatures)
        outputs = dict(sorted(self._default.structured_outputs.items()))
        sides = {"Inputs": self.inputs.specs, "Outputs": outputs}
        return [
            *(
                f"{side}: " + ", ".join(f"{n} ({t.dtype.name})" for n, t in own.items())
                for side, own in sides.items()
            ),
            *(
                f"The input {name} is the column {column!r}."
                for name, column in self.inputs.columns.items()
            ),
        ]

    def write_update(self, folder: Path, older: Checkpoint) -> list[str]:
        since = updates.version_of(older, self._options.quantize)
        changed, gone = self.state.write_update(folder, older, since, self._fingerprint())
        return [
            f"It updates the model of {since}: {changed:,} rows are new or changed, and {gone:,} are gone."
        ]

    @cached_property
    def _default(self) -> Any:
        return self._trace(self.inputs)

    def _trace(self, inputs: Inputs, only: str | None = None) -> Any:
        def serve(columns: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            outputs = self.outputs(inputs.prepare(columns), self.state, inputs.strict)
            return {only: outputs[only]} if only else outputs

        return tf.function(serve, autograph=False).get_concrete_function(inputs.specs)

    def _lookup_layers(self) -> list[Any]:
        return [layer for layer in layers_in(self._model) if hasattr(layer, "lookup_table")]

    def _fingerprint(self) -> str:
        vocabularies = [list(map(str, layer.get_vocabulary())) for layer in self._lookup_layers()]
        names = sorted(self.inputs.specs), sorted(self._default.structured_outputs)
        return updates.fingerprint(self._default, (vocabularies, names))


def _towers(model: keras.Model, schema: Schema | None) -> dict[str, Inputs]:
    """For a retrieval model on named features: the raw inputs of the query alone, and of the item."""
    layer, named = retrieval_layer_of(model), schema.description if schema else None
    if not (
        layer
        and layer.item_features
        and schema
        and named
        and schema.source.get("kind") == "described"
    ):
        return {}

    def alone(names: Collection[str]) -> Inputs:
        own = raw.described_inputs(named.only(names))
        return Inputs(own.specs, lambda columns: of_one_tower(own.prepare(columns), named))

    return {
        "query": alone(set(named.meanings()) - set(layer.item_features)),
        "item": alone(layer.item_features),
    }


def _key_inputs(model: keras.Model, schema: Schema | None) -> Inputs:
    """The model's own inputs. Bags come as `<name>`, all their keys, and `<name>_lengths`."""
    if isinstance(model, keras.Function | keras.Sequential):
        paths = dict(zip(map(id, model.inputs), (t.name for t in model.inputs), strict=True))
        given = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        paths |= {id(t): name for name, t in given.items()} if isinstance(given, Mapping) else {}
        wanted = {paths[id(t)]: _spec_of(t) for t in model.inputs}

        def arrange(x: dict[str, Any]) -> Any:
            return keras.tree.map_structure(lambda t: x[paths[id(t)]], given)

    else:
        assert schema  # or it could not have been built
        wanted, arrange = batches.spec_of(as_batch(schema.no_samples(), schema)[0]), dict  # type: ignore[assignment]
        wanted.pop(GROUP, None)
    specs, names = (
        {},
        raw.input_names(wanted) if schema and schema.description else {n: n for n in wanted},
    )
    for name, spec in zip(names.values(), wanted.values(), strict=True):
        dense = isinstance(spec, tf.TensorSpec)
        specs[name] = tf.TensorSpec(spec.shape if dense else [None], spec.dtype, name)
        if not dense:
            specs[f"{name}_lengths"] = tf.TensorSpec([None], tf.int64, f"{name}_lengths")

    def column(name: str, columns: Mapping[str, tf.Tensor]) -> Any:
        if isinstance(wanted[name], tf.TensorSpec):
            return columns[names[name]]
        bags = tf.RaggedTensor.from_row_lengths(
            columns[names[name]], columns[f"{names[name]}_lengths"]
        )
        return bags.to_sparse() if isinstance(wanted[name], tf.SparseTensorSpec) else bags

    return Inputs(specs, lambda columns: arrange({name: column(name, columns) for name in wanted}))


def _spec_of(tensor: keras.KerasTensor) -> Any:
    ragged = getattr(tensor, "ragged", False)
    kind = (
        tf.RaggedTensorSpec if ragged else tf.SparseTensorSpec if tensor.sparse else tf.TensorSpec
    )
    return kind([None, *tensor.shape[1:]], tensor.dtype)
