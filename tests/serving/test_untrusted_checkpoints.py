"""Nothing in a checkpoint makes a command import or run code."""

import sys

import numpy as np
import pytest

import densedemo
from densedemo.checkpoint.format.manifest import with_checksum
from tests.support import checkpoints, data, feed
from tests.support.tiers import on_native_kernels

MODULE = "open('marker', 'w').close()\nfrom densedemo.models.demo import build\n"


def rewrite_notes(folder, change):
    path = checkpoints.newest(folder)
    fields = checkpoints.manifest_of(path)
    del fields["crc32"]
    change(fields["notes"])
    (path / "checkpoint.json").write_bytes(with_checksum(fields))


def test_only_the_command_line_names_a_module(small_data, here, train, refused, monkeypatch):
    train("--steps=0", "--num_dense_layers=0", "--checkpoint_dir=ckpt")
    rewrite_notes("ckpt", lambda notes: notes["run"]["flags"].update(model="planted:build"))
    (here / "planted.py").write_text(MODULE)
    monkeypatch.syspath_prepend(here)
    scoring = ["predict", "ckpt", "--data_filename=data.file", "--output=s.csv"]
    for command in (scoring, ["export", "ckpt", "--output=model"]):
        message = refused(*command)
        assert "'planted:build'" in message and "Pass --model" in message
    with pytest.raises(densedemo.DenseDemoError, match="as `model`"):
        densedemo.export("ckpt", "model")
    assert "planted" not in sys.modules
    assert data.tool(*scoring, "--model=planted:build") == 0
    assert sys.modules.pop("planted") and (here / "marker").exists()


def described(module, name, config, alias=None):
    return {"module": module, "class_name": name, "config": config, "registered_name": alias}


def calling(function):
    return described("keras.layers", "Lambda", {"function": function, "arguments": {}})


@pytest.mark.parametrize(
    "part",
    [
        described("planted", "Layer", {}),
        described("keras_hub.planted", "Layer", {}),
        described("keras.src.backend.torch.layer", "TorchLayer", {}),
        described("keras.layers", "TFSMLayer", {"filepath": "elsewhere"}),
        described("keras.layers", "TFSMLayer", {"filepath": "elsewhere"}, "densedemo>Embedding"),
        described("keras.layers", "TorchModuleWrapper", {"module": ""}),
        {"class_name": "Lambda", "config": {"function": ["", None, None]}},
        calling({"class_name": "__lambda__", "config": {"code": ""}}),
        calling(described("keras.config", "function", "enable_unsafe_deserialization")),
        calling(described("keras.models", "function", "load_model")),
        calling(described("keras.layers", "function", "deserialize")),
        calling(described("builtins", "function", "print")),
    ],
)
def test_keras_never_sees_a_config_that_names_more_than_parts_of_models(cluster, monkeypatch, part):
    from densedemo.serving.keras_config import model_from

    monkeypatch.setattr("keras.saving.deserialize_keras_object", pytest.fail)
    with pytest.raises(ValueError, match=r"no built-in part|holds code"):
        model_from(described("keras", "Sequential", {"layers": [part]}))


def test_ordinary_parts_of_keras_come_from_a_config(cluster):
    import keras

    from densedemo.checkpoint.contents import keras_config
    from densedemo.serving.keras_config import model_from

    given = keras.Input((4,))
    hidden = keras.layers.Dense(
        4,
        # The oldest Keras cannot read its own config of a layer that serves as an activation.
        "leaky_relu" if keras.__version__ == "3.9.2" else keras.layers.LeakyReLU(),
        kernel_regularizer="l2",
        kernel_constraint="non_neg",
        bias_initializer=keras.initializers.Constant(0.5),
    )(given)
    hidden = keras.Sequential([keras.layers.Lambda(keras.ops.tanh), keras.layers.Dense(3, "gelu")])(
        hidden
    )
    model = keras.Model(given, keras.ops.sum(hidden[..., 1:] * np.float32([2, 3]), axis=1))
    copy, x = model_from(keras_config(model)), np.float32([[1, -2, 3, 4]])
    copy.set_weights(model.get_weights())
    np.testing.assert_array_equal(copy(x), model(x))


@on_native_kernels
def test_densedemos_own_layers_come_from_a_config(engine, here):
    import keras

    from densedemo.checkpoint.contents import keras_config
    from densedemo.serving.keras_config import model_from

    feed.write(here)
    spec = densedemo.Reader("feed.file", 30).spec
    inputs = spec.inputs()
    vectors = spec.embed(inputs, width=4, sequences=["seen"], wide=True)
    interest = densedemo.TargetAttention()([vectors["video"], vectors["seen"]])
    joined = keras.layers.Concatenate()([vectors.joined(), interest])
    hidden = densedemo.mlp(densedemo.SyncBatchNormalization()(joined), [4], "shared")
    model = keras.Model(inputs, spec.outputs(hidden))
    assert list(map(type, model_from(keras_config(model)).layers)) == list(map(type, model.layers))
