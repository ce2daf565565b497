"""Reads the checkpoints in which the `dense` optimizer accumulated gradients by itself.

Version 0.1 wrote those. It stepped the tables on every micro-batch, and counted each as a step.
"""

import numpy as np

from densedemo.checkpoint.format.parts import Checkpoint
from densedemo.training.optimizer import Optimizer


def is_needed(checkpoint: Checkpoint, optimizer: Optimizer | None) -> bool:
    names = [array.name for array in checkpoint.manifest.arrays]
    return bool(
        optimizer and optimizer.accumulator and "optimizer/accumulation/batches" not in names
    )


def with_own_accumulator(
    saved: dict[str, np.ndarray], optimizer: Optimizer
) -> dict[str, np.ndarray]:
    """The optimizer's arrays under today's names; or as they are, if nothing was accumulated."""
    wanted = optimizer.state_variables()
    weights = sum(name.removeprefix("accumulation/").isdecimal() for name in wanted)
    # Keras's sums of gradients come first. Adagrad's own state is called "accumulator" too.
    old, new = ([name for name in names if "/accumulator/" in name] for names in (saved, wanted))
    if len(old) != weights + len(new):
        return saved
    names = [*(f"accumulation/{i}" for i in range(weights)), *new]
    arrays = {dict(zip(old, names, strict=True)).get(name, name): a for name, a in saved.items()}
    steps, batches = np.divmod(saved["iterations"], optimizer.micro_batches)
    arrays |= {name: steps for name in saved if name == "iterations" or "/iteration/" in name}
    return arrays | {
        "accumulation/batches": batches,
        "accumulation/samples": np.zeros((), np.float32),
    }
