"""The result of `ModelSpec.embed`: the vectors of every feature, from one `Embedding` layer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from densedemo.arrays import Tensor
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError

SINGLES = "keys"  # the layer's entry for all features with single keys, which are looked up as one


def list_entries(schema: Schema) -> dict[str, str]:
    """Returns the layer's entry for each list, by the list's name."""
    return {feature.name: f"list_{i}" for i, feature in enumerate(schema.list_features)}


class Vectors(Mapping[str, Tensor]):
    """Each feature's vectors by name: `[samples, width]`, or for a sequence `[samples, None, width]`.

    Args:
        outputs: those of the layer, by entry.
        numbers: is `ModelSpec.numbers`, for the model's inputs.

    Attributes:
        blocks: the pooled vectors as a list of `[samples, features, width]`, which costs no copy.
        sampled: the sequences of the sampled keys, by feature.
        wide: the wide part's sum, `[samples, labels]`, if it was asked for.
        number_inputs: the names of the model's inputs that hold numbers.
    """

    wide: Tensor

    def __init__(
        self,
        schema: Schema,
        outputs: Mapping[str, Tensor],
        width: int,
        sequences: Sequence[str],
        number_inputs: Sequence[str],
        numbers: Callable[[Iterable[str] | None], list[Tensor]],
    ) -> None:
        from keras import ops

        self._outputs, self._width, self._numbers = outputs, width, numbers
        self._singles = [feature.name for feature in schema.single_features]
        self._lists = list_entries(schema)
        self._pooled_lists = [name for name in self._lists if name not in sequences]
        self.number_inputs = number_inputs
        self.sampled: dict[str, Tensor] = {}
        self.blocks = []
        if self._singles:
            self.blocks.append(ops.reshape(outputs[SINGLES], (-1, schema.slots, width)))
        self.blocks += [ops.reshape(self[name], (-1, 1, width)) for name in self._pooled_lists]

    def __getitem__(self, name: str) -> Tensor:
        if name in self._lists:
            return self._outputs[self._lists[name]]
        if name not in self._singles:
            raise DenseDemoError(
                f"there is no feature {name!r} to look up. The data has {', '.join(self)}."
            )
        start = self._singles.index(name) * self._width
        return self._outputs[SINGLES][:, start : start + self._width]

    def __contains__(self, name: object) -> bool:
        return name in self._lists or name in self._singles

    def __iter__(self) -> Iterator[str]:
        return iter([*self._singles, *self._lists])

    def __len__(self) -> int:
        return len(self._singles) + len(self._lists)

    def stacked(self) -> Tensor:
        """Returns the pooled vectors as `[samples, features, width]`."""
        return side_by_side(self.blocks)

    def joined(self, names: Iterable[str] | None = None) -> Tensor:
        """Returns the pooled vectors and then the numbers, or those with these names, as `[samples, n]`."""
        if names is None:
            vectors = [self._outputs[SINGLES]] if self._singles else []
            vectors += [self[name] for name in self._pooled_lists]
        else:
            names = list(names)
            vectors = [self[name] for name in names if name not in self.number_inputs]
        return side_by_side(vectors + self._numbers(names))


def side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    import keras

    return keras.layers.Concatenate(axis=1)(tensors) if len(tensors) > 1 else tensors[0]
