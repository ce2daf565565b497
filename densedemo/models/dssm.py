"""Two towers (Huang et al., 2013), trained by a softmax over the batch's items (Yi et al., 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass

import densedemo
from densedemo.arrays import Tensor
from densedemo.console import positive_float
from densedemo.flags import flag
from densedemo.models.catalog import Model, ModelConfig, SyntheticData, layers_flag, names

SYNTHETIC_DATA = SyntheticData(history=50)


@dataclass(frozen=True)
class Config(ModelConfig):
    dssm_item: tuple[str, ...] | None = flag(
        None,
        "dssm: the features of the item tower, separated by commas and with the item's id "
        "first; all others go to the query tower "
        "(default: the feature that shares its table with a list, or the second of two slots)",
        names,
    )
    dssm_tower: tuple[int, ...] = layers_flag(
        (128, 64),
        "dssm: the units of each layer of a tower; the last layer is linear, and gives the "
        "tower's vector",
    )
    dssm_temperature: float = flag(
        0.1,
        "dssm: what the cosine of a query and an item is divided by before the softmax",
        positive_float,
    )


def build(spec: densedemo.ModelSpec) -> Model:
    import keras

    flags: Config = spec.flags
    if spec.labels[0].is_real:
        raise densedemo.DenseDemoError(
            f"dssm learns from the samples whose first label is 1, and {spec.labels[0].name} is any "
            "number. Convert the data with a binary --label, and give that number as --weight."
        )
    inputs = spec.inputs()
    vectors = spec.embed(inputs, flags.embedding_vec_size or 16)
    singles = [feature.name for feature in spec.features if not feature.is_list]
    of_item = _with_crosses(spec, flags.dssm_item or _usual_item(spec))
    of_query = [name for name in (*vectors, *vectors.number_inputs) if name not in of_item]
    if not (of_item and of_item[0] in singles and spec.nnz == 1 and of_query):
        raise densedemo.DenseDemoError(
            f"dssm needs --dssm_item: the item's id, one of {', '.join(singles)}, and then its other "
            "features. At least one feature must be left for the query."
        )

    def tower(features: Sequence[str], name: str) -> Tensor:
        hidden = densedemo.mlp(vectors.joined(features), flags.dssm_tower[:-1], name)
        return densedemo.Dense(flags.dssm_tower[-1], name=f"{name}_vector")(hidden)

    key = (
        inputs[of_item[0]] if of_item[0] in inputs else inputs["keys"][:, singles.index(of_item[0])]
    )
    softmax = densedemo.InBatchSoftmax(flags.dssm_temperature, of_item, name="softmax")
    return keras.Model(
        inputs, softmax([tower(of_query, "query"), tower(of_item, "item"), key]), name="dssm"
    )


def _with_crosses(spec: densedemo.ModelSpec, of_item: tuple[str, ...]) -> tuple[str, ...]:
    """Adds the crosses of the item's features, and refuses a cross that would need both towers."""
    features = {feature.name for feature in spec.features}
    for cross in (feature for feature in spec.features if feature.is_cross):
        members = set(cross.crossing.members)
        if members & set(of_item) or cross.name in of_item:
            if not members & features <= set(of_item) or not (
                members <= features or cross.name in of_item
            ):
                raise densedemo.DenseDemoError(
                    f"each tower of dssm sees only its own features, and {cross.name} combines the item's "
                    "with others. Leave that cross out, or name all its columns in --dssm_item."
                )
            of_item = tuple(dict.fromkeys((*of_item, cross.name)))
    return of_item


def _usual_item(spec: densedemo.ModelSpec) -> tuple[str, ...]:
    """Returns the item's features where the data leaves no doubt, and else none."""
    singles = [feature for feature in spec.features if not feature.is_list]
    shared = {feature.table for feature in spec.features if feature.is_list}
    candidates = tuple(feature.name for feature in singles if feature.table in shared)
    if candidates == ("category", "item"):  # the samples of `convert din`
        return "item", "category"
    if [feature.name for feature in singles] == ["slot_0", "slot_1"] and not candidates:
        return ("slot_1",)
    return candidates if len(candidates) == 1 else ()
