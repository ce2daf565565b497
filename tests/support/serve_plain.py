"""Serves SavedModels with TensorFlow alone: `python serve_plain.py REQUESTS.json ANSWERS.json`."""

import json
import sys
from functools import cache
from pathlib import Path

sys.modules["densedemo"] = None  # importing it would now fail

import tensorflow as tf  # noqa: E402

load = cache(tf.saved_model.load)
answers = {}
for name, (folder, signature, columns) in json.loads(Path(sys.argv[1]).read_text()).items():
    model = load(folder)
    serve = model.signatures[signature]
    specs = serve.structured_input_signature[1]
    try:
        outputs = serve(**{n: tf.constant(values, specs[n].dtype) for n, values in columns.items()})
        answers[name] = {n: output.numpy().tolist() for n, output in outputs.items()}
    except tf.errors.InvalidArgumentError as error:
        answers[name] = error.message
Path(sys.argv[2]).write_text(json.dumps(answers))
