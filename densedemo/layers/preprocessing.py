"""Keras's preprocessing layers, which keep what `adapt` has taught them outside their weights."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakSet

import keras
import numpy as np

from densedemo.comm.base import Communicator
from densedemo.errors import SharedError

_traced: WeakSet[keras.Layer] = WeakSet()


def layers_in(model: keras.Layer) -> list[keras.Layer]:
    """The model and all layers inside it. Keras lists only those of models, and not of other layers."""
    found = {id(model): model}
    for layer in (pending := [model]):
        for inner in _layers_among(vars(layer)):
            if id(inner) not in found:
                found[id(inner)] = inner
                pending.append(inner)
    return list(found.values())


def _layers_among(value: Any, depth: int = 4) -> Iterator[keras.Layer]:
    """Looks into lists, tuples and dicts, to a depth that also ends any circle among them."""
    if isinstance(value, keras.Layer):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(each, str | int):  # a vocabulary may have millions
                yield from _layers_among(each, depth - 1)


def has_been_traced(layer: keras.Layer) -> bool:
    """Whether a step's graph holds what the layer has learnt, and would not see it change."""
    return layer in _traced


def after_loading(model: keras.Model) -> None:
    """Normalization computes with copies of its weights."""
    for layer in layers_in(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()


def check_adapted_alike(comm: Communicator, model: keras.Model) -> None:
    """A collective, which is called before a step of the model is traced."""
    layers = [layer for layer in layers_in(model) if hasattr(layer, "adapt")]
    _traced.update(layers)
    if comm.process_count > 1:
        everyone = comm.gather(lambda: list(map(_learnt_by, layers)))
        for layer, ((digest, numbers), *others) in zip(
            layers, zip(*everyone, strict=True), strict=True
        ):
            if any(d != digest or not np.allclose(n, numbers, 1e-4, 1e-6) for d, n in others):
                raise SharedError(
                    f"layer {layer.name!r} is adapted differently in the processes, which would "
                    "train different models. Adapt it on the same data in all of them."
                )


def _learnt_by(layer: Any) -> tuple[str, list[float]]:
    """A digest of what must be equal, and the numbers that may differ by rounding."""
    vocabulary = layer.get_vocabulary() if hasattr(layer, "get_vocabulary") else None
    parts = [getattr(layer, "bin_boundaries", None) or [], *layer.weights]
    numbers = np.concatenate([np.ravel(part) for part in parts], dtype=float).tolist()
    return hashlib.sha256(repr((vocabulary, len(numbers))).encode()).hexdigest(), numbers
