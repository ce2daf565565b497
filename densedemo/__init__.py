"""Recommendation models whose embedding tables are sharded over many workers.

Names load on first use, so that the data tools and `--help` never import TensorFlow.
`__init__.pyi` lists them for editors and type checkers.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "AUC": "training.metrics",
    "CheckpointCallback": "training.callback",
    "DenseDemoError": "errors",
    "Embedding": "embedding.layer",
    "ModelSpec": "models.spec",
    "Optimizer": "embedding.optimizer",
    "Packed": "embedding.table",
    "PairwiseDots": "layers.interaction",
    "Reader": "training.inputs.reader",
    "StopSignals": "checkpoint.api",
    "Table": "embedding.table",
    "Trainer": "training.trainer",
    "init": "startup",
    "load_table": "checkpoint.pretrained",
    "load_weights": "checkpoint.weights",
    "place_tables": "training.sizing.placing",
    "restore": "checkpoint.api",
    "same_length": "training.inputs.batches",
    "save": "checkpoint.api",
    "save_weights": "checkpoint.weights",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'densedemo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"densedemo.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
