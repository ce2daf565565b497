"""The form in which a layer takes its tables, and so its keys, weights and options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from densedemo.arrays import Nest
from densedemo.embedding.table import Packed, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.requests import COMBINERS


@dataclass(frozen=True)
class InputConfig:
    """How a layer looks up one of its inputs."""

    table: Table | Packed
    combiner: str | None
    padding_key: int | str | None
    ragged: bool  # If so, sequences stay ragged.


class Structure:
    """A table, a list of tables or a dict of them. It flattens values that are given in the same form.

    Attributes:
        kind: `list` or `dict`, or None for a single table.
        inputs: the config of each input, in flattened order.
    """

    def __init__(self, tables: Nest, combiner: Nest, padding_key: Nest, ragged: bool) -> None:
        self.kind: type | None = None
        self._names: list[object] = [None]
        if isinstance(tables, Mapping):
            self.kind, self._names = dict, list(tables)
        elif isinstance(tables, list | tuple):
            self.kind, self._names = list, list(range(len(tables)))
        flat = self.flatten(tables, "tables")
        if not flat or not all(isinstance(table, Table | Packed) for table in flat):
            raise DenseDemoError(
                "Embedding takes a densedemo.Table, or a list or dict of them. A densedemo.Packed "
                "may stand for a table."
            )
        combiners = self._broadcast(combiner, "combiner")
        for table, name in zip(flat, combiners, strict=True):
            if isinstance(table, Packed) and isinstance(name, list | tuple | Mapping):
                raise DenseDemoError("a Packed takes one combiner. Make one Packed for each.")
            if name not in (None, *COMBINERS):
                raise DenseDemoError(f"unknown combiner {name!r}; choose {', '.join(COMBINERS)}.")
        padding_keys = self._broadcast(padding_key, "padding_key")
        self.inputs = [
            InputConfig(table, name, _checked_padding_key(key), bool(ragged))
            for table, name, key in zip(flat, combiners, padding_keys, strict=True)
        ]

    def map(self, function: Callable[[InputConfig, Nest], Nest], keys: Nest) -> Nest:
        """Returns `function(config, keys)` of each input, in the layer's form."""
        return self.pack(list(map(function, self.inputs, self.flatten(keys, "keys"))))

    def flatten(self, values: Nest, what: str) -> list[Nest]:
        """Returns a value for each input. `what` names the values in the error for another form."""
        names = self._names
        if self.kind is dict:
            if isinstance(values, Mapping) and set(values) == set(names):
                return [values[name] for name in names]
            wanted = f"a dict of {names}"
        elif self.kind is list:
            if isinstance(values, list | tuple) and len(values) == len(names):
                return list(values)
            wanted = f"a list of {len(names)}"
        else:
            if not isinstance(values, Mapping):
                return [values]
            wanted = "one value"
        given = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
        raise DenseDemoError(f"{what} must be {wanted}, like the layer's tables, not {given}.")

    def flatten_optional(self, values: Nest, what: str) -> list[Nest]:
        """Does what `flatten` does, but the whole may be None, and a dict may leave inputs out."""
        if values is None:
            return [None] * len(self._names)
        if self.kind is dict and isinstance(values, Mapping):
            values = dict.fromkeys(self._names) | dict(values)
        return self.flatten(values, what)

    def pack(self, values: list[Nest]) -> Nest:
        """Reverses `flatten`."""
        if self.kind is dict:
            return dict(zip(self._names, values, strict=True))
        return values if self.kind else values[0]

    def _broadcast(self, option: Nest, what: str) -> list[Nest]:
        """Returns an option for each input, given one for all or one for each."""
        if isinstance(option, Mapping | list | tuple):
            return self.flatten_optional(option, what)
        return [option] * len(self._names)


def _checked_padding_key(key: object) -> int | str | None:
    if hasattr(key, "__index__"):
        return int(key.__index__())
    if not isinstance(key, str | None):
        raise DenseDemoError(f"a padding_key is a whole number or a string, not {key!r}.")
    return key
