"""What a model function is told: the shape of the data, and the model's flags."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import densedemo
from densedemo import limits
from densedemo.arrays import Nest, Tensor
from densedemo.data.features import DEFAULT_LABEL, Feature, Label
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
        features, labels: each has a `name`. A feature also has `table` and `is_list`. Data that goes
            by place has the names `slot_<i>`, `list_<i>` and `label`.
        schema: that of the data. A spec that is made from a shape alone has none.
        statistics: each named number's mean and standard deviation, in the training data.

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
    statistics: Mapping[str, Sequence[float]] = field(default_factory=dict)
    _scalers: dict[str, Callable[[Tensor], Tensor]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def features(self) -> Sequence[Feature]:
        return self._schema.features

    @property
    def labels(self) -> Sequence[Label]:
        return self._schema.labels or (DEFAULT_LABEL,)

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
    ) -> Vectors:
        """Looks all features up in one exchange, each in its table. The result has them by name.

        Args:
            combiner: pools the lists, and slots of several keys.
            sequences: the lists that stay ragged sequences instead.
            sampled: more ragged keys for some of those, such as negatives.
            wide: also sum a weight for each key and label, from tables `wide_<table>` that start at 0.
        """
        from keras import ops

        schema, sampled, entry = self._schema, sampled or {}, list_entries(self._schema)
        self._check_features([*sequences, *sampled])
        tables = self._tables_by_entry("", width, _INIT_SCALE)
        keys = {entry[name]: inputs[name] for name in entry}
        if schema.slots:
            names = [feature.name for feature in schema.single_features]
            singles = (
                ops.stack([inputs[n] for n in names], axis=1) if schema.named else inputs["keys"]
            )
            keys = {SINGLES: singles} | keys
        combiners: dict[str, str | None] = dict.fromkeys(keys, combiner)
        combiners |= {entry[name]: None for name in sequences}
        for name, more_keys in sampled.items():
            tables[f"sampled_{entry[name]}"] = tables[entry[name]]
            keys[f"sampled_{entry[name]}"] = more_keys
        wide_tables = self._tables_by_entry("wide_", len(self.labels), 0) if wide else {}
        for name, table in wide_tables.items():
            tables[f"wide_{name}"] = table
            keys[f"wide_{name}"] = keys[name]
            combiners[f"wide_{name}"] = "sum"
        outputs = densedemo.Embedding(tables, combiners, ragged=True, name="embedding")(keys)

        numbers = [name for name, (_, dtype) in self._columns.items() if dtype != "int64"]
        vectors = Vectors(schema, outputs, width, sequences, numbers, partial(self.numbers, inputs))
        vectors.sampled = {name: outputs[f"sampled_{entry[name]}"] for name in sampled}
        if wide:
            weights = side_by_side([outputs[f"wide_{name}"] for name in wide_tables])
            vectors.wide = ops.sum(
                ops.reshape(weights, (-1, len(vectors), len(self.labels))), axis=1
            )
        return vectors

    def numbers(
        self, inputs: Mapping[str, Tensor], names: Iterable[str] | None = None
    ) -> list[Tensor]:
        """Returns a list with one tensor `[samples, n]` of the numbers, or of those among `names`.

        The list is empty if there are none. Named numbers are standardised. Floats that go by place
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
                self._scalers[title] = Standardization(
                    *self.statistics.get(number.name, ()), name=title
                )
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
            numbers = {number.name: ((1,), "float32") for number in schema.numbers}
            return {**singles, **lists, **numbers}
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

    def _tables_by_entry(
        self, prefix: str, width: int, init_scale: float
    ) -> dict[str, Table | Packed]:
        """Returns new tables for all features, under the entries of the `Embedding` layer."""
        places: dict[str, list[int]] = {}
        for place, feature in enumerate(self.features):
            places.setdefault(feature.table, []).append(place)
        by_name = {
            name: self.table(prefix + name, width, places[name], init_scale) for name in places
        }
        tables = [by_name[feature.table] for feature in self.features]
        singles = {SINGLES: Packed(tables[: self.slots])} if self.slots else {}
        lists = zip(self._schema.list_names, tables[self.slots :], strict=True)
        return {**singles, **dict(lists)}


def spec_for(schema: Schema, statistics: Mapping[str, Sequence[float]] | None = None) -> ModelSpec:
    """Returns the spec for data of this schema, with the default flags."""
    shape = schema.slots, schema.nnz, schema.lists, schema.floats, schema.key_ranges
    return ModelSpec(*shape, schema=schema, statistics=statistics or {})
