"""Finds the function that `--model` names."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from densedemo.errors import DenseDemoError
from densedemo.models.spec import ModelSpec

BUILT_IN = {
    "densedemo": "densedemo.models.demo:build",
    "dlrm": "densedemo.models.dlrm:build",
    "ncf": "densedemo.models.ncf:build",
}


def find_model(name: str) -> Callable[[ModelSpec], Any]:
    module_name, _, function_name = BUILT_IN.get(name, name).partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), function_name)):
        raise DenseDemoError(
            f"unknown --model {name!r}. Choose {', '.join(BUILT_IN)}, or package.module:function."
        )
    if not importlib.util.find_spec(module_name.split(".")[0]):
        sys.path.append(
            os.getcwd()
        )  # `python -m` looks here, but the `densedemo` command would not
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
