"""The vocabularies of Keras's lookup layers and the bins of `Discretization`, as a checkpoint's arrays.

They decide which key or column a value gets, so weights mean nothing without them. Keras keeps them
outside a model's weights and, if they were adapted or read from a file, outside its config too.
"""

import re
from itertools import pairwise

import keras
import numpy as np

from densedemo.arrays import Array
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.format.storage import DamagedError
from densedemo.errors import DenseDemoError
from densedemo.layers import preprocessing

# One layer's arrays: "text" and "lengths", or "integers", perhaps with "idf"; or "boundaries".
Vocabulary = dict[str, Array]
_PREFIX = "vocabularies/"


def arrays_of(model: keras.Model) -> dict[str, Array]:
    """Returns the arrays that a checkpoint stores of the model's vocabularies, by name."""
    return {
        f"{_PREFIX}{number}/{layer.name}/{part}": array
        for number, layer in enumerate(_layers_of(model))
        for part, array in _read(layer).items()
    }


def missing_from(model: keras.Model) -> list[str]:
    """Returns the names of the layers that have not been adapted or given a vocabulary."""
    return [layer.name for layer in _layers_of(model) if _is_empty(layer)]


def layers_match(checkpoint: Checkpoint, model: keras.Model) -> bool:
    """Returns whether both have the same layers with vocabularies, or one of them has none.

    Like weights they go by order, because Keras numbers their names.
    """
    ours = [_unnumbered(layer.name) for layer in _layers_of(model)]
    saved = [_unnumbered(name) for _, name in _layers_saved_in(checkpoint)]
    return not ours or not saved or ours == saved


def restore(checkpoint: Checkpoint, model: keras.Model) -> None:
    """Gives the saved vocabularies to a model that trains on. One that only adds to the saved end stays."""
    differing = _differing(checkpoint, model, may_extend=True)
    for layer, _ in differing:
        if preprocessing.has_been_traced(layer):
            raise DenseDemoError(
                f"layer {layer.name!r} has another vocabulary than in {checkpoint.path}, and the model "
                "has already run with it. Restore before the first step, or into a new model."
            )
    _assign(checkpoint, differing)


def load(checkpoint: Checkpoint, model: keras.Model) -> None:
    """Gives a new model exactly the checkpoint's vocabularies."""
    _assign(checkpoint, _differing(checkpoint, model, may_extend=False))


def check_same(checkpoint: Checkpoint, model: keras.Model) -> None:
    """Refuses a model with other vocabularies than the checkpoint's, and changes nothing."""
    if differing := _differing(checkpoint, model, may_extend=False):
        layer, _ = differing[0]
        raise DenseDemoError(
            f"layer {layer.name!r} has another vocabulary than in {checkpoint.path}. Restore that "
            "checkpoint into the model first."
        )


def check_same_by_name(checkpoint: Checkpoint, model: keras.Model) -> None:
    """Refuses a warm start if a layer numbers its values otherwise than the saved layer of its name."""
    saved = dict(_saved_in(checkpoint))
    for layer in _layers_of(model):
        if layer.name in saved and not _starts_with(_read(layer), saved[layer.name]):
            raise DenseDemoError(
                f"layer {layer.name!r} numbers its values otherwise than in {checkpoint.path}, so they "
                "would read each other's rows. Give it the old vocabulary with the new values at its "
                "end, or give it and its table new names to start them afresh."
            )


def _assign(checkpoint: Checkpoint, pairs: list[tuple[keras.Layer, Vocabulary]]) -> None:
    for layer, saved in pairs:
        try:
            _write(layer, saved)
        except (ValueError, RuntimeError, TypeError, KeyError) as error:
            raise DenseDemoError(
                f"layer {layer.name!r} cannot take its vocabulary from {checkpoint.path} "
                f"({str(error)[:200]}). Build the layer as it was in training."
            ) from error


