"""ESMM (Ma et al., 2018): a conversion needs a click, so its chance is the product of two towers'.

Both are trained on all impressions. The first label is the click, and each other is a conversion.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

import densedemo
from densedemo.arrays import Array
from densedemo.data.features import Label
from densedemo.data.names import identifier
from densedemo.models.catalog import Model, ModelConfig, layers_flag


@dataclass(frozen=True)
class Config(ModelConfig):
    esmm_tower: tuple[int, ...] = layers_flag(
        (360, 200, 80), "esmm: the units of each hidden layer of the tower that every label has"
    )


def check_labels(labels: Sequence[Label], chunks: Iterable[Array], data_name: str) -> None:
    """Refuses training data with a conversion but no click.

    The model gives no conversion a higher chance than its click, so such a sample would raise the
    click's. Each chunk has the labels of some training samples, as `[samples, labels]`.
    """
    if len(labels) < 2 or any(label.is_real for label in labels):
        return  # `build` says what is wrong with these
    unclicked, total = np.zeros((2, len(labels)), np.int64)
    for labels_or_nan in chunks:
        blanks = np.isnan(labels_or_nan)
        if (left_out := (blanks & (labels_or_nan[:, :1] == 0)).any(axis=0)).any():
            name = labels[int(left_out.argmax())].name
            raise densedemo.DenseDemoError(
                f"esmm learns {name} on all samples, and in {data_name} it is blank where there was no "
                f"{labels[0].name}. Write 0 there, or use --model=mmoe, which leaves blanks out."
            )
        chunk = np.where(blanks, np.arange(len(labels)) == 0, labels_or_nan)  # A blank is no fault.
        unclicked += np.count_nonzero(chunk[chunk[:, 0] == 0], axis=0)
        total += np.count_nonzero(chunk, axis=0)
    counts = [
        f"{count:,} of the {positives:,} samples with {label.name}"
        for label, count, positives in zip(labels, unclicked, total, strict=True)
        if count
    ]
    if counts:
        raise densedemo.DenseDemoError(
            f"esmm cannot express a conversion without a click, and in {data_name}, "
            f"{' and '.join(counts)} have no {labels[0].name}. Name the click first in --label, "
            "mend those rows, or use --model=mmoe, whose labels are independent."
        )


def build(spec: densedemo.ModelSpec) -> Model:
    import keras
    from keras import ops

    flags: Config = spec.flags
    click, *conversions = names = [label.name for label in spec.labels]
    if not conversions or any(label.is_real for label in spec.labels):
        raise densedemo.DenseDemoError(
            f"esmm needs binary labels, a click and then its conversions, and this data has "
            f"{', '.join(names)}. Convert it with --label CLICK,CONVERSION."
        )
    inputs = spec.inputs()
    features = spec.embed(inputs, flags.embedding_vec_size or 18).joined()
    logits = spec.outputs(
        [densedemo.mlp(features, flags.esmm_tower, f"tower_{identifier(n)}") for n in names]
    )
    outputs = {click: logits[click]}
    for name in conversions:
        a, b = logits[click], logits[name]
        # The logit of sigmoid(a) × sigmoid(b), without leaving logarithms.
        outputs[name] = -ops.logsumexp(ops.stack([-a, -b, -a - b], axis=2), axis=[2])
        outputs[f"{name}_given_{click}"] = b
    return keras.Model(inputs, outputs, name="esmm")
