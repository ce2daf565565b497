"""How a checkpoint is to be exported. Nothing here imports TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from densedemo import limits
from densedemo.arrays import Nest
from densedemo.errors import DenseDemoError

if TYPE_CHECKING:
    import keras

QUANTIZATIONS = ("fp16", "int8")
DEFAULT_TOP_K = 100  # the items that a next-item model gives each user
TABLE_PLACES = ("internal", "external")


class ModelNeededError(DenseDemoError):
    """The checkpoint alone does not give the model. `fact` is the message without the command's cure."""

    def __init__(self, fact: str) -> None:
        super().__init__(
            f"{fact}. Pass --model package.module:function, a function of a ModelSpec that builds it."
        )
        self.fact = fact


@dataclass(frozen=True)
class Options:
    """The flags of `densedemo export`, which are also the arguments of `densedemo.export`."""

    model: "keras.Model | str | None" = None  # the model, or the name of a function that builds it
    logits: bool = False
    quantize: str | None = None
    since: str | None = None  # a checkpoint: write an update for its export, and no SavedModel
    # A data file or a log, for warm-up requests and to compare quantized scores on.
    samples: str | None = None
    updatable: bool = False
    inputs: Nest = None  # a batch of a subclassed model's inputs
    candidate: Sequence[str] = ()  # the inputs of the signature `rank` that are the candidate's
    tables: str = "internal"
    top_k: int | None = None

    def __post_init__(self) -> None:
        if self.quantize not in (None, *QUANTIZATIONS):
            raise DenseDemoError(f"quantize must be fp16 or int8, not {self.quantize!r}.")
        if self.tables not in TABLE_PLACES:
            raise DenseDemoError(f"tables must be internal or external, not {self.tables!r}.")
        if self.top_k is not None:
            limits.TOP_K.check_count(self.top_k, "top_k")

    @property
    def is_external(self) -> bool:
        return self.tables == "external"
