"""Builds a model from the Keras config in a checkpoint, which may come from anybody.

Keras imports some of the modules that a config names, and has layers that load files or call any of
its functions. So a config is checked whole before Keras sees it. It may name only Keras's own parts
of models, and classes that this process has registered already, as `init` does with densedemo's.
"""

import sys
from typing import Any

import keras

from densedemo.embedding.table import LIFETIME_OPTIONS
from densedemo.tiers import TIER_FLAGS

# The options of a table that change no score, and that not all kernels have.
OF_TRAINING = (*LIFETIME_OPTIONS, "dtype")
_PLAIN_VALUES = [
    f"__{name}__"
    for name in ("keras_tensor", "tensor", "numpy", "bytes", "ellipsis", "slice", "tuple")
]
# The packages in which Keras defines what only computes. Its layers that load files are elsewhere.
_OF_FUNCTIONS = ("keras.src.activations.", "keras.src.ops.")
_OF_CLASSES = (
    *_OF_FUNCTIONS,
    *("keras.src.layers.", "keras.src.models.", "keras.src.dtype_policies.", "keras.src.random."),
    *("keras.src.initializers.", "keras.src.regularizers.", "keras.src.constraints."),
)


def model_from(config: object) -> keras.Model:
    """Returns the model that a config describes.

    It raises ValueError for a config that names anything else, and what Keras raises for a bad one.
    """
    model = keras.saving.deserialize_keras_object(_checked(config))
    if not isinstance(model, keras.Model):
        raise ValueError("Keras could not describe it")
    return model


def _checked(config: object) -> object:
    """Returns a checked copy, without what only training needs and without vocabularies' file names."""
    if isinstance(config, list):
        return list(map(_checked, config))
    if not isinstance(config, dict):
        return config
    dropped = ["compile_config"]
    if "first_key" in config:  # it is a Table
        dropped += ["max_rows_per_worker", *OF_TRAINING, *TIER_FLAGS]
    if "class_name" in config and "config" in config:
        _check_object(config)
        arguments = config["config"]
        if isinstance(arguments, dict) and isinstance(arguments.get("vocabulary"), str):
            config = config | {"config": arguments | {"vocabulary": None}}
    return {name: _checked(value) for name, value in config.items() if name not in dropped}


def _check_object(config: dict[str, Any]) -> None:
    """Raises ValueError unless the config is of a plain value, a registered class or a part of Keras."""
    kind, module = config["class_name"], config.get("module")
    if kind in _PLAIN_VALUES:
        return
    is_function = kind == "function"
    name = config["config"] if is_function else kind
    if not (isinstance(name, str) and "module" in config) or kind == "__lambda__":
        raise ValueError(f"it holds code, or an object of unknown origin: {str(kind)[:80]!r}")
    alias = name if is_function else config.get("registered_name")
    registered = isinstance(alias, str) and keras.saving.get_registered_object(alias)
    if registered and (is_function or registered.__name__ == name):
        return
    home = "keras.activations" if is_function and module == "builtins" else str(module)
    origin = getattr(_loaded_from_keras(home, name), "__module__", None) or ""
    if alias not in (None, name) or not origin.startswith(
        _OF_FUNCTIONS if is_function else _OF_CLASSES
    ):
        raise ValueError(f"{f'{module}.{name}'[:120]!r} is no built-in part of a model")
    if is_function and config.get("registered_name") not in (None, name, "function"):
        raise ValueError(f"the function {name!r} has two names")


def _loaded_from_keras(module: str, name: str) -> object:
    """Returns the object of this name, if Keras has loaded it already. Nothing is imported."""
    package, *path = module.split(".")
    if package != "keras":
        return None
    found, path = (sys.modules[module], []) if module in sys.modules else (keras, path)
    for part in (*path, name):
        found = vars(found).get(part) if isinstance(found, type(keras)) else None
    return found
