"""What a model function is told: the shape of the data, and the model's flags."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from densedemo.data.description import Description, Feature, Label
from densedemo.data.names import identifier
from densedemo.embedding.table import LIFETIME_OPTIONS, Table
from densedemo.errors import DenseDemoError
from densedemo.models import catalog
from densedemo.models.vectors import Vectors

_INIT_SCALE = 0.05


@dataclass(frozen=True)
class ModelSpec:
    """The argument of a model function, which returns a Keras model with one logit a sample,
    or with a dict of them by label. A real label takes its value in place of a logit.

    Attributes:
        slots, nnz, lists, floats, key_ranges: as in the data file. Lists follow the slots in
            `key_ranges`, which is None if the file states none.
        flags: the command-line flags of all models, by name.
        features, labels: each has a `name`. A feature also has `table` and `is_list`. Data without
            names has `slot_<i>`, `list_<i>` and `label`.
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
    description: Description | None = None
    statistics: Mapping[str, Sequence[float]] = field(default_factory=dict)
    _layers: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def features(self) -> Sequence[Feature]:
        if self.description:
            return self.description.features
        slots = [Feature(f"slot_{i}", f"slot_{i}") for i in range(self.slots)]
        return slots + [Feature(f"list_{i}", f"list_{i}", True) for i in range(self.lists)]

    @property
    def labels(self) -> Sequence[Label]:
        return (self.description and self.description.labels) or [Label("label")]

    def inputs(self) -> dict[str, Any]:
        """A `keras.Input` for each of the data's columns, by name."""
        return {name: self.input(name) for name in self._columns()}

    def input(self, name: str) -> Any:
        """A `keras.Input` for one column: a named feature; or "keys", "floats", "list_0" and so on."""
        import keras

        if name not in (columns := self._columns()) and (name != "keys" or self.description):
            raise DenseDemoError(
                f"the model asks for the column {name!r}, which the data lacks. It has {', '.join(columns)}."
                + " Use a model that takes named features, such as --model=dlrm." * (name == "keys")
            )
        if identifier(name) != name:  # Keras would ask for a name that TensorFlow refuses
            warnings.filterwarnings("ignore", f".*Received key '{re.escape(name)}' mapping")
        shape, dtype = columns.get(name, ((0, self.nnz), "int64"))
        return keras.Input(shape, dtype=dtype, ragged=shape == (None,), name=identifier(name))

    def embed(
        self,
        inputs: Mapping[str, Any],
        width: int,
        combiner: str = "mean",
        *,
        sequences: Sequence[str] = (),
        sampled: Mapping[str, Any] | None = None,
        wide: bool = False,
    ) -> Vectors:
        """Looks all features up in one exchange, each in its table. The result has them by name.

        Args:
            combiner: pools the lists, and slots of several keys.
            sequences: the lists that stay ragged sequences instead.
            sampled: more ragged keys for some of those, such as negatives.
            wide: also sum a weight for each key and label, from tables `wide_<table>` that start at 0.
        """
        return Vectors(self, inputs, width, combiner, sequences, sampled or {}, wide)

    def numbers(self, inputs: Mapping[str, Any], names: Iterable[str] | None = None) -> list[Any]:
        """One tensor `[samples, n]` of the numbers, or of those among `names`; none if there are none.

        Named numbers are standardised. Floats without names are taken for counts, and become
        `log(1 + x)`, with negatives as 0.
        """
        from keras import ops

        from densedemo.layers.standardization import Standardization

        if not self.description:
            is_wanted = self.floats and (names is None or "floats" in names)
            return [ops.log1p(ops.maximum(inputs["floats"], 0.0))] if is_wanted else []
        own = []
        for number in (n for n in self.description.numbers if names is None or n.name in names):
            title = f"standard_{'log_' * number.log}{identifier(number.name)}"
            if title not in self._layers:
                self._layers[title] = Standardization(
                    *self.statistics.get(number.name, ()), name=title
                )
            own.append(self._layers[title](inputs[number.name]))
        return [ops.concatenate(own, axis=1)] if len(own) > 1 else own

    def outputs(self, hidden: Any, plus: Any = None) -> Any:
        """The model's output: a linear layer for each label, in float32.

        Args:
            hidden: a tensor, or one for each label.
            plus: `[samples, labels]`, to add to them.
        """
        import keras

        names, outputs = [label.name for label in self.labels], {}
        for i, name in enumerate(names):
            title = f"logit_{identifier(name)}" if len(names) > 1 else "logit"
            layer = keras.layers.Dense(1, dtype="float32", name=title)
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
        """A table for the keys of these slots (default: all), fixed or growing as the flags say.

        `mixed_ids` is as for `Table`.
        """
        rows, cap = self.flags.vocabulary_size, self.flags.max_vocabulary_size_per_gpu
        options = self.flags.table_options(name) | ({"mixed_ids": True} if mixed_ids else {})
        options.setdefault("init_scale", init_scale or _INIT_SCALE * ("initializer" in options))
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

    def _columns(self) -> dict[str, tuple[tuple[int | None, ...], str | None]]:
        """The shape of a sample, and the type."""
        lists = {f.name: ((None,), "int64") for f in self.features if f.is_list}
        if named := self.description:
            singles = {feature.name: ((), "int64") for feature in named.singles}
            return {
                **singles,
                **lists,
                **{number.name: ((1,), "float32") for number in named.numbers},
            }
        keys = {"keys": ((self.slots, self.nnz), "int64")} if self.slots else {}
        return {**keys, **lists, **({"floats": ((self.floats,), None)} if self.floats else {})}
