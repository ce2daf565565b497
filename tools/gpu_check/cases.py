"""The whole conformance suite: the self-check's cases, which ship in the wheel, and the large ones."""

from enum import IntEnum
from types import MappingProxyType

from densedemo.kernels.conformance.cases import SELF_CHECK
from densedemo.kernels.conformance.inputs import Draw
from densedemo.kernels.conformance.subject import Subject
from tools.gpu_check import cache_cases, large_cases


class Cost(IntEnum):
    QUICK = 0  # small enough for the self-check and for the sanitizers
    FULL = 1
    HUGE = 2  # needs 9 GB


_FULL = (
    large_cases.odd_widths,
    large_cases.random_jobs,
    large_cases.a_third_of_the_batch_is_one_key,
    large_cases.many_tables,
    large_cases.many_bags_pooled,
    large_cases.a_rerun_is_equal_bit_for_bit,
    large_cases.many_samples_packed,
    large_cases.many_samples_of_pairwise_dots,
    large_cases.growth_and_churn,
    large_cases.churn_in_a_small_table,
    cache_cases.caches_change_no_bit,
)
_BY_COST = (SELF_CHECK, _FULL, (large_cases.more_than_2_31_floats,))
_BY_NAME = MappingProxyType({case.__name__: case for group in _BY_COST for case in group})


def names(most: Cost) -> list[str]:
    """Returns the names of the cases up to this cost."""
    return [case.__name__ for group in _BY_COST[: most + 1] for case in group]


def run(name: str, subject: Subject, seed: int = 0) -> None:
    """Runs one case. It raises `NotApplicableError` if the kernels lack what the case is about."""
    _BY_NAME[name](subject, Draw(seed))
