"""The signature `rank`, which takes a user's features once, and the others for each candidate."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.data.features import Feature, Input
from densedemo.data.names import identifier
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError
from densedemo.serving.preprocessing import requiring
from densedemo.serving.signatures import Columns, RawValues
from densedemo.serving.user_once import Candidates

# A user's lists are repeated for each candidate, so a small request could otherwise fill the memory.
_MOST_REPEATED_ITEMS = 2**20
# An item takes as much memory as for so many candidates, even if there are fewer.
_FEWEST_COUNTED = 32


class Ranking:
    """Its inputs are those of `serving_default`.

    A candidate's have the shape `[candidates]` for one user, or `[users, candidates]`, and so do the outputs.

    Attributes:
        candidates: the names of the inputs that are the candidate's.
    """

    def __init__(self, raw: RawValues, stated: Sequence[str]) -> None:
        self._raw, schema = raw, raw.schema
        items = [_input_called(raw, name) for name in stated]
        items += [item.weights for item in items if isinstance(item, Feature) and item.weights]
        self._of_candidate = {item.name for item in items}
        self.candidates = tuple(dict.fromkeys(raw.names[item.name] for item in items))
        if len(self._of_candidate) == len(schema.read_inputs):
            raise DenseDemoError("--candidate names every input. Leave the user's out of it.")
        self.specs = {
            name: tf.TensorSpec(None, spec.dtype, name) if name in self.candidates else spec
            for name, spec in raw.specs.items()
        }

    def of_user(self) -> dict[str, bool | list[bool]]:
        """Returns for each entry of a batch whether it is the user's, as `UserOnce` takes that."""
        schema = self._raw.schema
        of_user: dict[str, bool | list[bool]] = {
            name: self._is_of_user(item)
            for item in schema.inputs
            for name in (item.name, identifier(item.name))
        }
        if not schema.named:
            of_user["keys"] = list(map(self._is_of_user, schema.single_features))
            of_user["floats"] = list(map(self._is_of_user, schema.numbers))
        return of_user

    def prepare(self, request: Columns) -> tuple[dict[str, Tensor], Candidates, Tensor]:
        """Returns a batch with a sample for each candidate, its counts, and the candidates' shape."""
        specs = self._raw.specs
        shapes = {
            name: tf.shape(request[name], tf.int64)[: tf.rank(request[name]) + 1 - spec.shape.rank]
            for name, spec in specs.items()
        }
        shape = shapes[self.candidates[0]]
        users, each = tf.reduce_prod(shape[:-1]), tf.reduce_prod(shape[-1:])
        fit = [
            _are_equal(shapes[name], shape if name in self.candidates else [users])
            for name in specs
        ]
        is_sound = (tf.size(shape) >= 1) & (tf.size(shape) <= 2) & (users * each > 0)
        problem = (
            f"{', '.join(self.candidates)} need one shape, [candidates] or [users, candidates], with at "
            "least one candidate. Every other input needs one entry for each user"
        )
        with requiring([*fit, is_sound], problem):
            candidates = Candidates(tf.identity(users), tf.identity(each))
            flat = {n: tf.reshape(request[n], [-1, *spec.shape[1:]]) for n, spec in specs.items()}

        def for_each_candidate(item: Input, values: Tensor) -> Tensor:
            if not self._is_of_user(item):
                return values
            items = (
                tf.size(values.values, tf.int64) if isinstance(values, tf.RaggedTensor) else users
            )
            with requiring(
                items * tf.maximum(each, _FEWEST_COUNTED) <= _MOST_REPEATED_ITEMS,
                f"{item.name} is too long: its items times the candidates are over {_MOST_REPEATED_ITEMS:,}",
            ):
                return Candidates(candidates.users, tf.identity(each)).repeated(values)

        return self._raw.batch(self._raw.cells(flat), for_each_candidate), candidates, shape

    def _is_of_user(self, item: Input) -> bool:
        is_cross = isinstance(item, Feature) and item.is_cross
        names = item.crossing.members if isinstance(item, Feature) and is_cross else [item.name]
        return not self._of_candidate & set(names)


def shaped(outputs: Mapping[str, Tensor], shape: Tensor) -> dict[str, Tensor]:
    """Returns outputs with a row for each candidate in the shape that the candidates came in."""
    return {
        name: tf.reshape(values, tf.concat([shape, tf.shape(values, tf.int64)[1:]], 0))
        for name, values in outputs.items()
    }


def _are_equal(shape: Tensor, other: Tensor) -> Tensor:
    return tf.reduce_all(tf.equal(_first_three(shape), _first_three(other)))


def _first_three(shape: Tensor) -> Tensor:
    return tf.concat([shape, tf.constant([-1] * 3, tf.int64)], 0)[:3]


def _input_called(raw: RawValues, name: str) -> Input:
    schema: Schema = raw.schema
    for item in schema.read_inputs:
        if name in (raw.names[item.name], schema.title_of(item)):
            return item
    raise DenseDemoError(f"--candidate names {name!r}, and the inputs are {', '.join(raw.specs)}.")
