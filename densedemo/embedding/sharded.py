"""Puts this project's own engine together from its parts."""

from collections.abc import Callable

from densedemo.comm.base import Communicator
from densedemo.embedding.engine import Engine
from densedemo.embedding.lookup.stages import ShardedLookup
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.store.caches import Caches
from densedemo.embedding.store.catalog import Catalog
from densedemo.embedding.store.key_ring import ShardedKeySampler
from densedemo.embedding.store.lifetimes import ShardedLifetimes
from densedemo.embedding.store.sharded import LocalHost, ShardedStore
from densedemo.embedding.store.snapshots import ShardedSnapshots
from densedemo.embedding.update.sharded import ShardedRollback, ShardedUpdater
from densedemo.errors import SharedError
from densedemo.kernels.choice import choose_for_gpus, choose_kernels
from densedemo.kernels.interface import CoreKernels
from densedemo.tiers import Tiers


def sharded_engine(
    comm: Communicator, seed: int, kernels: str, announce: Callable[[str], None], tiers: Tiers
) -> Engine:
    """Returns an engine in which every worker owns rows. `announce` prints notes for the user."""
    devices = comm.devices
    row_kernels = dense_kernels = choose_kernels(kernels, comm, announce)
    if devices.gpus and devices.tables_on_host:
        dense_kernels = choose_for_gpus(row_kernels, comm, announce)
    core = row_kernels if isinstance(row_kernels, CoreKernels) else None
    if tiers.is_cached and not core:
        raise SharedError(
            "the portable kernels have no caches. Use the native or CUDA kernels, which need a C++ "
            "compiler; `densedemo doctor` looks."
        )
    caches = Caches(tiers, on_gpu=bool(core and core.on_gpu))
    catalog = Catalog(comm, seed, Placements(comm.size, warn=announce), caches=caches)
    store = ShardedStore(catalog, LocalHost(row_kernels, devices.table_names))
    lookup = ShardedLookup(store, row_kernels, dense_kernels)
    updater = ShardedUpdater(store, row_kernels)
    return Engine(
        name="sharded",
        kernels=row_kernels.name,
        description=f"densedemo's sharded engine with {row_kernels.name} kernels",
        lookup=lookup,
        store=store,
        updater=updater,
        dense_kernels=dense_kernels,
        snapshots=ShardedSnapshots(store) if core else None,
        lifetimes=ShardedLifetimes(store) if core else None,
        rollback=ShardedRollback(core) if core else None,
        lookup_counts=lookup.counts,
        update_sums=updater.take_sums,
        check_caches=store.check_caches,
        cache_traffic=store.take_traffic,
        sample_keys=ShardedKeySampler(store),
    )
