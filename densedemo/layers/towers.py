"""Stacks of dense layers."""

from collections.abc import Callable, Sequence

import keras

from densedemo import limits
from densedemo.layers.dense import Dense


def mlp(
    hidden: keras.KerasTensor,
    sizes: Sequence[int],
    name: str,
    activation: str | Callable[..., object] | None = "relu",
) -> keras.KerasTensor:
    """Returns `hidden` after new `Dense` layers `<name>_0`, `<name>_1` and so on, in a functional model.

    Args:
        activation: as for Keras's `Dense`, or the class of a layer such as `Dice`.

    Example:
        hidden = densedemo.mlp(keras.Input((90,)), (200, 80), "top")
    """
    limits.LAYERS.check(len(sizes), name)
    for i, units in enumerate(sizes):
        if isinstance(activation, type):
            hidden = Dense(units, name=f"{name}_{i}")(hidden)
            hidden = activation(name=f"{name}_{i}_activation")(hidden)
        else:
            hidden = Dense(units, activation, name=f"{name}_{i}")(hidden)
    return hidden
