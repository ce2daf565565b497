"""Programs for the shared launches. They import late, because a launch joins before TensorFlow loads."""

import io
from contextlib import redirect_stderr, redirect_stdout

from tests.support import internals


def _fresh_engine():
    import keras

    keras.config.set_dtype_policy("float32")  # An earlier job may have left another.
    return internals.use_engine("native")


def long_lived_leg(arguments):
    from tests.support import long_lived

    _fresh_engine()
    long_lived.run_cases(*arguments)
    return "passed"


def placed_leg(arguments):
    from tests.support import placed_models

    _fresh_engine()
    placed_models.run_cases(*arguments)
    return "passed"


def find_on_several_owners(_):
    from densedemo import Table
    from tests.support.stores import assert_finds_what_was_inserted

    placed = [{"placement": "hashed"}, {"rows": 9, "first_key": -2, "placement": "replicated"}]
    for options in ({}, *placed):
        assert_finds_what_was_inserted(_fresh_engine().store, Table("t", 2, **options))
    return "passed"


def generate_and_train(runner, data_flags, legs, flags):
    """Writes the file that `flags[0]` names, and returns the record and the output of a run for each leg."""
    from tests.support.data import tool

    filename = flags[0].removeprefix("--data_filename=")
    _fresh_engine().comm.on_first(lambda: tool("gen-data", *data_flags, f"--filename={filename}"))
    runs = []
    for leg in legs:
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            record = internals.train([*flags, *leg], runner)
        runs.append((record, output.getvalue()))
    return runs


def fit_placed_tables(_):
    """Returns what this process has printed."""
    import keras
    import numpy as np
    import pytest

    import densedemo

    comm = _fresh_engine().comm
    keys = np.arange(40).reshape(20, 2) % 3

    def build(placement):
        inputs = keras.Input((2,), dtype="int64")
        table = densedemo.Table("t", 8, rows=3, placement=placement)
        return keras.Model(inputs, keras.ops.sum(densedemo.Embedding(table, "sum")(inputs), axis=1))

    def fitted(model):
        model.compile(densedemo.Optimizer("adagrad", 0.1), "mse")
        model.fit(keys, np.ones(20) * comm.process_index, epochs=2, verbose=0, shuffle=False)
        return model(keys).numpy()

    with redirect_stdout(io.StringIO()) as output:
        planned, plain = build("auto"), build("rows")
        assert densedemo.place_tables(planned, [keys]) == {"t": "replicated"}
        start = planned.get_weights()
        np.testing.assert_allclose(fitted(planned), fitted(plain), atol=1e-6)
        with pytest.raises(densedemo.DenseDemoError, match="placed as rows, and 't' is replicated"):
            planned.set_weights(plain.get_weights())
        planned.set_weights(start)
        np.testing.assert_array_equal(planned(keys), build("auto")(keys))
        with pytest.raises(densedemo.DenseDemoError, match="placed a table differently"):
            build("hashed" if comm.is_first else "whole")(keys)
    return output.getvalue()
