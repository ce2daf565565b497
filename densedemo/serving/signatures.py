"""The inputs of an exported model's signatures: a log's raw values, or the model's own keys."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import keras
import tensorflow as tf

from densedemo.arrays import Array, Nest, Tensor
from densedemo.data.features import (
    Bucketized,
    Feature,
    Input,
    ItemWeights,
    Number,
    Renumbered,
)
from densedemo.data.names import GROUP, identifier
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError
from densedemo.layers.retrieval import retrieval_layer_of
from densedemo.serving import examples, preprocessing
from densedemo.serving.outputs import with_blank_inputs
from densedemo.serving.preprocessing import Spread
from densedemo.training.inputs import batches
from densedemo.training.inputs.tensors import as_batch

Columns = Mapping[str, Tensor]


@dataclass(frozen=True)
class Inputs:
    """The inputs of one signature.

    Attributes:
        prepare: turns a request into what the model takes.
        request_for: does the reverse for a batch of a data file, where it can.
        only: the one output that it gives, unless it gives all.
        is_strict: whether a key outside a fixed table is an error, and not an unknown id.
        ragged: the inputs that have all samples' keys in a row, and so no entry for each sample.
        lists: the inputs whose texts are lists.
        renamed: the log's column for each input that could not keep its name.
    """

    specs: dict[str, tf.TensorSpec]
    prepare: Callable[[Columns], Nest]
    request_for: Callable[[Columns], Columns | None] = lambda _: None
    only: str | None = None
    is_strict: bool = True
    ragged: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)


class RawValues:
    """A vector of raw values for each column, for a schema that was converted.

    Attributes:
        ids: the arrays that `Renumbered` features name. An id that they lack becomes the key -1, which
            reads an initial value.
        known_ids: the sorted ones as variables, which must be saved with the model.
        names: the signature's name for each of the schema's `read_inputs`.
    """

    def __init__(self, schema: Schema, ids: Mapping[str, Array]) -> None:
        self.schema, self.ids, self.names = schema, ids, _signature_names(schema)
        numbered = (f.rule.array for f in schema.features if isinstance(f.rule, Renumbered))
        self.known_ids = {name: tf.Variable(ids[name], trainable=False) for name in numbered}
        self.specs = {
            name: tf.TensorSpec(_raw_shape(item), _raw_type(item), name)
            for item in schema.read_inputs
            for name in [self.names[item.name]]
        }

    def cells(self, request: Columns) -> dict[str, Tensor]:
        """Returns a request's values under the names that the schema has for them."""
        return {item.name: request[self.names[item.name]] for item in self.schema.read_inputs}

    def batch(self, cells: Columns, spread: Spread = lambda _, values: values) -> dict[str, Tensor]:
        """Returns what the model takes."""
        if self.schema.holds_sequences:
            return preprocessing.sequence_inputs(self.schema, cells, self.known_ids)
        if self.schema.named:
            return preprocessing.named_inputs(self.schema, cells, spread)
        return preprocessing.inputs_by_place(self.schema, cells, self.known_ids, spread)

    def inputs(self) -> Inputs:
        """Returns the inputs of `serving_default`."""
        schema, names = self.schema, self.names
        titles = {names[item.name]: schema.title_of(item) for item in schema.read_inputs}
        lists: list[Input] = [*(f for f in schema.read_features if f.is_list), *schema.item_weights]
        lists += schema.item_times
        return Inputs(
            self.specs,
            lambda request: self.batch(self.cells(request)),
            is_strict=not self.ids,
            lists=tuple(names[item.name] for item in lists),
            renamed={name: title for name, title in titles.items() if name != title},
        )


def all_inputs(
    model: keras.Model, schema: Schema | None, raw: RawValues | None, noted: Nest
) -> dict[str, Inputs]:
    """Returns the inputs of each signature that takes samples. `noted` is as for `key_inputs`."""
    keys = key_inputs(model, schema, noted)
    inputs = {"serving_default": raw.inputs() if raw else keys, "keys": keys}
    if keys.ragged:
        inputs["padded_keys"] = key_inputs(model, schema, noted, padded=True)
    if raw:
        inputs["examples"] = Inputs(
            {"examples": tf.TensorSpec([None], tf.string, "examples")},
            lambda request: raw.batch(examples.cells_of(raw.schema, request["examples"])),
            is_strict=not raw.ids,
        )
        inputs |= _tower_inputs(model, raw.schema)
    return inputs


