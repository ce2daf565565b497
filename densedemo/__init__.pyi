from densedemo.checkpoint.api import StopSignals as StopSignals
from densedemo.checkpoint.api import restore as restore
from densedemo.checkpoint.api import save as save
from densedemo.checkpoint.pretrained import load_table as load_table
from densedemo.checkpoint.weights import load_weights as load_weights
from densedemo.checkpoint.weights import save_weights as save_weights
from densedemo.embedding.layer import Embedding as Embedding
from densedemo.embedding.optimizer import Optimizer as Optimizer
from densedemo.embedding.table import Packed as Packed
from densedemo.embedding.table import Table as Table
from densedemo.errors import DenseDemoError as DenseDemoError
from densedemo.layers.interaction import PairwiseDots as PairwiseDots
from densedemo.models.spec import ModelSpec as ModelSpec
from densedemo.startup import init as init
from densedemo.training.callback import CheckpointCallback as CheckpointCallback
from densedemo.training.inputs.batches import same_length as same_length
from densedemo.training.inputs.reader import Reader as Reader
from densedemo.training.metrics import AUC as AUC
from densedemo.training.sizing.placing import place_tables as place_tables
from densedemo.training.trainer import Trainer as Trainer

__version__: str
