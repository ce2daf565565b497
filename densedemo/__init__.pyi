# The public names. `__init__.py` reads this file, so a name is listed nowhere else.

from densedemo.checkpoint.api import StopSignals as StopSignals
from densedemo.checkpoint.api import restore as restore
from densedemo.checkpoint.api import save as save
from densedemo.checkpoint.api import wait_for_save as wait_for_save
from densedemo.checkpoint.pretrained import load_table as load_table
from densedemo.checkpoint.weights import load_weights as load_weights
from densedemo.checkpoint.weights import save_weights as save_weights
from densedemo.embedding.layer import Embedding as Embedding
from densedemo.embedding.table import Packed as Packed
from densedemo.embedding.table import Table as Table
from densedemo.errors import DenseDemoError as DenseDemoError
from densedemo.keras_compat.checkpoint_callback import CheckpointCallback as CheckpointCallback
from densedemo.keras_compat.metrics_callback import MetricsCallback as MetricsCallback
from densedemo.layers.collectives import all_gather as all_gather
from densedemo.layers.collectives import global_mean as global_mean
from densedemo.layers.collectives import global_sum as global_sum
from densedemo.layers.dense import Dense as Dense
from densedemo.layers.dropout import Dropout as Dropout
from densedemo.layers.fusion import stock_ops_only as stock_ops_only
from densedemo.layers.interaction import FactorizationMachine as FactorizationMachine
from densedemo.layers.interaction import PairwiseDots as PairwiseDots
from densedemo.layers.next_item import NextItemLoss as NextItemLoss
from densedemo.layers.next_item import SampledItems as SampledItems
from densedemo.layers.normalization import Dice as Dice
from densedemo.layers.normalization import SyncBatchNormalization as SyncBatchNormalization
from densedemo.layers.recurrent import SequenceGRU as SequenceGRU
from densedemo.layers.retrieval import InBatchSoftmax as InBatchSoftmax
from densedemo.layers.retrieval import RetrievalLoss as RetrievalLoss
from densedemo.layers.sequences import JoinSequences as JoinSequences
from densedemo.layers.sequences import SequenceSum as SequenceSum
from densedemo.layers.sequences import TargetAttention as TargetAttention
from densedemo.layers.towers import mlp as mlp
from densedemo.models.spec import ModelSpec as ModelSpec
from densedemo.planning.placement import place_tables as place_tables
from densedemo.serving.api import export as export
from densedemo.startup import init as init
from densedemo.training.analysis.report import Report as Report
from densedemo.training.inputs.batches import same_length as same_length
from densedemo.training.inputs.reader import Reader as Reader
from densedemo.training.metrics.auc import AUC as AUC
from densedemo.training.optimizer import Optimizer as Optimizer
from densedemo.training.trainer import Trainer as Trainer
from densedemo.training.unknown_labels import KnownLabelsMetric as KnownLabelsMetric
from densedemo.training.warm_start import warm_start as warm_start

__version__: str