def _differing(
    checkpoint: Checkpoint, model: keras.Model, may_extend: bool
) -> list[tuple[keras.Layer, Vocabulary]]:
    """Returns each layer whose vocabulary is not the saved one, with that one, unless that is empty."""
    layers = _layers_of(model)
    saved = _saved_in(checkpoint)
    if not layers_match(checkpoint, model):
        raise DenseDemoError(
            f"{checkpoint.path} does not fit: the layers with a vocabulary are "
            f"{[name for name, _ in saved]} there, and {[layer.name for layer in layers]} here. Use "
            "the model that it was trained with."
        )
    agrees = _starts_with if may_extend else _equals
    return [
        (layer, theirs)
        for layer, (_, theirs) in zip(layers, saved, strict=False)  # Either may have none at all.
        if any(map(np.size, theirs.values())) and not agrees(_read(layer), theirs)
    ]


def _equals(ours: Vocabulary, saved: Vocabulary) -> bool:
    return ours.keys() == saved.keys() and all(np.array_equal(ours[n], saved[n]) for n in saved)


def _starts_with(ours: Vocabulary, saved: Vocabulary) -> bool:
    return _equals({n: array[: np.size(saved.get(n, ()))] for n, array in ours.items()}, saved)


def _layers_of(model: keras.Model) -> list[keras.Layer]:
    return [
        layer
        for layer in preprocessing.layers_in(model)
        if hasattr(layer, "lookup_table") or isinstance(layer, keras.layers.Discretization)
    ]


def _is_empty(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.Discretization):
        return layer.bin_boundaries is None
    return not layer.lookup_table.size()


def _unnumbered(name: str) -> str:
    return re.sub(r"_[0-9]+$", "", name)


def _layers_saved_in(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Returns the number and the name of each saved layer."""
    names = [info.name for info in checkpoint.manifest.arrays if info.name.startswith(_PREFIX)]
    paths = [name.split("/") for name in names]
    if any(len(path) != 4 for path in paths):
        raise DamagedError(checkpoint.path, "has a vocabulary that makes no sense")
    return list(dict.fromkeys((number, layer) for _, number, layer, _ in paths))


def _saved_in(checkpoint: Checkpoint) -> list[tuple[str, Vocabulary]]:
    """Returns the name and the vocabulary of each saved layer, in order."""
    saved: dict[tuple[str, str], Vocabulary] = {place: {} for place in _layers_saved_in(checkpoint)}
    for name, array in checkpoint.arrays(_PREFIX):
        number, layer, part = name.split("/")
        saved[number, layer][part] = array
    return [(layer, vocabulary) for (_, layer), vocabulary in saved.items()]


def _read(layer: keras.Layer) -> Vocabulary:
    """Returns a layer's vocabulary. `get_vocabulary` would fail on some tokens, and shorten others."""
    if isinstance(layer, keras.layers.Discretization):
        bins = [] if _is_empty(layer) else layer.bin_boundaries
        return {"boundaries": np.array(bins, np.float64)}
    if _is_empty(layer):
        return {"integers": np.zeros(0, np.int64)}
    keys, values = (tensor.numpy() for tensor in layer.lookup_table.export())
    tokens = values[np.argsort(keys)] if layer.invert else keys[np.argsort(values)]
    idf = {"idf": layer.idf_weights.numpy()} if layer.output_mode == "tf_idf" else {}
    if tokens.dtype != object:
        return {"integers": tokens.astype(np.int64), **idf}
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
    return {"text": np.frombuffer(b"".join(tokens), np.uint8), "lengths": lengths, **idf}


def _write(layer: keras.Layer, saved: Vocabulary) -> None:
    if isinstance(layer, keras.layers.Discretization):
        layer.bin_boundaries = saved["boundaries"].tolist()
        return
    # With the special tokens in front, Keras takes the idf weights as they are.
    special = [layer.oov_token] * layer.num_oov_indices
    if layer.mask_token is not None and layer.output_mode == "int":
        special.insert(0, layer.mask_token)
    if "text" in saved:
        text = saved["text"].tobytes()
        bounds = [0, *np.cumsum(saved["lengths"]).tolist()]
        tokens = np.array(special + [text[start:end] for start, end in pairwise(bounds)], object)
    else:
        tokens = np.array(special + saved["integers"].tolist(), layer.vocabulary_dtype)
    layer.set_vocabulary(tokens, saved["idf"][: len(tokens)] if "idf" in saved else None)
