"""Keras's preprocessing layers, which keep what `adapt` has taught them outside their weights."""

import hashlib
from collections.abc import Iterator, Mapping

import keras
import numpy as np

from densedemo.comm.base import Communicator
from densedemo.errors import SharedError

_TRACED = "_densedemo_traced"  # An attribute of the layers that are part of a step's graph.


def layers_in(model: keras.Layer) -> list[keras.Layer]:
    """Returns the model and all layers inside it. Keras lists those of models, but not of other layers."""
    layers = [model]
    seen = {id(model)}
    for layer in layers:  # The list grows as it is walked.
        for inner in _layers_among(vars(layer)):
            if id(inner) not in seen:
                seen.add(id(inner))
                layers.append(inner)
    return layers


def _layers_among(value: object, depth: int = 4) -> Iterator[keras.Layer]:
    """Yields the layers in nested lists, tuples and dicts. The depth also ends any circle among those."""
    if isinstance(value, keras.Layer):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(item, str | int):  # A vocabulary may have millions.
                yield from _layers_among(item, depth - 1)


def has_been_traced(layer: keras.Layer) -> bool:
    """Returns whether a step's graph holds what the layer has learnt, and would not see it change."""
    return getattr(layer, _TRACED, False)


def after_loading(model: keras.Model) -> None:
    """Makes `Normalization` layers, which compute with copies of their weights, use newly assigned ones."""
    for layer in layers_in(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()


def check_adapted_alike(comm: Communicator, model: keras.Model) -> None:
    """Refuses layers that the processes have adapted differently, and marks them all as traced.

    It is a collective, to be called before a step of the model is traced.
    """
    layers = [layer for layer in layers_in(model) if hasattr(layer, "adapt")]
    for layer in layers:
        setattr(layer, _TRACED, True)
    if comm.process_count == 1:
        return
    first, *others = comm.gather(lambda: list(map(_adapted_state, layers)))
    for i, layer in enumerate(layers):
        digest, numbers = first[i]
        for other_digest, other_numbers in (states[i] for states in others):
            if other_digest != digest or not np.allclose(other_numbers, numbers, 1e-4, 1e-6):
                raise SharedError(
                    f"layer {layer.name!r} is adapted differently in the processes, which would "
                    "train different models. Adapt it on the same data in all of them."
                )


def _adapted_state(layer: keras.Layer) -> tuple[str, list[float]]:
    """Returns a digest of what must be equal, and the numbers that may differ by rounding."""
    vocabulary = layer.get_vocabulary() if hasattr(layer, "get_vocabulary") else None
    parts = [getattr(layer, "bin_boundaries", None) or [], *layer.weights]
    numbers = np.concatenate([np.ravel(part) for part in parts], dtype=float).tolist()
    return hashlib.sha256(repr((vocabulary, len(numbers))).encode()).hexdigest(), numbers
