"""Reads the checkpoints in which the `dense` optimizer accumulated gradients by itself.

Version 0.1 wrote those. It stepped the tables on every micro-batch, and counted each as a step.
"""

import numpy as np

from densedemo.arrays import Array
from densedemo.checkpoint.contents import Optimizer
from densedemo.checkpoint.format.reader import Checkpoint

_BATCHES = "accumulation/batches"


def is_needed(checkpoint: Checkpoint, optimizer: Optimizer) -> bool:
    """Returns whether the optimizer accumulates, and the checkpoint lacks today's state for that."""
    names = [array.name for array in checkpoint.manifest.arrays]
    return bool(optimizer.accumulator) and f"optimizer/{_BATCHES}" not in names


def convert(saved: dict[str, Array], optimizer: Optimizer) -> dict[str, Array]:
    """Returns the optimizer's arrays under today's names, or as they are if nothing was accumulated."""
    wanted = optimizer.state_variables()
    weights = sum(name.removeprefix("accumulation/").isdecimal() for name in wanted)
    # Keras's sums of gradients come first. Adagrad's own state is called "accumulator" too.
    old_names = [name for name in saved if "/accumulator/" in name]
    new_names = [f"accumulation/{i}" for i in range(weights)]
    new_names += [name for name in wanted if "/accumulator/" in name]
    if len(old_names) != len(new_names):
        return saved
    renames = dict(zip(old_names, new_names, strict=True))
    arrays = {renames.get(name, name): array for name, array in saved.items()}
    steps, batches = np.divmod(saved["iterations"], optimizer.micro_batches)
    arrays |= {name: steps for name in saved if name == "iterations" or "/iteration/" in name}
    return arrays | {_BATCHES: batches, "accumulation/samples": np.zeros((), np.float32)}
