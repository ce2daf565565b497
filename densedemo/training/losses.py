"""What is known of a loss without calling it. `Trainer` and `fit` both go by this."""

from collections.abc import Callable
from typing import TypeAlias

from densedemo.arrays import Tensor

# A Keras loss, its name, or a function of the labels and the predictions.
Loss: TypeAlias = str | Callable[..., Tensor]

ACCUMULATES_ONE_NUMBER = (
    "gradient_accumulation_steps cannot join micro-batches whose loss is one number for the batch. Let "
    "each output's loss return a value for each sample, or use a larger batch."
)
ACCUMULATES_MIXED_TERMS = (
    "gradient_accumulation_steps cannot join micro-batches whose loss and penalties are reduced "
    "differently. Make all of them means over the samples, or use a larger batch."
)
# These losses of Keras's, and one of ours, compare or pool samples.
_NOT_BY_SAMPLE = ("dice", "tversky", "circle", "overknownlabels")


def name_of(loss: Loss | None) -> str:
    """Returns the name of a loss's function or class, in lower case."""
    return (
        loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    ).lower()


def is_stock(loss: Loss | None) -> bool:
    """Returns whether a loss is Keras's own, and so is any function that it wraps."""
    return isinstance(loss, str) or all(
        str(getattr(part, "__module__", "")).startswith("keras.")
        for part in (loss, getattr(loss, "fn", loss))
    )


def is_by_sample(loss: Loss | None) -> bool:
    """Returns whether each sample's loss is known to depend on that sample alone, as with most of Keras's."""
    is_known = is_stock(loss) or type(loss).__module__.startswith("densedemo.")
    return is_known and name_of(loss) not in _NOT_BY_SAMPLE and getattr(loss, "axis", -1) != 0


def reduction_of(loss: Loss | None) -> str:
    """Returns "mean", "mean_with_sample_weight", "sum" or "none". That of a function is "mean"."""
    stated = getattr(loss, "reduction", "mean")
    return "mean" if stated == "sum_over_batch_size" else str(stated or "none")
