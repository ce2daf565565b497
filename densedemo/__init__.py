"""Recommendation models whose embedding tables are sharded over many workers.

Names load on first use, so that the data tools and `--help` never import TensorFlow.
`__init__.pyi` lists them for editors and type checkers.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "AUC": "training.metrics.auc",
    "CheckpointCallback": "keras_compat.checkpoint_callback",
    "DenseDemoError": "errors",
    "Dice": "layers.normalization",
    "Dropout": "layers.dropout",
    "Embedding": "embedding.layer",
    "InBatchSoftmax": "layers.retrieval",
    "JoinSequences": "layers.sequences",
    "MetricsCallback": "keras_compat.metrics_callback",
    "ModelSpec": "models.spec",
    "NextItemLoss": "layers.next_item",
    "Optimizer": "training.optimizer",
    "Packed": "embedding.table",
    "PairwiseDots": "layers.interaction",
    "Reader": "training.inputs.reader",
    "RetrievalLoss": "layers.retrieval",
    "SampledItems": "layers.next_item",
    "SequenceGRU": "layers.recurrent",
    "SequenceSum": "layers.sequences",
    "StopSignals": "checkpoint.api",
    "SyncBatchNormalization": "layers.normalization",
    "Table": "embedding.table",
    "TargetAttention": "layers.sequences",
    "Trainer": "training.trainer",
    "all_gather": "layers.collectives",
    "export": "serving.api",
    "global_mean": "layers.collectives",
    "global_sum": "layers.collectives",
    "init": "startup",
    "load_table": "checkpoint.pretrained",
    "load_weights": "checkpoint.weights",
    "mlp": "layers.towers",
    "place_tables": "planning.placing",
    "restore": "checkpoint.api",
    "same_length": "training.inputs.batches",
    "save": "checkpoint.api",
    "save_weights": "checkpoint.weights",
    "wait_for_save": "checkpoint.api",
    "warm_start": "training.warm_start",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'densedemo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"densedemo.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
