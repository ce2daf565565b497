"""Plays all workers of a job on one set of kernels, and holds every stage to the reference."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from numpy.typing import ArrayLike

from densedemo.arrays import Array, Nest, Tensor
from densedemo.hashing import salt
from densedemo.kernels.conformance import reference, segments
from densedemo.kernels.conformance.inputs import UNPOOLED, Draw, Kind, Table
from densedemo.kernels.conformance.subject import Subject, assert_close
from densedemo.kernels.interface import (
    Asked,
    CoreKernels,
    LocalRequests,
    LookupGradients,
    ReceivedKeys,
    RowNumbers,
)
from densedemo.kernels.placement import RowWise, placement_named
from densedemo.kernels.requests import Request, tables_in
from densedemo.kernels.routing import Route, Routing
from densedemo.kernels.rules import RowStep, rule_named
from densedemo.kernels.shard import Refusal, Shard, ShardRows, ShardSpec

RATE, SCALE = 0.25, 0.5
Requests = Sequence[Request[Table]]  # one worker's, in NumPy arrays
Lookup = Sequence[Requests]  # by worker; all name the same tables
Gradients = Sequence[Sequence[Array]]  # of a lookup's outputs, by worker and request


def alone(tables: Iterable[Table]) -> Routing[Table]:
    """Returns the routing of a job with one worker."""
    return Routing(dict.fromkeys(tables, RowWise(1)))


def joined(pieces: Iterable[ShardRows], widths: Sequence[int]) -> ShardRows:
    """Returns the pieces, whose matrices have these widths, as one."""
    pieces = list(pieces) or [ShardRows(np.zeros(0, np.int64), [np.zeros((0, n)) for n in widths])]
    keys, matrices, stats = zip(*pieces, strict=True)
    return ShardRows(
        np.concatenate(keys),
        [np.concatenate(parts) for parts in zip(*matrices, strict=True)],
        None if stats[0] is None else np.concatenate(stats),
    )


def scanned(shard: Shard) -> ShardRows:
    """Returns all of a shard's rows, read in a few pieces."""
    return joined(shard.scan(shard.row_count() * 2 // 3 + 1), shard.widths)


def by_key(rows: ShardRows) -> ShardRows:
    return rows.select(np.argsort(rows.keys))


def _split(flat: Array, sizes: Array) -> list[Array]:
    assert len(flat) == sizes.sum(), f"a buffer has {len(flat)} elements, not {sizes.sum()}"
    return np.split(flat, np.cumsum(sizes)[:-1])


def _keys(requests: Requests, table: Table) -> Array:
    return np.concatenate([request.keys for request in requests if request.table is table])


def _gradients(requests: Requests, of_outputs: Sequence[Array], table: Table) -> Array:
    """Returns a gradient for each of `_keys`."""
    pairs = zip(requests, of_outputs, strict=True)
    return np.concatenate([reference.unpool(r, g) for r, g in pairs if r.table is table])


@dataclass(frozen=True)
class _Exchange:
    """A lookup between its forward and its backward pass."""

    routes: list[Route]  # by sender
    counts: Array  # [sender, owner, 2, table]
    segments: list[list[segments.Segment]]  # by sender, in the buffer's order
    asked: list[ReceivedKeys]  # by owner
    found: list[RowNumbers]


class Job:
    """The shards of some tables on all workers, beside the same tables `whole` in the reference.

    With `workers` 0 there is one worker, which skips the exchange if its kernels prefer that.
    """

    def __init__(
        self, subject: Subject, tables: Iterable[Table], workers: int = 0, rule: str = "sgd"
    ) -> None:
        self.subject, self.kernels = subject, subject.kernels
        self.workers = workers or 1
        self._may_skip_exchange = not workers
        self.pooled_segments = 0
        # Tables that need not use all workers take turns: the last two, all, or the last one.
        self.placements = {
            table: placement_named(table.placement, self.workers, range(self.workers)[-(i % 3) :])
            for i, table in enumerate(tables, 2)
        }
        # With a tiny epsilon, Adam would turn the rounding of a sum that cancels into a whole step.
        self.rule = rule_named(rule, 0.8, 0.9, 0.05)
        self.whole = {
            t: reference.WholeTable(replace(t, seed=salt(t.name)), self.rule.for_table(t))
            for t in self.placements
        }
        self.shards = {t: [self._new_shard(t, w) for w in range(self.workers)] for t in self.whole}

    def train(
        self, draw: Draw, pools: Mapping[Table, ArrayLike], counts: int | Mapping[Kind, int]
    ) -> None:
        """Takes a step in which every worker asks each table for so many keys of its pool, of each kind."""
        kinds = {UNPOOLED: counts} if isinstance(counts, int) else counts
        lookup = [
            [draw.request(t, pools[t], count, kind) for kind, count in kinds.items() for t in pools]
            for _ in range(self.workers)
        ]
        assert self.step(lookup, draw=draw.quarters), "the step was refused"

    def step(self, *lookups: Lookup, draw: Callable[[tuple[int, int]], Array]) -> bool:
        """Takes a step, in which `draw` makes each output's gradient. Returns False if it was refused."""

        def drawn(requests: Requests) -> list[Array]:
            return [draw((reference.bag_count(r), r.table.width)) for r in requests]

        gradients = [list(map(drawn, lookup)) for lookup in lookups]
        is_local = all(map(self._is_local, lookups))
        self._take_update_sums()
        is_taken = (self._local_step if is_local else self._exchanged_step)(lookups, gradients)
        if is_taken:
            requests = [r for lookup in lookups for own in lookup for r in own]
            flat = [g for each in gradients for own in each for g in own]
            self.step_reference(requests, flat)
            self._check_update_sums(requests, flat)
        self.check_rows()
        return is_taken

    def step_reference(self, requests: Requests, gradients: Sequence[Array]) -> None:
        """Steps the reference by the gradients of these requests' outputs."""
        for table in tables_in(requests):
            values = _gradients(requests, gradients, table)
            self.whole[table].step(_keys(requests, table), SCALE * values, RATE)

    def update(self, lookups: Sequence[LookupGradients], scale: float = SCALE) -> None:
        """Steps the kernels' rows alone."""
        steps: dict[Shard, RowStep] = {}
        for table, shards in self.shards.items():
            rule = self.whole[table].rule
            steps |= dict.fromkeys(shards, RowStep(rule, RATE, RATE * rule.weight_decay))
        on_device = self.subject.to_device(np.array(scale, np.float32))
        self.kernels.update(lookups, steps.__getitem__, on_device)

    def insert_and_update(
        self, asked: Asked, found: RowNumbers, gradients: Nest, scale: float = SCALE
    ) -> None:
        """Ends a lone worker's step without the reference. Its tables must have room."""
        rows, refusals = self.kernels.insert_missing(asked, found)
        assert not self.subject.to_host(refusals).any(), "rows were refused"
        self.update([LookupGradients(asked, rows, gradients)], scale)

    def read(self, lookup: Lookup) -> None:
        """Runs a forward pass alone, which must change no row."""
        if self._is_local(lookup):
            outputs, _, bounds = self.core.lookup_local(self.local(lookup[0]))
            self._check_bounds(lookup[0], bounds)
            self._check_outputs(lookup[0], outputs)
        else:
            self._exchange(lookup)
        self.check_rows()

    def erase(self, table: Table, keys: Array) -> None:
        for shard in self.shards[table]:
            shard.erase(keys)
        self.whole[table].keep(~np.isin(self.whole[table].keys, keys))
        self.check_rows()

    @property
    def core(self) -> CoreKernels:
        return self.subject.core("lookups without an exchange")

    def local(self, requests: Requests, training: bool = False) -> LocalRequests:
        """Returns the requests as a lone worker asks them of its own shards."""
        tables = tables_in(requests)
        shards = [self.shards[table][0] for table in tables]
        return LocalRequests(shards, tables, list(map(self.subject.request, requests)), training)

    def stored(self, table: Table) -> ShardRows:
        """Returns all shards' rows, in the order in which they hold them. None may be absent."""
        placement, shards = self.placements[table], self.shards[table]
        parts = list(map(scanned, shards))
        for worker, (shard, rows) in enumerate(zip(shards, parts, strict=True)):
            assert len(rows.keys) == shard.row_count(), "a row was not freed"
            assert placement.holds(rows.keys, worker).all(), "a row is on the wrong worker"
            if placement.is_replicated:
                np.testing.assert_equal(rows, parts[0], "the copies of a replicated table")
        return parts[0] if placement.is_replicated else joined(parts, shards[0].widths)

    def check_rows(self) -> None:
        """Compares all rows. The reference then takes over the kernels' numbers, so no rounding adds up."""
        for table, whole in self.whole.items():
            keys, matrices, _ = by_key(self.stored(table))
            assert_array_equal(keys, whole.keys, f"the keys of {table}")
            for number, (matrix, expected) in enumerate(zip(matrices, whole.matrices, strict=True)):
                assert_close(
                    matrix, expected, f"matrix {number} of {table} under {whole.rule.name}"
                )
            whole.matrices = [matrix.astype(float) for matrix in matrices]

    def _take_update_sums(self) -> dict[Table, Array]:
        """Returns each table's `UpdateSums`, by worker."""
        by_worker = zip(*self.shards.values(), strict=True)
        sums = np.array([self.kernels.take_update_sums(shards) for shards in by_worker])
        return dict(zip(self.shards, sums.swapaxes(0, 1), strict=True))

    def _check_update_sums(self, requests: Requests, gradients: Sequence[Array]) -> None:
        taken = self._take_update_sums()
        for table in tables_in(requests):
            keys, places = np.unique(_keys(requests, table), return_inverse=True)
            by_key = np.zeros((len(keys), table.width))
            np.add.at(by_key, places, SCALE * _gradients(requests, gradients, table))
            by_key = by_key[np.isin(keys, self.whole[table].keys)]  # Some may wait for admission.
            sums = taken[table][0] if self.placements[table].is_replicated else taken[table].sum(0)
            assert sums[0] == len(by_key), f"the count of the stepped rows of {table}"
            assert_allclose(
                sums[1], np.square(by_key).sum(), 1e-3, 1e-9, err_msg=f"the squares of {table}"
            )

    def _new_shard(self, table: Table, worker: int) -> Shard:
        whole = self.whole[table]
        cache = None if whole.rule.steps_every_row else self.subject.cache
        spec = ShardSpec(whole.table, self.placements[table], worker, self.subject.device, cache)
        shard = self.kernels.new_shard(spec)
        shard.reset_state(whole.rule.state_widths(table.width), whole.rule.state_fill)
        return shard

    def _is_local(self, lookup: Lookup) -> bool:
        can_skip = self._may_skip_exchange and isinstance(self.kernels, CoreKernels)
        return can_skip and self.core.prefers_local(tables_in(lookup[0]))

    def _local_step(self, lookups: Sequence[Lookup], gradients: Sequence[Gradients]) -> bool:
        asked = [self.local(requests) for (requests,) in lookups]

        def look_up_and_insert() -> tuple[list[Tensor], list[Tensor]]:
            results = list(map(self.core.lookup_local, asked))
            found = [rows for _, rows, _ in results]
            return results, list(map(self.kernels.insert_missing, asked, found))

        results, insertions = self.subject.as_graph(look_up_and_insert)
        for (requests,), (outputs, _, bounds) in zip(lookups, results, strict=True):
            self._check_bounds(requests, bounds)
            self._check_outputs(requests, outputs)
        has_room, updates = True, []
        for i, (rows, refusals) in enumerate(insertions):
            has_room &= self._check_insertion(lookups[i], 0, refusals)
            on_device = list(map(self.subject.to_device, gradients[i][0]))
            updates.append(LookupGradients(asked[i], rows, on_device))
        if has_room:
            self.update(updates)
        return has_room

    def _exchanged_step(self, lookups: Sequence[Lookup], gradients: Sequence[Gradients]) -> bool:
        subject, workers, has_room = self.subject, range(self.workers), True
        exchanges = list(map(self._exchange, lookups))
        updates: list[list[LookupGradients]] = [[] for _ in workers]
        for lookup, exchange, of_lookup in zip(lookups, exchanges, gradients, strict=True):
            tables = tables_in(lookup[0])
            sums = [self._reduce(lookup[w], exchange, w, of_lookup[w]) for w in workers]
            floats = exchange.counts[:, :, 1] @ [table.width for table in tables]
            replicated = [table for table in tables if self.placements[table].is_replicated]
            left_out = frozenset(map(tables.index, replicated))
            for owner, arrived in enumerate(self._all_to_all(sums, floats)):
                asked = exchange.asked[owner]
                rows, refusals = self.kernels.insert_missing(asked, exchange.found[owner])
                has_room &= self._check_insertion(lookup, owner, refusals)
                updates[owner].append(
                    LookupGradients(replace(asked, left_out=left_out), rows, arrived)
                )
            if replicated:
                dense = [
                    subject.to_host(route.densify(subject.to_device(own), route.counts))
                    for route, own in zip(exchange.routes, sums, strict=True)
                ]
                for owner in workers:
                    updates[owner].append(
                        self._replicas(replicated, owner, sum(dense[1:], dense[0]))
                    )
        if has_room:
            for of_owner in updates:
                self.update(of_owner)
        return has_room

    def _exchange(self, lookup: Lookup) -> _Exchange:
        """Runs and checks the forward pass of all workers."""
        subject, tables = self.subject, tables_in(lookup[0])
        float_bytes = 4 if isinstance(self.kernels, CoreKernels) and self.workers > 1 else 0
        routings = [
            Routing({t: self.placements[t].seen_from(sender) for t in tables}, float_bytes)
            for sender in range(self.workers)
        ]
        routes = [
            self.kernels.route(list(map(subject.request, requests)), routing)
            for requests, routing in zip(lookup, routings, strict=True)
        ]
        counts = np.stack([subject.to_host(route.counts) for route in routes])
        sent = [subject.to_host(route.keys(route.counts)) for route in routes]
        sent_segments = list(map(segments.check, lookup, routings, counts, sent))
        self.pooled_segments += (counts[:, :, 0] != counts[:, :, 1]).sum()
        for requests, route in zip(lookup, routes, strict=True):
            self._check_bounds(requests, route.bounds)

        asked = []
        for owner, keys in enumerate(self._all_to_all(sent, counts[:, :, 0].sum(axis=2))):
            shards = [self.shards[table][owner] for table in tables]
            asked.append(ReceivedKeys(shards, keys, subject.to_device(counts[:, owner].copy())))
        replies, found = zip(*map(self.kernels.lookup, asked), strict=True)
        floats = (counts[:, :, 1] @ [table.width for table in tables]).T
        for sender, reply in enumerate(self._all_to_all(map(subject.to_host, replies), floats)):
            route, requests = routes[sender], lookup[sender]
            self._check_outputs(requests, route.expand(reply))
            if plain := [i for i, request in enumerate(requests) if not request.owners_can_pool]:
                last = plain[-1]
                self._check_outputs([requests[last].unpooled()], [route.unpooled(reply, last)])
        return _Exchange(routes, counts, sent_segments, asked, list(found))

    def _reduce(
        self, requests: Requests, exchange: _Exchange, sender: int, gradients: Sequence[Array]
    ) -> Array:
        """Returns and checks the gradients that one worker sends."""
        subject, route = self.subject, exchange.routes[sender]
        on_device = list(map(subject.to_device, gradients))
        sums = subject.to_host(route.reduce_gradients(on_device, route.counts))
        parts = _split(sums, exchange.counts[sender, :, 1] * [t.width for t in tables_in(requests)])
        pairs = list(zip(requests, gradients, strict=True))
        for segment, actual in zip(exchange.segments[sender], parts, strict=True):
            table = segment.table
            terms = np.concatenate([reference.unpool(r, g) for r, g in pairs if r.table is table])
            assert_close(actual.reshape(-1, table.width), segment.sums(terms), f"sums of {table}")
        return sums

    def _replicas(self, tables: list[Table], owner: int, summed: Array) -> LookupGradients:
        """Returns what `update` takes for the all-reduced gradients of replicated tables."""
        to_device = self.subject.to_device
        keys = np.concatenate([table.fixed_keys for table in tables])
        counts = np.array([[[table.rows for table in tables]] * 2])
        touched = np.where(summed[-len(keys) :] > 0, keys, -(2**63))
        shards = [self.shards[table][owner] for table in tables]
        asked = ReceivedKeys(shards, to_device(touched), to_device(counts))
        _, rows = self.kernels.lookup(asked)
        return LookupGradients(asked, rows, to_device(summed[: -len(keys)]))

    def _all_to_all(self, buffers: Iterable[Array], splits: Array) -> list[Tensor]:
        runs = map(_split, buffers, splits)
        return [self.subject.to_device(np.concatenate(got)) for got in zip(*runs, strict=True)]

    def _check_bounds(self, requests: Requests, bounds: Tensor) -> None:
        for table, found in zip(tables_in(requests), self.subject.to_host(bounds), strict=True):
            keys = np.concatenate([_keys(requests, table), table.valid_keys])
            widened = min(found[0], table.valid_keys[0]), max(found[1], table.valid_keys[1])
            assert widened == (keys.min(), keys.max()), f"the bounds of {table} are {found}"

    def _check_outputs(self, requests: Requests, outputs: Sequence[Tensor]) -> None:
        for request, output in zip(requests, map(self.subject.to_host, outputs), strict=True):
            table, keys = request.table, request.keys
            expected, what = self.whole[table].vectors(keys), f"the vectors of {table}"
            if request.splits is None:
                # These must be equal bit for bit. What a key outside its table reads is never used.
                valid = (keys >= table.valid_keys[0]) & (keys <= table.valid_keys[1])
                assert_array_equal(output[valid], expected[valid], what)
            else:
                assert_close(output, reference.pool(request, expected), what)

    def _check_insertion(self, lookup: Lookup, owner: int, refusals: Tensor) -> bool:
        """Adds an owner's new keys to the reference. Returns whether all tables had room for them."""
        tables = tables_in(lookup[0])
        requests = [request for own in lookup for request in own]
        expected = np.zeros((len(tables), len(Refusal)))
        for i, table in enumerate(tables):
            whole, placement = self.whole[table], self.placements[table]
            new = np.setdiff1d(_keys(requests, table), whole.keys)
            new = new[placement.holds(new, owner)]
            rows = placement.holds(whole.keys, owner).sum() + len(new)
            if rows > (table.max_rows_per_worker or rows):
                expected[i, Refusal.TABLE_FULL] = 1
            else:
                whole.add(new)
        assert_array_equal(self.subject.to_host(refusals), expected, "the refusals")
        return not expected.any()
