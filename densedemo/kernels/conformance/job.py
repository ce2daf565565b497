"""Plays all workers of a job on one set of kernels, and holds every stage to the reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from densedemo.embedding.placement.registry import placement_named
from densedemo.embedding.placement.row_wise import RowWise
from densedemo.embedding.request import Refusal, Request, Tensor, tables_in
from densedemo.embedding.table import Table
from densedemo.hashing import salt
from densedemo.kernels.conformance import reference, segments
from densedemo.kernels.interface import Kernels, Local, Received, Route, Routing, ShardSpec
from densedemo.kernels.rules import RowStep, rule_named

RATE, SCALE = 0.25, 0.5
Lookup = Sequence[Sequence[Request]]  # each worker's requests, in NumPy arrays, of the same tables


@dataclass(frozen=True)
class Subject:
    """A set of kernels, and how arrays get to and from it."""

    kernels: Kernels
    to_device: Callable[[np.ndarray], Tensor]
    to_host: Callable[[Tensor], np.ndarray]
    to_variable: Callable[[np.ndarray], Any]  # which `step_dense` and `assign` can change
    device: str = ""
    as_graph: Callable[[Callable[[], Any]], Any] = lambda function: function()

    def request(self, request: Request) -> Request:
        arrays = {name: getattr(request, name) for name in ("keys", "splits", "weights")}
        return replace(
            request, **{n: self.to_device(a) for n, a in arrays.items() if a is not None}
        )


def assert_close(actual: np.ndarray, expected: np.ndarray, what: str) -> None:
    """To float32's rounding, relative to the largest number in each row."""
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    size = np.maximum(1, np.abs(expected).max(axis=-1, keepdims=True, initial=0))
    assert_allclose(actual / size, expected / size, rtol=0, atol=2e-5, err_msg=what)


