"""The cases of the self-check. Each takes a subject and seeded inputs, and raises if it finds a fault.

The cases that are too large for it are in tools/gpu_check, which is no part of the wheel.
"""

from densedemo.kernels.conformance import dense, lifetimes, lookups, packed, storage

SELF_CHECK = (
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
