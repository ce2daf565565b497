"""What tests/test_layout.py runs beside a copy of the package that lacks some optional folders.

Its arguments name those. It writes what it has seen to `seen.json`, and the tests judge that.
"""

import contextlib
import importlib
import io
import json
import os
import pkgutil
import sys
from pathlib import Path

import numpy as np

import densedemo
from densedemo import cli, startup
from tests.support import internals

NOT_REFUSED = "it was not refused"
TINY = ["--use_synthetic_data", "--steps=3", "--dense_units=4", "--num_dense_layers=1"]


def import_everything():
    """Returns the failures, but not those for another project's package, such as PyTorch."""
    failures = []
    for module in pkgutil.walk_packages(densedemo.__path__, "densedemo."):
        try:
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
        except ImportError as error:
            if (error.name or "densedemo").startswith("densedemo"):
                failures.append(f"{module.name}: {error}")
    return failures


def refusal(action):
    """Returns the message with which the action fails."""
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            action()
        except (densedemo.DenseDemoError, AttributeError, SystemExit) as error:
            return f"{printed.getvalue()}{error}"
    return NOT_REFUSED


def start_as_a_pod():
    cluster = {"chief": ["localhost:1"], "worker": ["localhost:2"], "ps": ["localhost:3"]}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "chief"}})
    startup.detect_launch(in_program=True)


# For each optional folder, ways to ask for what it adds.
FEATURES = {
    "baselines": {
        "--tf": lambda: internals.parse(["--tf"]),
        "--engine=nvidia": lambda: internals.parse(["--engine=nvidia"], "run_sok_horovod"),
    },
    "planning": {
        "--placement=auto": lambda: internals.parse(["--placement=auto"]),
        "place_tables": lambda: densedemo.place_tables,
        "plan": lambda: cli.main(["plan"]),
    },
    "ps": {"--num_ps": lambda: internals.parse(["--num_ps=1"]), "TF_CONFIG": start_as_a_pod},
}


def main(*removed):
    # An editable install would find the removed folders in its checkout.
    sys.meta_path[:] = [f for f in sys.meta_path if "editable" not in getattr(f, "__module__", "")]
    densedemo.init(device="cpu", num_devices=2, kernels="portable")
    import keras

    seen = {"registered_by_init": list(keras.saving.get_custom_objects())}
    seen["loaded_model_gives"] = keras.models.load_model("m.keras")(np.eye(3)).numpy().tolist()
    seen["import_failures"] = import_everything()
    seen["losses"] = internals.train([*TINY, "--kernels=portable", "--placement=whole"])["losses"]
    seen["public_names"] = densedemo.__all__
    seen["refusals"] = {
        feature: refusal(action)
        for folder in removed
        for feature, action in FEATURES[folder].items()
    }
    ours = [module for name, module in sys.modules.items() if name.split(".")[0] == "densedemo"]
    seen["files"] = [module.__file__ for module in ours]
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
