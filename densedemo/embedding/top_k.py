"""Ranks all rows of a sharded table for some queries."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import tensorflow as tf

from densedemo import limits
from densedemo.arrays import Array, Nest, Tensor
from densedemo.data.samples import Bags, slices
from densedemo.embedding.context import current
from densedemo.embedding.engine import Engine
from densedemo.embedding.store.best_rows import (
    MATCH,
    Search,
    as_matrices,
    best_matches,
    best_rows,
    unit_rows,
)
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError, SharedError

# One pass over the table serves so many queries, or fewer if they ask for more matches than this.
_QUERIES_A_PASS, _MATCHES_A_PASS = 2048, 1 << 20


def top_k(
    table: Table, queries: Tensor, k: int, *, seen: Nest = None, cosine: bool = False
) -> tuple[Array, Array]:
    """Returns the keys and the scores of each query's `k` best rows, as two arrays `[queries, k]`.

    Every process calls it between steps, with its own queries, of which it may have none. Each owner scores
    its own rows, and only the queries and the best matches go between processes.
    The result is exact, and the lower key
    wins a tie. Where too few rows are left, the last scores are minus infinity, and their keys mean nothing.

    Args:
        queries: `[queries, width]`.
        seen: for each query, the keys to leave out: a ragged tensor, a matrix or a list of lists.
        cosine: score by cosines, and not by dot products.

    Example:
        keys, scores = densedemo.top_k(items, tf.ones([2, 32]), 10, seen=[[7, 9], []])
    """
    return ranked(current().engine, table, queries, k, seen, cosine)


def ranked(
    engine: Engine, table: Table, queries: Tensor, k: int, seen: Nest, cosine: bool
) -> tuple[Array, Array]:
    """Implements `top_k` on an engine."""
    comm = engine.comm
    if not tf.executing_eagerly():
        raise DenseDemoError("top_k runs between steps, and not inside a model or a tf.function.")
    own, own_seen = comm.collectively(lambda: _checked(table, queries, k, seen, cosine))
    counts, asked = zip(
        *comm.gather(lambda: (len(own), [table.name, int(k), bool(cosine)])), strict=True
    )
    if any(each != asked[0] for each in asked):
        raise SharedError("all processes must give top_k the same table, k and cosine.")
    keys, scores = as_matrices(np.zeros(0, MATCH), len(own), k)
    askers = max(sum(map(bool, counts)), 1)
    share = max(min(_QUERIES_A_PASS, _MATCHES_A_PASS // k) // askers, 1)
    for part in slices(0, max(counts), share):
        rows = np.arange(len(own))[part]
        matches = _one_pass(engine, table, own[rows], k, own_seen.take(rows), cosine)
        keys[rows], scores[rows] = as_matrices(matches, len(rows), k)
    return keys, scores


def _one_pass(engine: Engine, table: Table, own: Array, k: int, seen: Bags, cosine: bool) -> Array:
    """A collective that returns the best matches of this process's queries."""
    comm, store = engine.comm, engine.store
    by_process = comm.gather_arrays(own)
    queries = np.concatenate(by_process)
    seen_keys, lengths = (np.concatenate(comm.gather_arrays(a)) for a in (seen.keys, seen.lengths))
    search = Search(queries, k, seen_keys, np.repeat(np.arange(len(queries)), lengths), cosine)

    def score_own_rows() -> Array:
        if engine.best_rows:
            return engine.best_rows(table, search)
        owners = range(len(store.catalog.local_owners))
        primary = (i for i in owners if store.catalog.is_primary(table, i))
        return best_rows(chain.from_iterable(store.scan(table, i) for i in primary), search)

    found, start = comm.collectively(score_own_rows), 0
    received: list[Array] = []
    for process, asked in enumerate(by_process):
        first, end = np.searchsorted(found["query"], [start, start + len(asked)])
        found["query"][first:end] -= start
        received += comm.gather_arrays(found[first:end], to=process)
        found, start = found[end:], start + len(asked)
    return best_matches(received, k)


def _checked(table: Table, queries: Tensor, k: int, seen: Nest, cosine: bool) -> tuple[Array, Bags]:
    """Returns the queries as float32, and their seen keys."""
    if not isinstance(table, Table):
        raise DenseDemoError(f"top_k takes a densedemo.Table first, not {type(table).__name__}.")
    limits.TOP_K.check_count(k, "k")
    vectors = np.asarray(queries, np.float32)
    if vectors.shape[1:] != (table.width,):
        raise DenseDemoError(
            f"table {table.name!r} takes queries [n, {table.width}], not {list(vectors.shape)}."
        )
    if not np.isfinite(vectors).all():
        raise DenseDemoError("a query is not finite, so it has no best rows.")
    bags = _as_bags([()] * len(vectors) if seen is None else seen)
    if len(bags) != len(vectors):
        raise DenseDemoError(f"there are {len(vectors)} queries, and seen keys for {len(bags)}.")
    return unit_rows(vectors) if cosine else vectors, bags


def _as_bags(seen: tf.RaggedTensor | Iterable[Array]) -> Bags:
    if isinstance(seen, tf.RaggedTensor):
        lists, lengths = [seen.values.numpy()], seen.row_lengths().numpy()
    else:
        lists = [np.asarray(keys) for keys in (np.asarray(seen) if tf.is_tensor(seen) else seen)]
        lengths = [keys.size for keys in lists]
    if any(keys.ndim != 1 or (keys.size and keys.dtype.kind not in "iu") for keys in lists):
        raise DenseDemoError("seen takes a list of integer keys for each query.")
    flat = [np.zeros(0, np.int64), *(keys.astype(np.int64) for keys in lists)]
    return Bags(np.concatenate(flat), np.asarray(lengths, np.int64))
