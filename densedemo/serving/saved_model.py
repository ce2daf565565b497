"""Traces a trained model, with its tables and converter, into a SavedModel of stock ops."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from densedemo import console
from densedemo.checkpoint import state
from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.data.schema import Schema
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.engines.base import Engine
from densedemo.embedding.stand_in import answered_by
from densedemo.embedding.step.preprocessing import layers_in
from densedemo.features.names import GROUP
from densedemo.layers.interaction import stock_ops_only
from densedemo.layers.retrieval import retrieval_layer_of
from densedemo.serving import frozen, raw, trained
from densedemo.serving.outputs import named_outputs, of_one_tower
from densedemo.serving.raw import Inputs
from densedemo.training.inputs import batches, feeding
from densedemo.training.inputs.reader import as_batch


def write(
    engine: Engine, checkpoint: Checkpoint, function: str | None, logits: bool, folder: Path
) -> dict[str, Any]:
    """Returns the inputs and outputs of the default signature."""
    frozen.check_room(checkpoint)
    schema = trained.schema_of(checkpoint)
    rebuilt = trained.rebuild(engine.comm, checkpoint, schema, function)
    model = rebuilt.model
    state.check_fits(engine, checkpoint, model, None, same_rows=False)
    state.assign_arrays(checkpoint, model, None)
    found, initializers = tables_of(model.weights), state.initializers_in(checkpoint.manifest)
    tables = {t: frozen.FrozenTable(checkpoint, t, initializers[t.name]) for t in found}
    keys = _key_inputs(model, schema)
    main = (schema and raw.raw_inputs(schema, dict(checkpoint.arrays("data/")))) or keys

    def trace(inputs: Inputs, only: str | None = None) -> Any:
        def serve(columns: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            x = feeding.inputs_for(model, inputs.prepare(columns))
            with stock_ops_only(), answered_by(lambda r: tables[r.table].answer(r, inputs.strict)):
                output = model(x, training=False)
            outputs = named_outputs(
                output, rebuilt.gives_logits or logits, schema.description if schema else None
            )
            return {only: outputs[only]} if only else outputs

        return tf.function(serve, autograph=False).get_concrete_function(inputs.specs)

    signatures = {"serving_default": trace(main), "keys": trace(keys)}
    signatures |= {name: trace(inputs, name) for name, inputs in _towers(model, schema).items()}
    root = tf.Module()
    root.dense = [variable.value for variable in model.variables]
    root.rows = [variable for table in tables.values() for variable in table.variables]
    root.ids = list(main.variables)
    root.vocabularies = [
        layer.lookup_table for layer in layers_in(model) if hasattr(layer, "lookup_table")
    ]
    tf.saved_model.save(root, str(folder), signatures)
    for name, column in main.columns.items():
        console.info(f"The input {name} is the column {column!r}.")
    return {"inputs": main.specs, "outputs": signatures["keys"].structured_outputs}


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
