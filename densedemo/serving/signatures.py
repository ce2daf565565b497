"""The inputs of an exported model's signatures: a log's raw values, or the model's own keys."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import keras
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.data.features import (
    Bucketized,
    Feature,
    Hashed,
    Hexadecimal,
    Input,
    ItemWeights,
    Number,
    Renumbered,
)
from densedemo.data.names import GROUP, identifier
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError
from densedemo.layers.retrieval import retrieval_layer_of
from densedemo.serving import preprocessing
from densedemo.serving.outputs import with_blank_inputs
from densedemo.training.inputs import batches
from densedemo.training.inputs.tensors import as_batch

Columns = Mapping[str, Tensor]


@dataclass(frozen=True)
class Inputs:
    """The inputs of one signature.

    Attributes:
        prepare: turns a request into what the model takes.
        known_ids: the variables in which `prepare` looks ids up, which must be saved with the model.
            With them, a key outside a fixed table stands for an unknown id, and is no error.
        renamed: the log's column for each input that could not keep its name.
    """

    specs: dict[str, tf.TensorSpec]
    prepare: Callable[[Columns], Nest]
    known_ids: tuple[tf.Variable, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)


def raw_inputs(schema: Schema, raw_ids: Mapping[str, Array]) -> Inputs:
    """Returns inputs that take a vector of raw values for each column, for a schema that was converted.

    `raw_ids` has the arrays that `Renumbered` features name. An id that they lack becomes the key -1,
    which reads an initial value.
    """
    names = _signature_names(schema)
    known_ids = {name: tf.Variable(ids, trainable=False) for name, ids in raw_ids.items()}

    def prepare(request: Columns) -> dict[str, Tensor]:
        cells = {item.name: request[names[item.name]] for item in schema.read_inputs}
        if schema.named:
            return preprocessing.named_inputs(schema, cells)

        def keys_of(feature: Feature) -> Tensor:
            return preprocessing.keys_of(
                feature, cells[feature.name], schema.list_separator, known_ids
            )

        x = {feature.name: keys_of(feature) for feature in schema.list_features}
        x["keys"] = _packed_keys(schema, cells, keys_of)
        if schema.numbers:
            x["floats"] = preprocessing.floats_of([cells[number.name] for number in schema.numbers])
        return x

    specs = {
        names[item.name]: tf.TensorSpec(_raw_shape(item), _raw_type(item), names[item.name])
        for item in schema.read_inputs
    }
    titles = {names[item.name]: schema.title_of(item) for item in schema.read_inputs}
    renamed = {name: title for name, title in titles.items() if name != title}
    return Inputs(specs, prepare, tuple(known_ids.values()), renamed)


def tower_inputs(model: keras.Model, schema: Schema) -> dict[str, Inputs]:
    """Returns the raw inputs of a two-tower model's signatures "query" and "item". Others have none.

    Features that go by place reach the model in one array, so one tower cannot be given its own alone.
    """
    layer = retrieval_layer_of(model)
    if not (layer and layer.item_features and schema.named and schema.is_converted):
        return {}

    def of_tower(names: Collection[str]) -> Inputs:
        tower = raw_inputs(schema.only(names), {})
        return Inputs(
            tower.specs, lambda request: with_blank_inputs(tower.prepare(request), schema)
        )

    of_query = {item.name for item in schema.inputs} - set(layer.item_features)
    return {"query": of_tower(of_query), "item": of_tower(layer.item_features)}


def key_inputs(model: keras.Model, schema: Schema | None, noted: Nest) -> Inputs:
    """Returns the model's own inputs. A list comes as `<name>`, all its keys, and `<name>_lengths`.

    `noted` has the specs of a subclassed model's inputs, where no schema gives them.
    """
    if noted is not None:
        wanted, arrange = _noted_inputs(noted)
    elif isinstance(model, keras.Function | keras.Sequential):
        wanted, arrange = _functional_inputs(model)
    else:
        assert schema  # or the model could not have been built
        wanted, arrange = batches.spec_of(as_batch(schema.no_samples(), schema)[0]), dict
        wanted.pop(GROUP, None)
    # Names from a log or a batch may be any text. Those that a program gave Keras stay as they are.
    is_any_text = noted is not None or (schema and schema.named)
    names = _identifiers(wanted) if is_any_text else {name: name for name in wanted}
    specs = {}
    for name, spec in zip(names.values(), wanted.values(), strict=True):
        is_dense = isinstance(spec, tf.TensorSpec)
        specs[name] = tf.TensorSpec(spec.shape if is_dense else [None], spec.dtype, name)
        if not is_dense:
            specs[f"{name}_lengths"] = tf.TensorSpec([None], tf.int64, f"{name}_lengths")

    def column(name: str, request: Columns) -> Tensor:
        values = request[names[name]]
        if isinstance(wanted[name], tf.TensorSpec):
            return values
        bags = tf.RaggedTensor.from_row_lengths(values, request[f"{names[name]}_lengths"])
        return bags.to_sparse() if isinstance(wanted[name], tf.SparseTensorSpec) else bags

    return Inputs(specs, lambda request: arrange({name: column(name, request) for name in wanted}))


def _packed_keys(schema: Schema, cells: Columns, keys_of: Callable[[Feature], Tensor]) -> Tensor:
    """Returns the keys of features that go by place, as `[samples, slots, 1]`."""
    singles, rule = schema.single_features, schema.features[0].rule
    if isinstance(rule, Hexadecimal):  # all of Criteo's columns at once, which takes far fewer ops
        ids = tf.stack([cells[feature.name] for feature in singles], axis=1)
        return preprocessing.hexadecimal_keys(ids, rule)[:, :, tf.newaxis]
    if isinstance(rule, Hashed):
        # This op is in the fingerprint of models that are being served, so it is traced even if unused.
        samples = tf.shape(cells[schema.features[0].name])[0]
        if not singles:
            return tf.zeros([samples, 0, 1], tf.int64)
    return tf.stack(list(map(keys_of, singles)), axis=1)[:, :, tf.newaxis]


def _raw_shape(item: Input) -> list[int | None]:
    return [None, item.length] if isinstance(item, Number) and item.length else [None]


def _raw_type(item: Input) -> tf.DType:
    if isinstance(item, ItemWeights):  # They come as their list does.
        return tf.string
    if not isinstance(item, Feature) or isinstance(item.rule, Bucketized):
        return tf.float32
    return tf.int64 if isinstance(item.rule, Renumbered) else tf.string


def _signature_names(schema: Schema) -> dict[str, str]:
    """Returns the signature's name for each feature and number.

    A user's name stays if it can. Features that go by place are called after their columns, and one
    column may serve several of them.
    """
    if schema.named:
        items: list[Input] = [*schema.numbers, *schema.read_features, *schema.item_weights]
        return _identifiers([item.name for item in items])
    taken: set[str] = set()
    return {item.name: _new_identifier(schema.title_of(item), taken) for item in schema.inputs}


def _identifiers(names: Collection[str]) -> dict[str, str]:
    """Returns a distinct identifier for each name. A name that is one already stays."""
    taken = {name for name in names if name == identifier(name)}
    identifiers = {}
    for name in names:
        legible = name if re.search("[A-Za-z0-9]", name) else identifier(name)
        identifiers[name] = name if name == identifier(name) else _new_identifier(legible, taken)
    return identifiers


def _new_identifier(column: str, taken: set[str]) -> str:
    """Returns an ASCII identifier that resembles the column's name, and adds it to those taken."""
    base = re.sub(r"[^A-Za-z0-9]+", "_", column).strip("_")
    base = base if base[:1].isalpha() else f"column_{base}".rstrip("_")
    name, number = base, 1
    while name in taken:
        number += 1
        name = f"{base}_{number}"
    taken.add(name)
    return name


