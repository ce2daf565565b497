"""The list of all cases. Each takes a subject and seeded inputs, and raises if it finds a fault."""

from enum import IntEnum
from types import MappingProxyType

from densedemo.kernels.conformance import dense, lifetimes, lookups, packed, storage
from densedemo.kernels.conformance.inputs import Draw
from densedemo.kernels.conformance.subject import Subject


class Cost(IntEnum):
    QUICK = 0  # small enough for the self-check and for the sanitizers
    FULL = 1
    HUGE = 2  # needs 9 GB


_QUICK = (
    *(lookups.extreme_keys, lookups.empty_input, lookups.keys_outside_a_table),
    *(lookups.every_optimizer, lookups.tables_with_their_own_rules_penalties_and_starts),
    *(lookups.every_kind_of_bag, lookups.hot_key, lookups.several_lookups_in_a_step),
    *(lookups.every_placement, lookups.owners_pool, packed.as_a_list),
    *(storage.full_table, storage.undo_insert, storage.colliding_hashes, storage.erase),
    *(storage.insert_clear_and_reset, storage.reseed, storage.snapshot_beside_steps),
    *(storage.find_and_insert_elsewhere, lifetimes.find_and_insert_with_stats),
    *(lifetimes.sixteen_bit_rows, lifetimes.keys_come_and_go, lifetimes.skipped_steps),
    *(lifetimes.snapshot_of_changes, dense.sixteen_bit_casts, dense.all_finite),
    *(
        dense.pairwise_dots,
        dense.concatenation,
        dense.assignment,
        dense.verdicts,
        dense.dense_steps,
    ),
)
_FULL = (
    *(lookups.odd_widths, lookups.random_jobs, lookups.a_third_of_the_batch_is_one_key),
    *(lookups.many_tables, lookups.many_bags_pooled, lookups.a_rerun_is_equal_bit_for_bit),
    *(packed.many_samples_packed, storage.growth_and_churn, storage.churn_in_a_small_table),
    dense.many_samples_of_pairwise_dots,
)
_BY_COST = (_QUICK, _FULL, (storage.more_than_2_31_floats,))
_BY_NAME = MappingProxyType({case.__name__: case for group in _BY_COST for case in group})


def names(most: Cost) -> list[str]:
    """Returns the names of the cases up to this cost."""
    return [case.__name__ for group in _BY_COST[: most + 1] for case in group]


def run(name: str, subject: Subject, seed: int = 0) -> None:
    """Runs one case. It raises `NotApplicableError` if the kernels lack what the case is about."""
    _BY_NAME[name](subject, Draw(seed))