def _tower_inputs(model: keras.Model, schema: Schema) -> dict[str, Inputs]:
    """Returns the raw inputs of a two-tower model's signatures "query" and "item". Others have none.

    Features that go by place reach the model in one array, so one tower cannot be given its own alone.
    """
    layer = retrieval_layer_of(model)
    if not (layer and layer.item_features and schema.named):
        return {}

    def of_tower(output: str, names: Collection[str]) -> Inputs:
        tower = RawValues(schema.only(names), {}).inputs()
        return replace(
            tower,
            prepare=lambda given: with_blank_inputs(tower.prepare(given), schema),
            only=output,
        )

    of_query = {item.name for item in schema.inputs} - set(layer.item_features)
    return {"query": of_tower("query", of_query), "item": of_tower("item", layer.item_features)}


def key_inputs(
    model: keras.Model, schema: Schema | None, noted: Nest, padded: bool = False
) -> Inputs:
    """Returns the model's own inputs. A list comes as `<name>` and `<name>_lengths`.

    The first has the keys of all samples in a row, or if it is `padded`, a row for each sample.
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
        specs[name] = tf.TensorSpec(
            spec.shape if is_dense else [None] * (1 + padded), spec.dtype, name
        )
        if not is_dense:
            specs[f"{name}_lengths"] = tf.TensorSpec([None], tf.int64, f"{name}_lengths")

    def column(name: str, request: Columns) -> Tensor:
        values = request[names[name]]
        if isinstance(wanted[name], tf.TensorSpec):
            return values
        lengths = request[f"{names[name]}_lengths"]
        bags = (
            _unpadded(name, values, lengths)
            if padded
            else tf.RaggedTensor.from_row_lengths(values, lengths)
        )
        return bags.to_sparse() if isinstance(wanted[name], tf.SparseTensorSpec) else bags

    def request_for(x: Columns) -> Columns | None:
        x, request = {identifier(name): x[name] for name in x} | dict(x), {}
        if not wanted.keys() <= x.keys():
            return None
        for name, values in ((names[name], x[name]) for name in wanted):
            request[name] = values
            if isinstance(values, tf.RaggedTensor):
                request[f"{name}_lengths"] = values.row_lengths()
                request[name] = values.to_tensor() if padded else values.values
        if request.keys() != specs.keys():
            return None
        return {name: tf.cast(request[name], specs[name].dtype) for name in specs}

    return Inputs(
        specs,
        lambda request: arrange({name: column(name, request) for name in wanted}),
        request_for,
        ragged=tuple(
            names[n] for n in wanted if not (padded or isinstance(wanted[n], tf.TensorSpec))
        ),
    )


def _unpadded(name: str, values: Tensor, lengths: Tensor) -> tf.RaggedTensor:
    fit = (lengths >= 0) & (lengths <= tf.shape(values, tf.int64)[1])
    with preprocessing.requiring(
        fit, f"the lengths of {name} must be from 0 to the width of its rows"
    ):
        return tf.RaggedTensor.from_tensor(values, tf.identity(lengths))


def _raw_shape(item: Input) -> list[int | None]:
    return [None, item.length] if isinstance(item, Number) and item.length else [None]


def _raw_type(item: Input) -> tf.DType:
    if isinstance(item, ItemWeights):  # They come as their list does.
        return tf.string
    if not isinstance(item, Feature) or isinstance(item.rule, Bucketized):
        return tf.float32
    return tf.int64 if item.takes_integers else tf.string


def _signature_names(schema: Schema) -> dict[str, str]:
    """Returns the signature's name for each feature and number.

    A user's name stays if it can. Features that go by place are called after their columns, and one
    column may serve several of them.
    """
    if schema.named:
        items: list[Input] = [*schema.numbers, *schema.read_features, *schema.item_weights]
        items += schema.item_times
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
