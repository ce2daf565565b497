"""Paired confidence intervals for the difference between two models' metrics, by the jackknife.

Each bucket of users is left out in turn, from both models' samples at once. The spread of the resulting
differences gives the standard error, and Student's t the interval.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from densedemo.arrays import Array
from densedemo.training.metrics.cells import Estimate

CONFIDENCE = 0.95
FEWEST_BUCKETS = 10


@dataclass(frozen=True)
class Difference:
    """A difference in each slice, with the ends of its interval. Those are NaN for too few users."""

    values: Array
    low: Array
    high: Array


def difference(first: Estimate, second: Estimate) -> Difference:
    """Returns `first` minus `second`."""
    is_used = first.is_counted | second.is_counted
    buckets, partial = is_used.sum(axis=1), first.without_bucket - second.without_bucket
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = partial.sum(axis=1, where=is_used) / buckets
        squares = np.where(is_used, np.square(partial - mean[:, np.newaxis]), 0)
        total = squares.sum(axis=1)
        # Satterthwaite's degrees of freedom are few where a few buckets make most of the variance.
        spread = np.square(squares).sum(axis=1) - total**2 / buckets
        freedom = np.clip(np.where(spread > 0, 2 * total**2 / spread, np.inf), 2, buckets - 1)
        margin = t_quantile((1 + CONFIDENCE) / 2, freedom) * np.sqrt(
            total * (buckets - 1) / buckets
        )
    margin[buckets < FEWEST_BUCKETS] = np.nan
    values = first.values - second.values
    return Difference(values, values - margin, values + margin)


def t_quantile(probability: float, freedom: Array) -> Array:
    """Returns a quantile of Student's t by Fisher's expansion, which is within 1% from 2 degrees on."""
    z = NormalDist().inv_cdf(probability)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return np.asarray(z + sum(term / freedom ** (i + 1) for i, term in enumerate(terms)))
