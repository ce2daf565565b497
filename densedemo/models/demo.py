"""The tutorial's model: a vector for every key, flattened, through ReLU layers to one logit."""

from dataclasses import dataclass

import densedemo
from densedemo import limits
from densedemo.console import natural, up_to
from densedemo.flags import flag
from densedemo.models.catalog import DEFAULT_MODEL, Model, ModelConfig

NAME = DEFAULT_MODEL


@dataclass(frozen=True)
class Config(ModelConfig):
    num_dense_layers: int = flag(
        6, "densedemo: the number of hidden ReLU layers", up_to(limits.LAYERS, natural)
    )
    dense_units: int = flag(1024, "densedemo: the units of each hidden layer", up_to(limits.UNITS))


def build(spec: densedemo.ModelSpec) -> Model:
    import keras

    flags: Config = spec.flags
    if spec.lists or not spec.slots:
        raise densedemo.DenseDemoError(
            "the densedemo model needs slots of fixed length, and this data has lists or no keys. "
            "Use --model=dlrm, which pools lists."
        )
    keys = spec.input("keys")
    table = spec.table("embedding", flags.embedding_vec_size or 4)
    hidden = keras.layers.Flatten()(densedemo.Embedding(table, name="embedding")(keys))
    hidden = densedemo.mlp(hidden, [flags.dense_units] * flags.num_dense_layers, "dense")
    return keras.Model({"keys": keys}, spec.outputs(hidden), name="densedemo")
