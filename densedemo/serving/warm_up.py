"""Writes the requests that a server replays before it takes traffic, in TensorFlow Serving's format."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.data.format.datafile import DataFile
from densedemo.serving import made_up
from densedemo.serving.manifest import WARM_UP
from densedemo.serving.saved_model import ServedModel
from densedemo.training.inputs.tensors import as_batch

_SAMPLES = 64
Request = Mapping[str, Tensor]


def write(served: ServedModel, file: DataFile, folder: Path) -> str:
    """Writes a request for each signature, and returns a line about them.

    A data file has only keys. So raw ids are made up, in lists that are as long as the samples' own.
    """
    x = as_batch(file.read(slice(0, min(file.samples, _SAMPLES))), file.schema)[0]
    requests: dict[str, Request | None] = {
        name: inputs.request_for(x) for name, inputs in served.signatures.items()
    }
    if raw := served.raw:
        lists = (feature.name for feature in raw.schema.list_features)
        lengths = {name: x[name].row_lengths().numpy() for name in lists if name in x}
        values = made_up.raw_values(raw, min(file.samples, _SAMPLES), lengths)
        default = made_up.raw_request(raw, values)
        for name, inputs in served.signatures.items():
            if name not in ("keys", "padded_keys") and inputs.specs.keys() <= default.keys():
                requests[name] = {each: default[each] for each in inputs.specs}
        requests["examples"] = made_up.example_request(raw, values)
        if ranking := served.ranking:
            requests["rank"] = {
                n: v if n in ranking.candidates else v[:1] for n, v in default.items()
            }
    # A server refuses a model whose warm-up fails, and a model of the user's own may refuse made-up ids.
    sound = {name: each for name, each in requests.items() if each and served.takes(name, each)}
    (folder / WARM_UP).parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as writer:
        for name, request in sound.items():
            writer.write(_prediction_log(name, request))
    return f"Warm-up requests: {', '.join(sound) or 'none'}"


def _prediction_log(signature: str, request: Request) -> bytes:
    """Returns a serialized `PredictionLog`, whose classes TensorFlow itself lacks."""
    fields = [_field(1, _field(3, signature.encode()))]  # model_spec.signature_name
    for name, tensor in request.items():
        proto = tf.make_tensor_proto(np.asarray(tensor), tensor.dtype).SerializeToString()
        fields.append(_field(2, _field(1, name.encode()) + _field(2, proto)))  # an entry of inputs
    return _field(6, _field(1, b"".join(fields)))  # predict_log.request


def _field(number: int, content: bytes) -> bytes:
    """Returns a field that has a length. It differs from the one of a `BytesList` only in its first byte."""
    return bytes([number << 3 | 2]) + tf.train.BytesList(value=[content]).SerializeToString()[1:]
