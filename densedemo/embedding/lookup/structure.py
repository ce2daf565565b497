"""The form in which a layer takes its tables, and so its keys, weights and options."""

from collections.abc import Callable, Mapping
from typing import Any

from densedemo.embedding.lookup.sequences import KeyOptions
from densedemo.embedding.table import Packed, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.requests import COMBINERS


class Structure:
    """A table, a list of tables or a dict of them, and values given in the same form."""

    def __init__(self, tables: Any, combiner: Any, padding_key: Any, ragged: bool) -> None:
        self.names: list[Any] = [None]
        self.kind: type | None = None
        if isinstance(tables, Mapping):
            self.kind, self.names = dict, list(tables)
        elif isinstance(tables, list | tuple):
            self.kind, self.names = list, list(range(len(tables)))
        self.tables: list[Table | Packed] = self.flatten(tables, "tables")
        if not self.tables or not all(isinstance(t, Table | Packed) for t in self.tables):
            raise DenseDemoError(
                "Embedding takes a densedemo.Table, or a list or dict of them. A densedemo.Packed "
                "may stand for a table."
            )
        self.combiners = self.for_each(combiner, "combiner")
        for table, name in zip(self.tables, self.combiners, strict=True):
            if isinstance(table, Packed) and isinstance(name, list | tuple | Mapping):
                raise DenseDemoError("a Packed takes one combiner. Make one Packed for each.")
            if name not in (None, *COMBINERS):
                raise DenseDemoError(f"unknown combiner {name!r}; choose {', '.join(COMBINERS)}.")
        self.options = [
            KeyOptions(_checked(key), bool(ragged))
            for key in self.for_each(padding_key, "padding_key")
        ]

    def map(self, function: Callable[..., Any], keys: Any) -> Any:
        """Calls `function(keys, table, combiner, options)` for each feature."""
        features = self.flatten(keys, "keys"), self.tables, self.combiners, self.options
        return self.pack(list(map(function, *features)))

    def flatten(self, values: Any, what: str) -> list[Any]:
        if self.kind is None and not isinstance(values, Mapping):
            return [values]
        if self.kind is dict and isinstance(values, Mapping) and set(values) == set(self.names):
            return [values[name] for name in self.names]
        if (
            self.kind is list
            and isinstance(values, list | tuple)
            and len(values) == len(self.names)
        ):
            return list(values)
        wanted: dict[type, str] = {
            dict: f"a dict of {self.names}",
            list: f"a list of {len(self.names)}",
        }
        given = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
        raise DenseDemoError(
            f"{what} must be {wanted[self.kind] if self.kind else 'one value'}, like the layer's "
            f"tables, not {given}."
        )

    def optional(self, values: Any, what: str) -> list[Any]:
        """As `flatten`, but all may be None, and a dict may leave features out."""
        if values is None:
            return [None] * len(self.names)
        if self.kind is dict and isinstance(values, Mapping):
            return self.flatten(dict.fromkeys(self.names) | dict(values), what)
        return self.flatten(values, what)

    def for_each(self, option: Any, what: str) -> list[Any]:
        """An option is one value for all features, or as `optional`."""
        is_one = not isinstance(option, Mapping | list | tuple)
        return [option] * len(self.names) if is_one else self.optional(option, what)

    def pack(self, values: list[Any]) -> Any:
        if self.kind is dict:
            return dict(zip(self.names, values, strict=True))
        return values if self.kind else values[0]


def _checked(padding_key: Any) -> int | str | None:
    if hasattr(padding_key, "__index__"):
        return int(padding_key)
    if not isinstance(padding_key, str | None):
        raise DenseDemoError(f"a padding_key is a whole number or a string, not {padding_key!r}.")
    return padding_key
