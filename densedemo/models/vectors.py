"""What `ModelSpec.embed` gives: every feature's vectors, from one `Embedding` layer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import densedemo
from densedemo import limits
from densedemo.embedding.table import Packed, Table
from densedemo.errors import DenseDemoError

_SINGLES = "keys"


class Vectors(Mapping[str, Any]):
    """By feature: `[samples, width]`, or for a sequence a ragged `[samples, None, width]`.

    Attributes:
        blocks: the pooled ones as a list of `[samples, features, width]`, which costs no copy.
        sampled: the sequences of the sampled keys, by feature.
        wide: `[samples, labels]`, if it was asked for.
    """

    def __init__(
        self,
        spec: Any,
        inputs: Mapping[str, Any],
        width: int,
        combiner: str,
        sequences: Sequence[str],
        sampled: Mapping[str, Any],
        wide: bool,
    ) -> None:
        from keras import ops

        self._spec, self._inputs, self._width = spec, inputs, width
        self._singles = [f.name for f in spec.features if not f.is_list]
        self._lists = {f.name: f"list_{i}" for i, f in enumerate(spec.features[spec.slots :])}
        self._pooled = [*self._singles, *(name for name in self._lists if name not in sequences)]
        self._check([*sequences, *sampled])
        tables, keys = self._tables("", width), self._keys()
        combiners: dict[str, str | None] = dict.fromkeys(keys, combiner)
        combiners |= {self._lists[name]: None for name in sequences}
        for name, more in sampled.items():
            tables[f"sampled_{self._lists[name]}"] = tables[self._lists[name]]
            keys[f"sampled_{self._lists[name]}"] = more
        for name, table in self._tables("wide_", len(spec.labels), 0).items() if wide else ():
            tables[f"wide_{name}"], keys[f"wide_{name}"], combiners[f"wide_{name}"] = (
                table,
                keys[name],
                "sum",
            )
        self._found = found = densedemo.Embedding(tables, combiners, ragged=True, name="embedding")(
            keys
        )

        self.sampled = {name: found[f"sampled_{self._lists[name]}"] for name in sampled}
        self.blocks = [ops.reshape(found[_SINGLES], (-1, spec.slots, width))] if spec.slots else []
        self.blocks += [
            ops.reshape(self[name], (-1, 1, width)) for name in self._pooled[spec.slots :]
        ]
        if wide:
            weights = _side_by_side([found[name] for name in tables if name.startswith("wide_")])
            self.wide = ops.sum(ops.reshape(weights, (-1, len(self), len(spec.labels))), axis=1)

    def __getitem__(self, name: str) -> Any:
        if name in self._lists:
            return self._found[self._lists[name]]
        if name not in self._singles:
            raise DenseDemoError(
                f"there is no feature {name!r} to look up. The data has {', '.join(self)}."
            )
        start = self._singles.index(name) * self._width
        return self._found[_SINGLES][:, start : start + self._width]

    def __contains__(self, name: object) -> bool:
        return name in self._lists or name in self._singles

    def __iter__(self) -> Iterator[str]:
        return iter([*self._singles, *self._lists])

    def __len__(self) -> int:
        return len(self._singles) + len(self._lists)

    def stacked(self) -> Any:
        """The pooled vectors as `[samples, features, width]`."""
        return _side_by_side(self.blocks)

    def joined(self, names: Iterable[str] | None = None) -> Any:
        """The pooled vectors and then the numbers, or those with these names, as `[samples, n]`."""
        if names is None:
            lists = [self[name] for name in self._pooled if name in self._lists]
            vectors = [self._found[_SINGLES], *lists] if self._singles else lists
        else:
            numbers = [name for name in self._inputs if name not in self and name != _SINGLES]
            names = list(names)
            vectors = [self[name] for name in names if name not in numbers]
        return _side_by_side(vectors + self._spec.numbers(self._inputs, names))

    def _check(self, sequences: Sequence[str]) -> None:
        if not len(self):
            raise DenseDemoError("the model needs keys, and this data has only floats.")
        limits.TABLES.check(len(self), f"{self._spec.flags.model} on so many slots")
        for name in (name for name in sequences if name not in self._lists):
            lists = ", ".join(self._lists) or "none"
            raise DenseDemoError(
                f"{name!r} is no list, and so no sequence. The data's lists: {lists}."
            )

    def _tables(self, prefix: str, width: int, *init_scale: float) -> dict[str, Table | Packed]:
        features, places = self._spec.features, dict[str, list[int]]()
        for i, feature in enumerate(features):
            places.setdefault(feature.table, []).append(i)
        made = {
            name: self._spec.table(prefix + name, width, own, *init_scale)
            for name, own in places.items()
        }
        tables, slots = [made[feature.table] for feature in features], len(self._singles)
        singles = {_SINGLES: Packed(tables[:slots])} if slots else {}
        return {**singles, **dict(zip(self._lists.values(), tables[slots:], strict=True))}

    def _keys(self) -> dict[str, Any]:
        from keras import ops

        lists = {short: self._inputs[name] for name, short in self._lists.items()}
        if not self._singles:
            return lists
        if not self._spec.description:
            return {_SINGLES: self._inputs[_SINGLES], **lists}
        return {
            _SINGLES: ops.stack([self._inputs[name] for name in self._singles], axis=1),
            **lists,
        }


def _side_by_side(tensors: Sequence[Any]) -> Any:
    import keras

    return keras.layers.Concatenate(axis=1)(tensors) if len(tensors) > 1 else tensors[0]
