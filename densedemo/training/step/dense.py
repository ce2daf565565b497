"""The Keras optimizer that steps the dense weights, and those weights' copies on several devices."""

import math
from collections import defaultdict
from collections.abc import Sequence

import keras
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.errors import DenseDemoError

# Keras would apply these to the dense weights alone, so `Optimizer` takes them over.
_WHOLE_MODEL_OPTIONS = ("gradient_accumulation_steps", "loss_scale_factor")


def private_copy(dense: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """Returns an unbuilt optimizer like the user's. Call it outside any strategy."""
    if not isinstance(dense, keras.optimizers.Optimizer) or hasattr(dense, "inner_optimizer"):
        raise DenseDemoError(
            f"`dense` takes a plain Keras optimizer, not a {type(dense).__name__}. For loss scaling, "
            "train with densedemo.Trainer, which scales the tables' gradients too."
        )
    if any(part.gradient_accumulation_steps for part in getattr(dense, "optimizers", [])):
        raise DenseDemoError(
            "the parts of a MultiOptimizer cannot accumulate gradients, as the tables would not. "
            "Give `dense` one optimizer with gradient_accumulation_steps."
        )
    config = dense.get_config()
    copy = type(dense).from_config(config | {n: None for n in _WHOLE_MODEL_OPTIONS if n in config})
    for original, part in zip(parts_of(dense), parts_of(copy), strict=True):
        # What `exclude_from_weight_decay` has noted is in no config.
        vars(part).update({n: v for n, v in vars(original).items() if "from_weight_decay" in n})
    return copy


def parts_of(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """Returns the parts of a MultiOptimizer, or else the optimizer itself."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


def slots_of(optimizer: keras.optimizers.Optimizer) -> dict[str, list[keras.Variable]]:
    """Returns a Keras optimizer's variables by their kind, each in the order of its weights."""
    slots = defaultdict(list)
    for variable in optimizer.variables:
        if variable.name not in ("iteration", "learning_rate"):
            slots[variable.name.rsplit("_", 1)[-1]].append(variable)
    return dict(slots)


def first_copy(comm: Communicator, weight: keras.Variable) -> keras.Variable | tf.Variable:
    """Returns the weight as the first device has it, which is the copy that is stepped."""
    return comm.copies(weight)[0] if len(comm.local_ranks) > 1 else weight


def copy_to_other_devices(comm: Communicator, weights: Sequence[keras.Variable]) -> None:
    """Gives this process's other devices the first one's weights, after applying their constraints.

    There is one buffer for each dtype, so a device gets one copy however many weights there are.
    """
    if len(comm.local_ranks) == 1:
        return
    by_dtype = defaultdict(list)
    for weight in weights:
        copies = comm.copies(weight)
        if weight.constraint:
            copies[0].assign(weight.constraint(copies[0]))
        by_dtype[copies[0].dtype].append(copies)
    for group in by_dtype.values():
        originals, *by_device = zip(*group, strict=True)
        with tf.device(originals[0].device):
            flat = tf.concat([tf.reshape(original, [-1]) for original in originals], axis=0)
        for copies in by_device:
            with tf.device(copies[0].device):
                pieces = tf.split(flat, [math.prod(copy.shape) for copy in copies])
                for copy, piece in zip(copies, pieces, strict=True):
                    copy.assign(tf.reshape(piece, copy.shape), read_value=False)
