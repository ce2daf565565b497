"""Traces a trained model, with its tables and converter, into a SavedModel of stock ops."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from densedemo.checkpoint import state, vocabularies
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.checkpoint.weights import dense_weights
from densedemo.data.names import GROUP
from densedemo.data.schema import Schema
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.engine import Engine
from densedemo.embedding.stand_in import answered_by
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.requests import Request
from densedemo.layers.interaction import stock_ops_only
from densedemo.layers.preprocessing import layers_in
from densedemo.layers.retrieval import retrieval_layer_of
from densedemo.serving import frozen, raw, trained, updates
from densedemo.serving.options import Options
from densedemo.serving.outputs import named_outputs, of_one_tower
from densedemo.serving.raw import Inputs
from densedemo.training.inputs import batches, feeding
from densedemo.training.inputs.tensors import as_batch


class ServedModel:
    """A checkpoint's model, whose lookups go to whole tables."""

    def __init__(self, engine: Engine, checkpoint: Checkpoint, options: Options) -> None:
        frozen.check_room(checkpoint)
        self.checkpoint, self.schema, self._options = (
            checkpoint,
            trained.schema_of(checkpoint),
            options,
        )
        rebuilt = trained.rebuild(
            engine.comm, checkpoint, self.schema, options.model, options.inputs
        )
        self._model, self._gives_logits = rebuilt.model, rebuilt.gives_logits or options.logits
        state.check_fits(engine, checkpoint, self._model, None, same_rows=False)
        self._weights = list(dense_weights(self._model).values())
        if self._model is options.model:
            self._dense = _saved_beside(checkpoint, self._model, self._weights)
        else:
            state.assign_arrays(checkpoint, self._model, None)
            self._dense = [weight.value for weight in self._weights]
        self.state = self.state_in(options.quantize)
        self.key_inputs = _key_inputs(self._model, self.schema, rebuilt.inputs)
        ids = dict(checkpoint.arrays("data/"))
        self.inputs = (self.schema and raw.raw_inputs(self.schema, ids)) or self.key_inputs

    def state_in(self, quantize: str | None) -> updates.ServedState:
        tables = frozen.freeze(self.checkpoint, tables_of(self._model.weights), quantize)
        version = updates.version_of(self.checkpoint, quantize)
        updatable = self._options.updatable or bool(self._options.since)
        return updates.ServedState(self._dense, tables, version, updatable)

    def outputs(
        self,
        x: Any,
        served: updates.ServedState,
        strict: bool,
        change: Callable[[Request[Table]], Request[Table]] = lambda r: r,
    ) -> dict[str, tf.Tensor]:
        """`change` gets each request before its table does."""
        (dense, held), tables = served.read(), {each.table: each for each in served.tables}

        def answer(request: Request[Table]) -> tf.Tensor:
            return tables[request.table].answer(change(request), held[request.table], strict)

        with (
            stock_ops_only(),
            answered_by(answer),
            keras.StatelessScope(list(zip(self._weights, dense, strict=True))),
        ):
            output = self._model(feeding.inputs_for(self._model, x), training=False)
        return named_outputs(
            output, self._gives_logits, self.schema.description if self.schema else None
        )

    def write(self, folder: Path) -> list[str]:
        """Returns what there is to say of the default signature."""
        keys = self._default if self.inputs is self.key_inputs else self._trace(self.key_inputs)
        signatures = {"serving_default": self._default, "keys": keys}
        signatures |= {
            name: self._trace(own, name) for name, own in _towers(self._model, self.schema).items()
        }
        if self._options.updatable:
            signatures["update"] = self.state.update_signature(self._fingerprint())
        root = tf.Module()
        root.state, root.ids = self.state.variables, list(self.inputs.variables)
        root.others = list(self._default.variables)  # such as the seeds of random layers
        root.vocabularies = [
            layer.lookup_table for layer in layers_in(self._model) if hasattr(layer, "lookup_table")
        ]
        no_gradients = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, str(folder), signatures, no_gradients)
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
        changes = frozen.changes_since(older, self.state.tables, self._options.quantize)
        changed, gone = self.state.write_update(folder, changes, since, self._fingerprint())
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

    def _fingerprint(self) -> str:
        names = sorted(self.inputs.specs), sorted(self._default.structured_outputs)
        tokens = [array.tobytes() for array in vocabularies.arrays_of(self._model).values()]
        return updates.fingerprint(self._default, [repr(names).encode(), *tokens])


def _saved_beside(
    checkpoint: Checkpoint, model: keras.Model, weights: list[Any]
) -> list[tf.Variable]:
    """New variables with the checkpoint's dense weights, for a program's model that may train on."""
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


def _key_inputs(model: keras.Model, schema: Schema | None, noted: Any) -> Inputs:
    """The model's own inputs. Bags come as `<name>`, all their keys, and `<name>_lengths`.

    `noted` has the specs of a subclassed model's inputs, where no schema gives them.
    """
    if noted is not None:
        places = keras.tree.flatten_with_path(noted)
        titles = {id(spec): _title_of(path) for path, spec in places if spec is not None}
        wanted = {titles[id(spec)]: spec for _, spec in places if spec is not None}
        for name, spec in wanted.items():
            if not isinstance(spec, tf.TensorSpec) and spec.shape.rank != 2:
                raise DenseDemoError(
                    f"the input {name!r} is ragged or sparse, and so must have two dimensions."
                )
        if len(wanted) < len(titles):
            raise DenseDemoError("two of the model's inputs would get the same name. Rename one.")

        def arrange(x: dict[str, Any]) -> Any:
            return tf.nest.map_structure(lambda s: None if s is None else x[titles[id(s)]], noted)

    elif isinstance(model, keras.Function | keras.Sequential):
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
    may_rename = noted is not None or (schema and schema.description)
    specs, names = {}, raw.input_names(wanted) if may_rename else {n: n for n in wanted}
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


def _title_of(path: tuple[Any, ...]) -> str:
    """An input is named by its keys in dicts. Otherwise it is `input`, or `input_0` and so on."""
    is_named = path and isinstance(path[0], str)
    return "_".join(map(str, path if is_named else ("input", *path)))


def _spec_of(tensor: keras.KerasTensor) -> Any:
    ragged = getattr(tensor, "ragged", False)
    kind = (
        tf.RaggedTensorSpec if ragged else tf.SparseTensorSpec if tensor.sparse else tf.TensorSpec
    )
    return kind([None, *tensor.shape[1:]], tensor.dtype)
