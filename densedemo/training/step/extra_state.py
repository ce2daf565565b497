"""An optimizer's state that is in no Keras variable, for Keras's files and TensorFlow's checkpoints."""

import warnings
from collections.abc import Mapping
from urllib.parse import quote, unquote

import tensorflow as tf

from densedemo.arrays import Array
from densedemo.embedding.snapshot import CheckpointedArrays
from densedemo.training.step.accumulation import Accumulator
from densedemo.training.step.loss_scale import LossScale
from densedemo.training.step.rates import Rates


class ExtraState(CheckpointedArrays):
    """The loss scale, the compiled rate and the accumulated gradients, as named arrays.

    HDF5 takes a slash for a folder, so the names are stored quoted.
    """

    def __init__(self, rates: Rates, loss_scale: LossScale) -> None:
        self._rates = rates
        self._variables = loss_scale.state_variables()
        if isinstance(rates.compiled, tf.Variable):
            self._variables["compiled_rate"] = rates.compiled
        self._accumulator: Accumulator | None = None
        self._is_built = False

    def attach(self, accumulator: Accumulator | None) -> None:
        """Adds the state that an optimizer has once it is built."""
        self._accumulator = accumulator
        self._is_built = True
        self._variables |= accumulator.state_variables() if accumulator else {}

    def save(self) -> dict[str, Array]:
        arrays = {name: variable.numpy() for name, variable in self._variables.items()}
        arrays |= self._accumulator.read_rows() if self._accumulator else {}
        return {quote(name, safe=""): array for name, array in arrays.items()}

    def load(self, arrays: Mapping[str, Array]) -> None:
        arrays = {unquote(name): array for name, array in arrays.items()}
        if not arrays:  # Early files have none, and in them no rate followed another.
            _warn("this file does not hold it. densedemo.save and densedemo.restore keep it")
            arrays = {"compiled_rate": self._rates.main().numpy()}
        elif not self._is_built:
            _warn("call optimizer.build(model.trainable_weights) before loading")
        for name in self._variables.keys() & arrays.keys():
            self._variables[name].assign(arrays[name])
        if self._accumulator:
            self._accumulator.write_rows(arrays)


def _warn(reason: str) -> None:
    warnings.warn(f"The optimizer state of sharded tables is not loaded: {reason}.", stacklevel=3)
