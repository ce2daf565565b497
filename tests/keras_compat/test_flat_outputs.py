"""Which outputs Keras's losses and metrics would average along the batch."""

import pytest
import tensorflow as tf

from densedemo.keras_compat.losses import lacks_last_axis


@pytest.mark.parametrize(
    ("labels", "outputs", "expected"),
    [
        ({"click": [3]}, {"aux": [3, 8], "click": [3]}, True),
        ({"click": [3]}, {"aux": [3, 8], "click": [3, 1]}, False),
        ({"aux": [3], "click": [3, 1]}, {"aux": [3, 8], "click": [3]}, False),
    ],
)
def test_labels_meet_their_own_output(labels, outputs, expected):
    labels, outputs = ({k: tf.zeros(shape) for k, shape in d.items()} for d in (labels, outputs))
    assert lacks_last_axis(labels, outputs) == expected