def _noted_inputs(noted: Nest) -> tuple[dict[str, tf.TypeSpec], Callable[[Columns], Nest]]:
    """Returns a nest's specs by name, and a function that puts tensors of these names in their places."""
    places = [
        (path, spec) for path, spec in keras.tree.flatten_with_path(noted) if spec is not None
    ]
    titles = {id(spec): _title_of(path) for path, spec in places}
    wanted = {titles[id(spec)]: spec for _, spec in places}
    for name, spec in wanted.items():
        if not isinstance(spec, tf.TensorSpec) and spec.shape.rank != 2:
            raise DenseDemoError(
                f"the input {name!r} is ragged or sparse, and so must have two dimensions."
            )
    if len(wanted) < len(titles):
        raise DenseDemoError("two of the model's inputs would get the same name. Rename one.")

    def arrange(x: Columns) -> Nest:
        return tf.nest.map_structure(lambda s: None if s is None else x[titles[id(s)]], noted)

    return wanted, arrange


def _functional_inputs(
    model: keras.Model,
) -> tuple[dict[str, tf.TypeSpec], Callable[[Columns], Nest]]:
    """Returns the same as `_noted_inputs`, for a functional or sequential model."""
    names = {id(tensor): tensor.name for tensor in model.inputs}
    given = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    if isinstance(given, Mapping):
        names |= {id(tensor): name for name, tensor in given.items()}
    wanted = {names[id(tensor)]: _spec_of(tensor) for tensor in model.inputs}
    return wanted, lambda x: keras.tree.map_structure(lambda tensor: x[names[id(tensor)]], given)


def _title_of(path: tuple[str | int, ...]) -> str:
    """Returns an input's name: its keys in dicts, or else `input`, `input_0` and so on."""
    is_named = path and isinstance(path[0], str)
    return "_".join(map(str, path if is_named else ("input", *path)))


def _spec_of(tensor: keras.KerasTensor) -> tf.TypeSpec:
    shape = [None, *tensor.shape[1:]]
    if getattr(tensor, "ragged", False):
        return tf.RaggedTensorSpec(shape, tensor.dtype)
    return (tf.SparseTensorSpec if tensor.sparse else tf.TensorSpec)(shape, tensor.dtype)
