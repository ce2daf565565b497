"""Finds the built-in models and their flags, and the function that `--model` names.

A module of this package is a model if it has a function `build(spec)`. It may also have a `Config`
with flags of its own, a `NAME` other than the file's, and a `SYNTHETIC_DATA`.
"""

import functools
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, make_dataclass
from types import ModuleType
from typing import Any

from densedemo import limits, models
from densedemo.console import positive_int, positive_ints, up_to
from densedemo.errors import DenseDemoError
from densedemo.flags import flag

DEFAULT_MODEL = "densedemo"


def layer_sizes(text: str) -> tuple[int, ...]:
    """The type of a flag that gives the units of each layer, such as `512,256`."""
    sizes: tuple[int, ...] = up_to(limits.UNITS, positive_ints)(text)
    up_to(limits.LAYERS)(str(len(sizes)))
    return sizes


@dataclass(frozen=True)
class ModelConfig:
    """The flags of every model. A model's `Config` adds its own."""

    model: str = DEFAULT_MODEL
    embedding_vec_size: int | None = flag(
        None, "the width of a vector (default: 4, or 16 for dlrm)", up_to(limits.WIDTH)
    )
    vocabulary_size: int | None = flag(
        None, "use a fixed table of this many rows, which keys index", positive_int
    )
    max_vocabulary_size_per_gpu: int | None = flag(
        None, "use a growing table with at most this many rows a worker", positive_int
    )


@dataclass(frozen=True)
class SyntheticData:
    """What `--use_synthetic_data` gives a model."""

    slots: int = 10
    nnz: int = 2
    floats: int = 0
    table_per_slot: bool = False  # or else the slots divide --vocabulary_size among them


@functools.cache
def built_in() -> dict[str, ModuleType]:
    names = [info.name for info in pkgutil.iter_modules(models.__path__)]
    modules = {name: importlib.import_module(f"{models.__name__}.{name}") for name in names}
    return {getattr(m, "NAME", name): m for name, m in modules.items() if hasattr(m, "build")}


@functools.cache
def all_flags() -> type[ModelConfig]:
    """One config with the flags of every built-in model, which is what `ModelSpec.flags` holds."""
    configs = dict.fromkeys(
        module.Config for module in built_in().values() if hasattr(module, "Config")
    )
    declared: dict[str, object] = {}
    for item in (item for config in (ModelConfig, *configs) for item in fields(config)):
        if declared.setdefault(item.name, item) is not item:
            owners = [config.__module__ for config in configs if hasattr(config, item.name)]
            raise TypeError(
                f"two models declare --{item.name}: {', '.join(owners)}. Rename one flag, or give "
                "their Configs a common base."
            )
    model = flag(DEFAULT_MODEL, f"{', '.join(built_in())}, or your own package.module:function")
    bases, title = tuple(reversed(configs)), {"__doc__": "Model."}
    return make_dataclass(
        "Flags", [("model", str, model)], bases=bases, namespace=title, frozen=True
    )


def synthetic_data_for(name: str) -> SyntheticData:
    return getattr(built_in().get(name), "SYNTHETIC_DATA", SyntheticData())


def find_model(name: str) -> Callable[[Any], Any]:
    if name in built_in():
        return built_in()[name].build
    module_name, _, function_name = name.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), function_name)):
        raise DenseDemoError(
            f"unknown --model {name!r}. Choose {', '.join(built_in())}, or package.module:function."
        )
    if not importlib.util.find_spec(module_name.split(".")[0]):
        sys.path.append(os.getcwd())  # `python -m` looks here, the `densedemo` command does not
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise DenseDemoError(
            f"--model {name} cannot be imported: {error}. Install it, run from its folder, or add "
            "its folder to PYTHONPATH."
        ) from error
    function = getattr(module, function_name, None)
    if not callable(function):
        raise DenseDemoError(f"{module_name} has no function {function_name!r}. Check --model.")
    return function