def _cut(flat: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    assert len(flat) == sizes.sum(), f"a buffer has {len(flat)} elements, not {sizes.sum()}"
    return np.split(flat, np.cumsum(sizes)[:-1])


def alone(tables: Sequence[Table]) -> Routing:
    return Routing(dict.fromkeys(tables, RowWise(1)))


def _tables(lookup: Lookup) -> list[Table]:
    return tables_in(lookup[0])


def _keys(requests: Sequence[Request], table: Table) -> np.ndarray:
    return np.concatenate([request.keys for request in requests if request.table is table])


@dataclass(frozen=True)
class _Exchange:
    """A lookup between its forward and its backward pass."""

    routes: list[Route]  # by sender
    counts: np.ndarray  # [sender, owner, 2, table]
    segments: list[list[segments.Segment]]  # by sender, in the buffer's order
    asked: list[Received]  # by owner
    found: list[Any]


class Job:
    """With `workers` 0 there is one worker, which skips the exchange if its kernels can."""

    def __init__(
        self, subject: Subject, tables: Sequence[Table], workers: int = 0, rule: str = "sgd"
    ) -> None:
        self.subject, self.kernels, self.workers = subject, subject.kernels, workers or 1
        self._alone, self.pooled_segments = not workers, 0
        # Tables that need not use all workers take turns: the last two, the last one, or all.
        self.placements = {
            table: placement_named(table.placement, self.workers, range(self.workers)[-(i % 3) :])
            for i, table in enumerate(tables, 2)
        }
        # With a tiny epsilon, Adam would turn the rounding of a sum that cancels into a whole step.
        self.rule = rule_named(rule, 0.8, 0.9, 0.05)
        self.whole = {
            t: reference.WholeTable(t, salt(t.name), self.rule.for_table(t)) for t in tables
        }
        self.shards = {t: [self._new_shard(t, r) for r in range(self.workers)] for t in tables}

    def step(self, *lookups: Lookup, draw: Callable[[tuple[int, int]], np.ndarray]) -> bool:
        """A training step, in which `draw` makes each output's gradient. False if it was refused."""
        gradients = [
            [[draw((reference.bag_count(r), r.table.width)) for r in own] for own in lookup]
            for lookup in lookups
        ]
        local = self._alone and all(self.kernels.suits_local(_tables(each)) for each in lookups)
        sound = (self._local_step if local else self._exchanged_step)(lookups, gradients)
        by_key: dict[Table, list[tuple[np.ndarray, np.ndarray]]] = {}
        for lookup, of_lookup in zip(lookups, gradients, strict=True):
            for requests, of_worker in zip(lookup, of_lookup, strict=True):
                for request, gradient in zip(requests, of_worker, strict=True):
                    pair = request.keys, SCALE * reference.unpool(request, gradient)
                    by_key.setdefault(request.table, []).append(pair)
        for table, pairs in by_key.items() if sound else []:
            keys, values = map(np.concatenate, zip(*pairs, strict=True))
            self.whole[table].step(keys, values, RATE)
        self.check_rows()
        return sound

    def read(self, lookup: Lookup) -> None:
        """A forward pass alone."""
        if self._alone and self.kernels.suits_local(_tables(lookup)):
            outputs, _, bounds = self.kernels.serve_locally(self._local(lookup))
            self._check_bounds(lookup[0], bounds)
            self._check_outputs(lookup[0], outputs)
        else:
            self._exchange(lookup)
        self.check_rows()

    def stored(self, table: Table) -> tuple[np.ndarray, list[np.ndarray]]:
        """All shards' keys and matrices, in the order in which they hold them."""
        matrices, placement, parts = (
            len(self.whole[table].matrices),
            self.placements[table],
            list[Any](),
        )
        for rank, shard in enumerate(self.shards[table]):
            rows = shard.row_count()
            pieces = shard.read(0, rows // 3, matrices), shard.read(rows // 3, rows, matrices)
            assert all(placement.holds(keys, rank).all() for keys, _ in pieces), "a stray row"
            own = [(keys, *values) for keys, values in pieces]
            if placement.is_replicated and rank:
                np.testing.assert_equal(own, parts, "the copies of a replicated table")
            else:
                parts += own
        keys, *values = map(np.concatenate, zip(*parts, strict=True))
        return keys, values

    def check_rows(self) -> None:
        """The reference then goes on from the kernels' numbers, so that rounding never adds up."""
        for table, whole in self.whole.items():
            keys, matrices = self.stored(table)
            order = np.argsort(keys)
            assert_array_equal(keys[order], whole.keys, f"the keys of {table}")
            for number, matrix in enumerate(matrices):
                what = f"matrix {number} of {table} under {whole.rule.name}"
                assert_close(matrix[order], whole.matrices[number], what)
            whole.matrices = [matrix[order].astype(float) for matrix in matrices]

    def _new_shard(self, table: Table, rank: int) -> Any:
        spec = ShardSpec.of(
            table, self.placements[table], rank, salt(table.name), self.subject.device
        )
        shard = self.kernels.new_shard(spec)
        rule = self.whole[table].rule
        shard.reset_state(rule.state_widths(table.width), rule.state_fill)
        return shard

    def update(self, lookups: list[tuple[Any, Any, Any]], scale: float = SCALE) -> None:
        """The kernels' half of a step."""
        steps: dict[Any, RowStep] = {}
        for table, shards in self.shards.items():
            rule = self.whole[table].rule
            steps |= dict.fromkeys(shards, RowStep(rule, RATE, RATE * rule.weight_decay))
        self.kernels.update(
            lookups, steps.__getitem__, self.subject.to_device(np.array(scale, np.float32))
        )

    def _local(self, lookup: Lookup) -> Local:
        tables, requests = _tables(lookup), list(map(self.subject.request, lookup[0]))
        return Local([self.shards[table][0] for table in tables], tables, requests)

    def _local_step(self, lookups: Sequence[Lookup], gradients: list[Any]) -> bool:
        def forward_and_claim() -> Any:
            served = [self.kernels.serve_locally(each) for each in asked]
            claims = [self.kernels.claim(a, s[1]) for a, s in zip(asked, served, strict=True)]
            return served, claims

        asked = list(map(self._local, lookups))
        served, claims = self.subject.as_graph(forward_and_claim)
        for lookup, (outputs, _, bounds) in zip(lookups, served, strict=True):
            self._check_bounds(lookup[0], bounds)
            self._check_outputs(lookup[0], outputs)
        sound, updates = True, []
        for i, (rows, refusals) in enumerate(claims):
            sound &= self._check_claim(lookups[i], 0, refusals)
            updates.append((asked[i], rows, list(map(self.subject.to_device, gradients[i][0]))))
        if sound:
            self.update(updates)
        return sound

    def _exchanged_step(self, lookups: Sequence[Lookup], gradients: list[Any]) -> bool:
        sound, exchanges = True, list(map(self._exchange, lookups))
        updates: list[list[tuple[Any, Any, Any]]] = [[] for _ in range(self.workers)]
        for lookup, exchange, of_lookup in zip(lookups, exchanges, gradients, strict=True):
            sums = [self._collapse(lookup, exchange, w, of_lookup[w]) for w in range(self.workers)]
            floats = exchange.counts[:, :, 1] @ [table.width for table in _tables(lookup)]
            replicated = [
                table for table in _tables(lookup) if self.placements[table].is_replicated
            ]
            left_out = frozenset(map(_tables(lookup).index, replicated))
            for owner, arrived in enumerate(self._all_to_all(sums, floats)):
                rows, refusals = self.kernels.claim(exchange.asked[owner], exchange.found[owner])
                sound &= self._check_claim(lookup, owner, refusals)
                asked = replace(exchange.asked[owner], left_out=left_out)
                updates[owner].append((asked, rows, arrived))
            if replicated:
                dense = [
                    self.subject.to_host(route.densify(self.subject.to_device(own), route.counts))
                    for route, own in zip(exchange.routes, sums, strict=True)
                ]
                for owner in range(self.workers):
                    updates[owner].append(self._replicas(replicated, owner, sum(dense)))
        for of_owner in updates if sound else []:
            self.update(of_owner)
        return sound

    def _exchange(self, lookup: Lookup) -> _Exchange:
        subject, tables = self.subject, _tables(lookup)
        float_bytes = 4 * (self.kernels.pools and self.workers > 1)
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
        found_segments = list(map(segments.check, lookup, routings, counts, sent))
        self.pooled_segments += (counts[:, :, 0] != counts[:, :, 1]).sum()
        for requests, route in zip(lookup, routes, strict=True):
            self._check_bounds(requests, route.bounds)

        asked = [
            Received([self.shards[t][owner] for t in tables], keys, subject.to_device(own.copy()))
            for owner, keys in enumerate(self._all_to_all(sent, counts[:, :, 0].sum(axis=2)))
            for own in [counts[:, owner]]
        ]
        replies, found = zip(*map(self.kernels.serve, asked), strict=True)
        floats = (counts[:, :, 1] @ [table.width for table in tables]).T
        for sender, reply in enumerate(self._all_to_all(map(subject.to_host, replies), floats)):
            route, requests = routes[sender], lookup[sender]
            self._check_outputs(requests, route.expand(reply))
            for i in [i for i, request in enumerate(requests) if not request.owners_can_pool][-1:]:
                self._check_outputs([requests[i].unpooled()], [route.unpooled(reply, i)])
        return _Exchange(routes, counts, found_segments, asked, list(found))

    def _collapse(
        self, lookup: Lookup, exchange: _Exchange, sender: int, gradients: list[np.ndarray]
    ) -> np.ndarray:
        subject, route, tables = self.subject, exchange.routes[sender], _tables(lookup)
        sums = subject.to_host(
            route.collapse(list(map(subject.to_device, gradients)), route.counts)
        )
        parts = _cut(sums, exchange.counts[sender, :, 1] * [table.width for table in tables])
        pairs = list(zip(lookup[sender], gradients, strict=True))
        for segment, actual in zip(exchange.segments[sender], parts, strict=True):
            table = segment.table
            by_key = np.concatenate([reference.unpool(r, g) for r, g in pairs if r.table is table])
            assert_close(
                actual.reshape(-1, table.width), segment.sums(by_key), f"the sums of {table}"
            )
        return sums

    def _replicas(self, tables: list[Table], owner: int, summed: Any) -> tuple[Any, Any, Any]:
        """What `update` takes for the all-reduced gradients."""
        keys, to_device = np.concatenate([t.fixed_keys for t in tables]), self.subject.to_device
        counts = np.array([[[table.rows for table in tables]] * 2])
        touched = np.where(summed[-len(keys) :] > 0, keys, -(2**63))
        shards = [self.shards[table][owner] for table in tables]
        asked = Received(shards, to_device(touched), to_device(counts))
        return asked, self.kernels.serve(asked)[1], to_device(summed[: -len(keys)])

    def _all_to_all(self, buffers: Any, splits: np.ndarray) -> list[Tensor]:
        runs = map(_cut, buffers, splits)
        return [self.subject.to_device(np.concatenate(got)) for got in zip(*runs, strict=True)]

    def _check_bounds(self, requests: Sequence[Request], bounds: Tensor) -> None:
        for table, found in zip(_tables([requests]), self.subject.to_host(bounds), strict=True):
            keys = np.concatenate([_keys(requests, table), table.valid_keys])
            widened = min(found[0], table.valid_keys[0]), max(found[1], table.valid_keys[1])
            assert widened == (keys.min(), keys.max()), f"the bounds of {table} are {found}"

    def _check_outputs(self, requests: Sequence[Request], outputs: Sequence[Tensor]) -> None:
        for request, output in zip(requests, map(self.subject.to_host, outputs), strict=True):
            table, keys = request.table, request.keys
            expected, what = self.whole[table].vectors(keys), f"the vectors of {table}"
            # Bit for bit. What a key outside its table reads is not used.
            if request.splits is None:
                valid = (keys >= table.valid_keys[0]) & (keys <= table.valid_keys[1])
                assert_array_equal(output[valid], expected[valid], what)
            else:
                assert_close(output, reference.pool(request, expected), what)

    def _check_claim(self, lookup: Lookup, owner: int, refusals: Tensor) -> bool:
        tables, requests = _tables(lookup), [request for own in lookup for request in own]
        expected = np.zeros((len(tables), len(Refusal)))
        for i, table in enumerate(tables):
            whole = self.whole[table]
            new = np.setdiff1d(_keys(requests, table), whole.keys)
            new = new[self.placements[table].holds(new, owner)]
            rows = self.placements[table].holds(whole.keys, owner).sum() + len(new)
            if rows > (table.max_rows_per_worker or rows):
                expected[i, Refusal.TABLE_FULL] = 1
            else:
                whole.add(new)
        assert_array_equal(self.subject.to_host(refusals), expected, "the refusals")
        return not expected.any()
