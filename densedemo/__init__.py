"""Recommendation models whose embedding tables are sharded over many workers.

Names load on first use, so that the data tools and `--help` never import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from densedemo.checkpoint.api import StopSignals, restore, save
    from densedemo.checkpoint.pretrained import load_table
    from densedemo.checkpoint.weights import load_weights, save_weights
    from densedemo.embedding.layer import Embedding
    from densedemo.embedding.optimizer import Optimizer
    from densedemo.embedding.table import Table
    from densedemo.errors import DenseDemoError
    from densedemo.layers.interaction import PairwiseDots
    from densedemo.models.spec import ModelSpec
    from densedemo.training.callback import CheckpointCallback
    from densedemo.training.inputs.batches import same_length
    from densedemo.training.inputs.reader import Reader
    from densedemo.training.library import init
    from densedemo.training.metrics import AUC
    from densedemo.training.trainer import Trainer

__all__ = [
    "AUC",
    "CheckpointCallback",
    "DenseDemoError",
    "Embedding",
    "ModelSpec",
    "Optimizer",
    "PairwiseDots",
    "Reader",
    "StopSignals",
    "Table",
    "Trainer",
    "init",
    "load_table",
    "load_weights",
    "restore",
    "same_length",
    "save",
    "save_weights",
]

_MODULES = {
    "AUC": "training.metrics",
    "CheckpointCallback": "training.callback",
    "DenseDemoError": "errors",
    "Embedding": "embedding.layer",
    "ModelSpec": "models.spec",
    "Optimizer": "embedding.optimizer",
    "PairwiseDots": "layers.interaction",
    "Reader": "training.inputs.reader",
    "StopSignals": "checkpoint.api",
    "Table": "embedding.table",
    "Trainer": "training.trainer",
    "init": "training.library",
    "load_table": "checkpoint.pretrained",
    "load_weights": "checkpoint.weights",
    "restore": "checkpoint.api",
    "same_length": "training.inputs.batches",
    "save": "checkpoint.api",
    "save_weights": "checkpoint.weights",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'densedemo' has no attribute {name!r}")
        return getattr(importlib.import_module(f"densedemo.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
