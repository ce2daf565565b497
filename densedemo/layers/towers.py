"""Stacks of dense layers."""

from collections.abc import Sequence
from typing import Any

import keras

from densedemo import limits


def mlp(hidden: Any, sizes: Sequence[int], name: str, activation: Any = "relu") -> Any:
    """Calls new layers `<name>_0`, `<name>_1` and so on, for a functional model.

    Args:
        activation: as for Keras's `Dense`, or the class of a layer such as `Dice`.

    Example:
        hidden = densedemo.mlp(keras.Input((90,)), (200, 80), "top")
    """
    limits.LAYERS.check(len(sizes), name)
    is_layer = isinstance(activation, type)
    for i, units in enumerate(sizes):
        hidden = keras.layers.Dense(units, None if is_layer else activation, name=f"{name}_{i}")(
            hidden
        )
        hidden = activation(name=f"{name}_{i}_activation")(hidden) if is_layer else hidden
    return hidden
