"""How a checkpoint is to be exported. Nothing here imports TensorFlow."""

from dataclasses import dataclass

from densedemo.errors import DenseDemoError

QUANTIZATIONS = ("fp16", "int8")


@dataclass(frozen=True)
class Options:
    function: str | None = None  # that builds the model
    logits: bool = False
    quantize: str | None = None
    since: str | None = None  # a checkpoint: write an update for its export, and no SavedModel
    samples: str | None = None  # a data file, on which quantized scores are compared

    def __post_init__(self) -> None:
        if self.quantize not in (None, *QUANTIZATIONS):
            raise DenseDemoError(f"quantize must be fp16 or int8, not {self.quantize!r}.")
        if self.samples and not self.quantize:
            raise DenseDemoError(
                "--data_filename is for comparing scores under --quantize. Leave it out."
            )
