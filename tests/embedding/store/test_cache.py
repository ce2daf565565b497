"""A write-back cache in front of the real store, built on nothing but the stores' protocols."""

from collections import defaultdict
from dataclasses import replace

import keras
import numpy as np
import pytest

import densedemo
from densedemo.embedding.context import current
from densedemo.embedding.store import rows
from densedemo.embedding.store.lifetimes import ShardedLifetimes
from densedemo.embedding.store.sharded import LocalHost, ShardedStore
from densedemo.embedding.store.snapshots import ShardedSnapshots
from tests.support import checkpoints, internals
from tests.support.layers import contents, sequence

CAPACITY = 6
BATCHES = np.random.default_rng(0).integers(-9, 15, (12, 3, 2)) * 10**12


class WriteBackCache:
    """Steps work on `front`, which has the most recently used rows. `back` has all others."""

    def __init__(self, front, back):
        self.front, self.back, self.catalog = front, back, back.catalog
        self.recent = defaultdict(list)  # Each table has its cached keys, the oldest first.
        self.written_back = self.fetched = self.most_rows = 0

    def fetch(self, table, keys):
        wanted = np.unique(keys).tolist()
        missing = [key for key in wanted if key not in self.recent[table]]
        order = [key for key in self.recent[table] if key not in wanted] + wanted
        self.written_back += self.evict(table, order[:-CAPACITY])
        _, fetched = self.back.find(table, np.array(missing, np.int64))
        self.front.insert(table, fetched)
        self.fetched += len(fetched.keys)
        self.recent[table] = order[-CAPACITY:]
        self.most_rows = max(self.most_rows, *self.front.row_counts(table))

    def evict(self, table, keys):
        _, evicted = self.front.find(table, np.array(keys, np.int64))
        self.back.insert(table, evicted)
        self.front.erase(table, evicted.keys)
        return len(evicted.keys)

    def flushed(self, *tables):
        for table in tables:
            self.evict(table, self.recent.pop(table, []))
        return self.back

    def find(self, table, keys):
        return self.flushed(table).find(table, keys)

    def insert(self, table, given):
        self.flushed(table).insert(table, given)

    def erase(self, table, keys):
        self.flushed(table).erase(table, keys)

    def scan(self, table, local_index, state=False):
        return self.flushed(table).scan(table, local_index, state)

    def row_counts(self, table):
        return self.flushed(table).row_counts(table)

    def clear(self, table):
        self.flushed(table).clear(table)
        self.front.clear(table)

    def reset_state(self, table, rule):
        self.flushed(table).reset_state(table, rule)
        self.front.reset_state(table, rule)

    def reseed(self, table, initializer):
        self.flushed(table).reseed(table, initializer)
        self.front.reseed(table, initializer)


class CachedLookup:
    def __init__(self, cache, lookup):
        self.cache, self.lookup, self.pools_bags = cache, lookup, lookup.pools_bags
        self.unpooled, self.return_gradients = lookup.unpooled, lookup.return_gradients

    def forward(self, requests, training, wire):
        (request,) = requests
        self.cache.fetch(request.tables[0], request.keys.numpy())
        return self.lookup.forward(requests, training, wire)


class CachedSaving:
    """The steps are counted in front, where they happen, and the rows are saved from the back."""

    def __init__(self, cache, lifetimes):
        self.cache, self.front = cache, lifetimes
        self.restore_history = lifetimes.restore_history

    def histories(self, tables):
        stored = ShardedLifetimes(self.cache.flushed(*tables)).histories(tables)
        stepped = self.front.histories(tables)
        return [replace(a, clock=b.clock) for a, b in zip(stored, stepped, strict=True)]

    def snapshot(self, tables, state, since=None):
        return ShardedSnapshots(self.cache.flushed(*tables)).snapshot(tables, state, since)


def put_cache_in_front(engine):
    host = LocalHost(engine.dense_kernels, engine.comm.devices.table_names)
    cache = WriteBackCache(engine.store, ShardedStore(engine.catalog, host))
    saving = engine.lifetimes and CachedSaving(cache, engine.lifetimes)
    lookup = CachedLookup(cache, engine.lookup)
    current().engine = replace(
        engine, store=cache, lookup=lookup, snapshots=saving, lifetimes=saving
    )
    return current().engine


def train_across_a_restore(engine, folder, rule, options):
    def build():
        layer = densedemo.Embedding(densedemo.Table("t", **options), "sum", name="t")
        model = sequence(
            [layer, keras.layers.Dense(1, kernel_initializer="ones", name="out")], (2,)
        )
        optimizer = densedemo.Optimizer(rule, 0.1)
        return model, optimizer, densedemo.Trainer(model, optimizer, "mse", run_eagerly=True)

    model, optimizer, trainer = build()
    losses = [trainer.train_step(keys, np.ones(3)) for keys in BATCHES[:6]]
    paths = [densedemo.save(folder, model, optimizer)]
    model, optimizer, trainer = build()
    densedemo.restore(folder, model, optimizer)
    losses += [trainer.train_step(keys, np.ones(3)) for keys in BATCHES[6:]]
    paths.append(densedemo.save(folder, model, optimizer, background=True))
    densedemo.wait_for_save()
    saved = [
        (
            {name: array.tobytes() for name, array in checkpoints.contents(path).items()},
            checkpoints.manifest_of(path)["tables"],
        )
        for path in paths
    ]
    keys, _ = rows.read_whole(engine.store, model.layers[0].tables[0])
    assert keys.tolist() == np.unique(BATCHES).tolist()
    return losses, contents(engine, model), saved


@pytest.mark.parametrize(
    ("kernels", "rule", "options"),
    [
        ("native", "lazy_adam", {"width": 3}),
        ("native", "rowwise_adagrad", {"width": 16, "dtype": "bfloat16"}),
        ("portable", "adagrad", {"width": 3}),
    ],
)
def test_a_cache_changes_no_bit_of_rows_state_or_checkpoints(cluster, here, kernels, rule, options):
    keras.config.set_dtype_policy("float32")
    expected = train_across_a_restore(internals.use_engine(kernels), "plain", rule, options)
    engine = put_cache_in_front(internals.use_engine(kernels))
    try:
        assert train_across_a_restore(engine, "cached", rule, options) == expected
    finally:
        internals.use_engine(kernels)
    assert engine.store.most_rows <= CAPACITY < min(engine.store.written_back, engine.store.fetched)
