"""Recommendation models whose embedding tables are sharded over many workers.

`__init__.pyi` is the one list of the public names. Editors and type checkers read it as it is. Here
each name is imported on first use, so that the data tools and `--help` never load TensorFlow.
"""

import ast
import importlib
import pkgutil
from pathlib import Path

__version__ = "0.2.0"

_MODULES = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom) and statement.module
    for alias in statement.names
}
# An optional folder may have been removed, and its names go with it. See plugins.py.
_PARTS = frozenset(part.name for part in pkgutil.iter_modules(__path__))
__all__ = [name for name, module in _MODULES.items() if module.split(".")[1] in _PARTS]


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(importlib.import_module(_MODULES[name]), name)
    if name in _MODULES:
        raise AttributeError(
            f"densedemo.{name} needs the folder densedemo/{_MODULES[name].split('.')[1]}, which was "
            "removed from this copy of densedemo. Install the whole package."
        )
    raise AttributeError(f"module 'densedemo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
