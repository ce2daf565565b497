"""What a model function is told: the shape of the data, and the model's flags."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import densedemo
from densedemo import limits
from densedemo.arrays import Nest, Tensor
from densedemo.data.features import DEFAULT_LABEL, Feature, Label, Statistics
from densedemo.data.names import identifier
from densedemo.data.schema import Schema, positional_schema
from densedemo.embedding.table import LIFETIME_OPTIONS, Packed, Table
from densedemo.errors import DenseDemoError
from densedemo.models import catalog
from densedemo.models.vectors import SINGLES, Vectors, list_entries, side_by_side

_INIT_SCALE = 0.05


@dataclass(frozen=True)
class ModelSpec:
    """The argument of a model function, which returns a Keras model with one logit a sample,
    or with a dict of them by label. A real label takes its value in place of a logit.

    Attributes:
        slots, nnz, lists, floats, key_ranges: as in the data file. Lists follow the slots in
            `key_ranges`, which is None if the file states none.
        flags: the command-line flags of all models, by name.
        features, labels: each has a `name`. A feature also has `table`, `is_list` and `is_cross`. Data
            that goes by place has the names `slot_<i>`, `list_<i>` and `label`.
        schema: that of the data. A spec that is made from a shape alone has none.
        statistics: the mean and the standard deviation of each named number or vector, in the training data.

    Example:
        spec = data.spec  # of a Reader
        inputs = spec.inputs()
        hidden = spec.embed(inputs, width=16).joined()
        model = keras.Model(inputs, spec.outputs(keras.layers.Dense(64, "relu")(hidden)))
    """

    slots: int
    nnz: int
    lists: int = 0
    floats: int = 0
    key_ranges: tuple[tuple[int, int], ...] | None = None
    flags: Any = field(default_factory=lambda: catalog.all_flags()())
    schema: Schema | None = None
    statistics: Statistics = field(default_factory=dict)
    _scalers: dict[str, Callable[[Tensor], Tensor]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def features(self) -> Sequence[Feature]:
        return self._schema.features

    @property
    def labels(self) -> Sequence[Label]:
        return self._schema.labels or (DEFAULT_LABEL,)

    @property
    def vector_names(self) -> list[str]:
        """The names of the inputs that are vectors of numbers."""
        return [number.name for number in self._schema.numbers if number.length]

    def inputs(self) -> dict[str, Tensor]:
        """Returns a `keras.Input` for each entry of the data's batches, by name."""
        return {name: self.input(name) for name in self._columns}

    def input(self, name: str) -> Tensor:
        """Returns a `keras.Input` for one named feature, or for "keys", "floats", "list_0" and so on."""
        import keras

        if name == "keys" and not self._schema.named:  # it is there even if it has no slots
            return keras.Input((self.slots, self.nnz), dtype="int64", name=name)
        if name not in self._columns:
            cure = " Use a model that takes named features, such as --model=dlrm."
            raise DenseDemoError(
                f"the model asks for the column {name!r}, which the data lacks. It has "
                f"{', '.join(self._columns)}.{cure if name == 'keys' else ''}"
            )
        if identifier(name) != name:  # Keras would ask for a name that TensorFlow refuses
            warnings.filterwarnings("ignore", f".*Received key '{re.escape(name)}' mapping")
        shape, dtype = self._columns[name]
        return keras.Input(shape, dtype=dtype, ragged=shape == (None,), name=identifier(name))

    def embed(
        self,
        inputs: Mapping[str, Tensor],
        width: int,
        combiner: str = "mean",
        *,
        sequences: Sequence[str] = (),
        sampled: Mapping[str, Tensor] | None = None,
        wide: bool = False,
        only_wide: Collection[str] = (),
    ) -> Vectors:
        """Looks all features up in one exchange, each in its table. The result has them by name.

        Args:
            combiner: pools the lists, by their weights if they have some, and slots of several keys.
            sequences: the lists that stay ragged sequences instead.
            sampled: more ragged keys for some of those, such as negatives.
            wide: also sum a weight for each key and label, from tables `wide_<table>` that start at 0.
            only_wide: the named features that are left to that sum, and get no vectors.
        """
        from keras import ops

        whole, sampled = self._schema, sampled or {}
        self._check_features([*sequences, *sampled])
        schema = whole
        if only_wide:
            schema = whole.only([item.name for item in whole.inputs if item.name not in only_wide])
        entry = list_entries(schema)
        tables = self._tables_by_entry(schema, "", width, _INIT_SCALE)
        keys, weights = _keys_by_entry(schema, inputs)
        combiners: dict[str, str | None] = dict.fromkeys(keys, combiner)
        combiners |= {entry[name]: None for name in sequences}
        for name, more_keys in sampled.items():
            tables[f"sampled_{entry[name]}"] = tables[entry[name]]
            keys[f"sampled_{entry[name]}"] = more_keys
        wide_tables = self._tables_by_entry(whole, "wide_", len(self.labels), 0) if wide else {}
        wide_keys, wide_weights = _keys_by_entry(whole, inputs) if only_wide else (keys, weights)
        for name, table in wide_tables.items():
            tables[f"wide_{name}"] = table
            keys[f"wide_{name}"] = wide_keys[name]
            combiners[f"wide_{name}"] = "sum"
            if name in wide_weights:
                weights[f"wide_{name}"] = wide_weights[name]
        layer = densedemo.Embedding(tables, combiners, ragged=True, name="embedding")
        outputs = layer(keys, weights=weights) if weights else layer(keys)

        numbers = (
            [n.name for n in schema.numbers] if schema.named else ["floats"] * bool(self.floats)
        )
        vectors = Vectors(schema, outputs, width, sequences, numbers, partial(self.numbers, inputs))
        vectors.sampled = {name: outputs[f"sampled_{entry[name]}"] for name in sampled}
        if wide:
            terms = side_by_side([outputs[f"wide_{name}"] for name in wide_tables])
            shape = -1, len(whole.features), len(self.labels)
            vectors.wide = ops.sum(ops.reshape(terms, shape), axis=1)
        return vectors

    def numbers(
        self, inputs: Mapping[str, Tensor], names: Iterable[str] | None = None
    ) -> list[Tensor]:
        """Returns a list with one tensor `[samples, n]` of the numbers and vectors, or of these `names`.

        The list is empty if there are none. Named ones are standardised. Floats that go by place
        are taken for counts, and become `log(1 + x)`, with negatives as 0.
        """
        from keras import ops

        from densedemo.layers.standardization import Standardization

        if not self._schema.named:
            is_wanted = self.floats and (names is None or "floats" in names)
            return [ops.log1p(ops.maximum(inputs["floats"], 0.0))] if is_wanted else []
        scaled = []
        for number in self._schema.numbers:
            if names is not None and number.name not in names:
                continue
            title = f"standard_{'log_' if number.log else ''}{identifier(number.name)}"
            if title not in self._scalers:
                neutral = ([0.0] * number.length, [1.0] * number.length) if number.length else ()
                statistics = self.statistics.get(number.name, neutral)
                self._scalers[title] = Standardization(*statistics, name=title)
            scaled.append(self._scalers[title](inputs[number.name]))
        return [ops.concatenate(scaled, axis=1)] if len(scaled) > 1 else scaled

    def outputs(self, hidden: Tensor | list[Tensor], plus: Tensor | None = None) -> Nest:
        """Returns the model's output: a linear layer for each label, in float32.

        Args:
            hidden: a tensor, or one for each label.
            plus: `[samples, labels]`, to add to them.
        """
        import keras

        names = [label.name for label in self.labels]
        outputs = {}
        for i, name in enumerate(names):
            title = f"logit_{identifier(name)}" if len(names) > 1 else "logit"
            layer = densedemo.Dense(1, dtype="float32", name=title)
            outputs[name] = layer(hidden[i] if isinstance(hidden, list) else hidden)
            if plus is not None:
                outputs[name] += keras.ops.cast(plus[:, i : i + 1], "float32")
        return outputs if len(names) > 1 else outputs[names[0]]

    def table(
        self,
        name: str,
        width: int,
        slots: Iterable[int] | None = None,
        init_scale: float = _INIT_SCALE,
        *,
        mixed_ids: bool = False,
    ) -> Table:
        """Returns a table for the keys of these slots (default: all), fixed or growing as the flags say.

        `mixed_ids` is as for `Table`.
        """
        rows, cap = self.flags.vocabulary_size, self.flags.max_vocabulary_size_per_gpu
        options = self.flags.table_options(name) | ({"mixed_ids": True} if mixed_ids else {})
        if "initializer" in options:  # the flag asks for random rows, even in place of zeros
            init_scale = init_scale or _INIT_SCALE
        options.setdefault("init_scale", init_scale or 0.0)
        if not rows and (cap or not self.key_ranges or set(options) & set(LIFETIME_OPTIONS)):
            return Table(name, width, max_rows_per_worker=cap, **options)
        first = 0
        if self.key_ranges:
            ranges = self.key_ranges if slots is None else [self.key_ranges[i] for i in slots]
            first = 0 if slots is None else min(low for low, _ in ranges)
            end = max(high for _, high in ranges)
            if rows and first + rows < end:
                raise DenseDemoError(
                    f"the data has keys up to {end - 1}, outside table {name!r} with "
                    f"--vocabulary_size={rows}. Raise it to {end - first}, or leave it out."
                )
            rows = rows or end - first
        return Table(name, width, rows=rows, first_key=first, **options)

    @cached_property
    def _schema(self) -> Schema:
        return self.schema or positional_schema(self.slots, self.nnz, self.lists, self.floats)

    @cached_property
    def _columns(self) -> dict[str, tuple[tuple[int | None, ...], str | None]]:
        """The shape of a sample and the type, for each entry that `Schema.model_inputs` gives."""
        schema = self._schema
        lists = {feature.name: ((None,), "int64") for feature in schema.list_features}
        if schema.named:
            singles = {feature.name: ((), "int64") for feature in schema.single_features}
            numbers = {number.name: ((number.width,), "float32") for number in schema.numbers}
            weights = {each.name: ((None,), "float32") for each in schema.item_weights}
            times = {each.name: ((None,), "int64") for each in schema.item_times}
            return {**singles, **lists, **numbers, **weights, **times}
        keys = {"keys": ((self.slots, self.nnz), "int64")} if self.slots else {}
        floats = {"floats": ((self.floats,), None)} if self.floats else {}
        return {**keys, **lists, **floats}

    def _check_features(self, sequences: Sequence[str]) -> None:
        if not self.features:
            raise DenseDemoError("the model needs keys, and this data has only floats.")
        limits.TABLES.check(len(self.features), f"{self.flags.model} on so many slots")
        lists = [feature.name for feature in self._schema.list_features]
        for name in sequences:
            if name not in lists:
                raise DenseDemoError(
                    f"{name!r} is no list, and so no sequence. The data's lists: "
                    f"{', '.join(lists) or 'none'}."
                )
            if name in self._schema.weights_names:
                raise DenseDemoError(
                    f"the model reads {name!r} item by item, and its weights serve only to pool it. "
                    "Convert it without --list_weights, or leave it out of --history."
                )

    def _tables_by_entry(
        self, schema: Schema, prefix: str, width: int, init_scale: float
    ) -> dict[str, Table | Packed]:
        """Returns new tables for the features of this schema, under the entries of the `Embedding` layer."""
        places: dict[str, list[int]] = {}
        for place, feature in enumerate(self.features):
            places.setdefault(feature.table, []).append(place)
        names = dict.fromkeys(feature.table for feature in schema.features)
        by_name = {
            name: self.table(prefix + name, width, places[name], init_scale) for name in names
        }
        tables = [by_name[feature.table] for feature in schema.features]
        singles = {SINGLES: Packed(tables[: schema.slots])} if schema.slots else {}
        return {**singles, **dict(zip(schema.list_names, tables[schema.slots :], strict=True))}


def _keys_by_entry(
    schema: Schema, inputs: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the keys, and the weights of the lists that have some, under the entries of the layer."""
    from keras import ops

    entry = list_entries(schema)
    keys = {entry[name]: inputs[name] for name in entry}
    if schema.slots:
        names = [feature.name for feature in schema.single_features]
        singles = ops.stack([inputs[n] for n in names], axis=1) if schema.named else inputs["keys"]
        keys = {SINGLES: singles} | keys
    return keys, {entry[f.name]: inputs[f.weights.name] for f in schema.list_features if f.weights}


def spec_for(schema: Schema, statistics: Statistics | None = None) -> ModelSpec:
    """Returns the spec for data of this schema, with the default flags."""
    shape = schema.slots, schema.nnz, schema.lists, schema.floats, schema.key_ranges
    return ModelSpec(*shape, schema=schema, statistics=statistics or {})
