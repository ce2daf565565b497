"""Keras's preprocessing layers, which keep what `adapt` has taught them outside their weights."""

import hashlib
from typing import Any

import keras
import numpy as np

from densedemo.comm.base import Communicator
from densedemo.errors import SharedError


def layers_in(model: keras.Layer) -> list[keras.Layer]:
    """The model and all layers inside it. Keras lists only those of models, and not of other layers."""
    found = {id(model): model}
    for layer in (pending := [model]):
        for value in vars(layer).values():
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, keras.Layer) and id(inner) not in found:
                    found[id(inner)] = inner
                    pending.append(inner)
    return list(found.values())


def after_loading(model: keras.Model) -> None:
    """Normalization computes with copies of its weights."""
    for layer in layers_in(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()


def check_adapted_alike(comm: Communicator, model: keras.Model) -> None:
    """A collective."""
    if comm.process_count > 1:
        layers = [layer for layer in layers_in(model) if hasattr(layer, "adapt")]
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
