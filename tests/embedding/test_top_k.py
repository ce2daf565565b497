"""`top_k` against sorting all scores."""

from unittest import mock

import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError
from tests.support.jobs import BASELINE, HOROVOD, MIRRORED, MPI, THREE
from tests.support.tiers import case, on_native_kernels


def check(seed, **options):
    """Small whole numbers make many ties. Tiny blocks and passes make many of those too."""
    from densedemo.embedding import context, top_k
    from densedemo.embedding.store import best_rows
    from densedemo.kernels.shard import ShardRows

    engine, random = context.current().engine, np.random.default_rng(seed)
    table, cosine = densedemo.Table(f"t{seed}", 3, **options), seed % 3 == 2
    keys = np.array(table.fixed_keys) if table.rows else random.integers(-(2**63), 2**63, 150)
    rows = (
        random.normal(size=(len(keys), 3)) if cosine else random.integers(-2, 3, (len(keys), 3))
    ).astype("f")
    engine.store.insert(table, ShardRows(keys, [rows]))
    own = np.random.default_rng([seed, engine.comm.process_index])
    queries = own.integers(-2, 3, ((9, 0, 4)[(seed + engine.comm.process_index) % 3], 3))
    seen = [[*own.choice(keys, own.integers(2 * len(keys))).tolist(), 10**9] for _ in queries]
    k = int(random.choice([1, 7, 200]))
    with (
        mock.patch.multiple(best_rows, _SCORES_ON_A_CPU=100, _GROUP=4),
        mock.patch.object(top_k, "_QUERIES_A_PASS", 6),
    ):
        found, scores = densedemo.top_k(table, queries, k, seen=seen, cosine=cosine)
    assert found.shape == scores.shape == (len(queries), k)
    for query, left_out, best, best_scores in zip(queries, seen, found, scores, strict=True):
        exact = rows.astype(float) @ query
        exact /= np.linalg.norm(rows, axis=1) * (np.linalg.norm(query) or 1) if cosine else 1
        ranking = sorted(
            (-score, key)
            for key, score in zip(keys.tolist(), exact, strict=True)
            if key not in left_out
        )[:k]
        assert best[: len(ranking)].tolist() == [key for _, key in ranking]
        expected = [-score for score, _ in ranking] + [-np.inf] * (k - len(ranking))
        np.testing.assert_allclose(best_scores, expected, atol=1e-6)
    return len(queries)


@pytest.mark.parametrize("options", [{}, {"rows": 150, "first_key": -70}])
def test_it_is_exact_and_the_lower_key_wins_a_tie(engine, options):
    assert sum(check(seed, **options) for seed in range(12))


def on_all_placements(flags):
    from densedemo.runtime.settings import Settings
    from densedemo.startup import start

    start(Settings(engine=flags[0]))
    kinds = [{"rows": 150}]
    if flags[0] == "densedemo":
        kinds += [
            {"rows": 150, "placement": "replicated"},
            {"placement": "hashed"},
            {"placement": "whole"},
        ]
    return {
        "queries": sum(
            check(3 * i + seed, **kind) for i, kind in enumerate(kinds) for seed in range(3)
        )
    }


@pytest.mark.parametrize(
    "job",
    [
        case(
            each.job(
                "top_k",
                "all_gather" if each == BASELINE else "densedemo",
                program=on_all_placements,
            ),
            release=each not in (MPI, MIRRORED),
        )
        for each in (BASELINE, MIRRORED, MPI, HOROVOD, THREE)
    ],
)
def test_each_process_gets_its_own_answers_on_any_placement(launched, job):
    assert all(record["queries"] for record in launched.records(job))


@on_native_kernels
@pytest.mark.parametrize(
    ("queries", "k", "seen", "phrase"),
    [
        ([[1, 2]], 1, None, r"takes queries \[n, 1\]"),
        ([[np.nan]], 1, None, "not finite"),
        ([[1]], 0, None, "whole number above 0"),
        ([[1]], 10**9, None, "the limit is 65,536"),
        ([[1]], 1, [[1], [2]], "seen keys for 2"),
        ([[1]], 1, [[0.5]], "integer keys"),
    ],
)
def test_mistakes_are_named(engine, queries, k, seen, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        densedemo.top_k(densedemo.Table("t", 1), queries, k, seen=seen)
