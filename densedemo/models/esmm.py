"""ESMM (Ma et al., 2018): a conversion needs a click, so its chance is the product of two towers'.

Both are trained on all impressions. The first label is the click, and each other is a conversion.
"""

from dataclasses import dataclass
from typing import Any

import densedemo
from densedemo.features.names import identifier
from densedemo.flags import flag
from densedemo.models.catalog import ModelConfig, layer_sizes


@dataclass(frozen=True)
class Config(ModelConfig):
    esmm_tower: tuple[int, ...] = flag(
        (360, 200, 80), "esmm: the layers for each label", layer_sizes
    )


def build(spec: densedemo.ModelSpec) -> Any:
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
        outputs[name] = -ops.logsumexp(ops.stack([-a, -b, -a - b], axis=2), axis=2)
        outputs[f"{name}_given_{click}"] = b
    return keras.Model(inputs, outputs, name="esmm")
