"""What the CUDA core promises beyond its answers, on the emulator: no waits, no copies, no loss."""

import ctypes

import numpy as np
import pytest

import densedemo
from densedemo.hashing import initial_values
from densedemo.kernels import build, compilers
from densedemo.kernels.conformance.inputs import UNPOOLED, Draw, Table
from densedemo.kernels.conformance.job import Job, alone
from densedemo.kernels.interface import LocalRequests, LookupGradients, ReceivedKeys
from densedemo.kernels.placement import RowWise
from densedemo.kernels.requests import Request
from densedemo.kernels.rules import RowStep, rule_named
from densedemo.kernels.shard import Refusal, ShardRows, ShardSpec
from densedemo.planning import memory
from densedemo.runtime.host.compiler import cxx
from tests.support.processes import run
from tools.gpu_check import array_kernels, ctypes_core, layers
from tools.gpu_check.ctypes_core import Call, Core, CoreError, Status, array_of

_in_use = []  # a shard may outlive its test, and then calls its allocator


class Allocator:
    """Counts the core's memory. `refuses(size, lasting)` says which requests fail."""

    def __init__(self):
        self.blocks = {}
        self.refuses = lambda *_: False
        self.most_scratch = self.released_lasting = 0
        functions = ctypes_core.Allocate(self._allocate), ctypes_core.Release(self._release)
        self.call = Call(allocate=functions[0], release=functions[1])
        _in_use.append(self)

    def held(self, lasting):
        return sum(len(block) for block, kind in self.blocks.values() if kind == lasting)

    def _allocate(self, _, size, lasting):
        if self.refuses(size, lasting):
            return None
        block = np.full(size, 0xA5, np.uint8)
        self.blocks[block.ctypes.data] = block, lasting
        self.most_scratch = max(self.most_scratch, self.held(False))
        return block.ctypes.data

    def _release(self, _, address):
        block, lasting = self.blocks.pop(address)
        self.released_lasting += lasting * len(block)


def bare(kernels, call=None):
    kernels.build(print)
    return array_kernels.subject_of(Core(kernels.core.path, call=call), kernels.name)


def stepping(job):
    step = RowStep(job.rule, 1)
    return lambda _: step


@pytest.fixture
def allocator():
    return Allocator()


@pytest.fixture
def subject(allocator):
    return bare(build.emulated(), allocator.call)


def queue_step(job, asked):
    """Without looking at any result. Returns the refusals."""
    outputs, found, _ = job.kernels.lookup_local(asked)
    rows, refusals = job.kernels.insert_missing(asked, found)
    job.kernels.update(
        [LookupGradients(asked, rows, [np.ones_like(o) for o in outputs])], stepping(job), 1
    )
    return refusals


def activity_of(core, work):
    before = core.activity()
    work()
    return tuple(after - start for after, start in zip(core.activity(), before, strict=True))


def test_launches_copies_and_waits_do_not_depend_on_the_number_of_tables(subject):
    """The first step also grows every table and its index."""
    core, kernels, seen = subject.kernels.core, subject.kernels, []
    for count in (2, 26, 200):
        tables = [Table(f"t{i}", 4 + i % 3, rows=50 if i % 2 else 0) for i in range(count)]
        job = Job(subject, tables, 0, "adam")
        kinds = [UNPOOLED, (0, "mean", True)]
        asked = job.local([Draw(0).request(t, range(50), 20, k) for t in tables for k in kinds])
        steps = [activity_of(core, lambda j=job, a=asked: queue_step(j, a)) for _ in range(2)]

        def exchange(asked=asked, job=job):
            route = kernels.route(asked.requests, alone(asked.tables))
            received = ReceivedKeys(asked.shards, route.keys(route.counts), route.counts)
            reply, found = kernels.lookup(received)
            sums = route.reduce_gradients(route.expand(reply), route.counts)
            kernels.update(
                [LookupGradients(received, kernels.insert_missing(received, found)[0], sums)],
                stepping(job),
                1,
            )

        seen.append((*steps, activity_of(core, exchange)))
    for of_few, *of_many in zip(*seen, strict=True):
        assert of_many[0] == of_many[1] == of_few
    assert [waits for _, _, waits in seen[0][:2]] == [0, 0]
    assert 10 < seen[0][1][0] < 30


def test_tables_grow_rightly_while_the_host_runs_many_steps_ahead():
    table = Table("t", 2)
    job = Job(bare(build.emulated(), Call(stream=1)), [table])
    batches = [np.arange(700 * step, 700 * step + 1000) for step in range(8)]
    refusals = [queue_step(job, job.local([Request(table, keys)])) for keys in batches]
    assert all((each == 77).all() for each in refusals)  # nothing has run yet
    keys, (values,), _ = job.stored(table)
    assert not np.any(refusals)
    np.testing.assert_array_equal(keys, np.arange(5900))
    moved = job.whole[table].vectors(keys) - values
    np.testing.assert_allclose(moved[:, 0], np.bincount(np.concatenate(batches)), atol=1e-6)


def test_a_table_grows_without_a_copy_and_within_the_plan(subject, allocator):
    table, rule, step = Table("t", 64), "adagrad", 5000
    job = Job(subject, [table], 0, rule)
    for start in range(0, 12 * step, step):
        queue_step(job, job.local([Request(table, np.arange(start, start + step))]))
    held = allocator.held(True)
    queue_step(
        job, job.local([Request(table, np.arange(step))])
    )  # no new key, and yet room for all
    rows, row_bytes = job.shards[table][0].row_count(), 2 * 4 * table.width
    assert rows == 12 * step and held < allocator.held(True)
    assert allocator.released_lasting < 0.2 * rows * row_bytes  # only the earlier indexes
    planned = memory.rows_allocated("cuda", densedemo.Table("t", 64), rows, step) * (
        row_bytes + memory.INDEX_BYTES["cuda"]
    )
    assert allocator.held(True) == pytest.approx(planned, rel=0.1)
    held = allocator.held(True)
    for _ in range(5):
        queue_step(job, job.local([Request(table, np.arange(step))]))
    assert allocator.held(True) == held  # unused promises are taken back


def test_a_steps_scratch_is_within_the_plan(subject, allocator):
    table, count = Table("t", 64, rows=1000), 100_000
    job = Job(subject, [table])
    queue_step(job, job.local([Draw(0).request(table, range(1000), count)]))
    measured = allocator.most_scratch + 2 * 8 * count  # the caller holds two arrays of rows
    assert measured == pytest.approx(
        memory.working_bytes("cuda", densedemo.Table("t", 64, rows=1000), count, 0), rel=0.1
    )


def test_without_memory_new_rows_are_refused_but_those_that_fit_are_not(subject, allocator):
    table, draw = Table("t", 8), Draw(0)
    job = Job(subject, [table], 0, "adagrad")
    job.step([[Request(table, np.arange(100))]], draw=draw.quarters)
    allocator.refuses = lambda _, lasting: lasting
    # Room for 5,000 new keys cannot be reserved, but only ten are new.
    assert job.step([[draw.request(table, range(110), 5000)]], draw=draw.quarters)
    asked = job.local([Request(table, np.arange(5000))])
    _, refusals = job.kernels.insert_missing(asked, job.kernels.lookup_local(asked)[1])
    assert np.flatnonzero(refusals).tolist() == [Refusal.NO_MEMORY]
    assert (
        job.shards[table][0].insert(ShardRows(np.arange(5000), [draw.normal((5000, 8))]))
        is Refusal.NO_MEMORY
    )
    job.check_rows()
    allocator.refuses = lambda *_: False
    assert job.step([[Request(table, np.arange(5000))]], draw=draw.quarters)


@pytest.mark.parametrize("megabytes", [40, 130, 160, 200])
def test_reserving_ahead_never_starves_the_step(subject, allocator, megabytes):
    """Rows for all 150,000 keys would take 120 MB, but only 100 are distinct."""
    table, draw = Table("t", 64), Draw(0)
    job = Job(subject, [table], 0, "lazy_adam")
    allocator.refuses = lambda size, _: (
        allocator.held(True) + allocator.held(False) + size > megabytes << 20
    )
    asked = job.local([draw.request(table, range(100), 150_000, (5, "sum", False))])
    refusals = []
    _, _, waits = activity_of(job.kernels.core, lambda: refusals.append(queue_step(job, asked)))
    assert not np.any(refusals) and job.shards[table][0].row_count() == 100
    assert waits == (allocator.held(True) < 1 << 20) == (megabytes < 150)


def test_a_large_fixed_table_needs_no_block_as_large(subject, allocator):
    allocator.refuses = lambda size, _: size > 1 << 28
    table = Table("t", 512, rows=2**19 + 300, seed=7)
    shard = subject.kernels.new_shard(ShardSpec(table, RowWise(1)))
    shard.reset_state([1], 0.5)
    keys, values = shard.read_matrix(0, 512, 2**19 - 5, 305)
    found, (_, (same_values, state), _) = shard.find(keys)
    assert found.all() and (values == same_values).all()
    np.testing.assert_array_equal(values, initial_values(keys, 512, 7, table.init_scale))
    assert (state == 0.5).all() and allocator.held(True) < 1.001 * table.rows * 513 * 4


@pytest.mark.parametrize("call", ["insert_missing", "update", "erase"])
def test_a_call_that_runs_out_of_scratch_anywhere_changes_nothing(subject, allocator, call):
    table, draw = Table("t", 8), Draw(0)
    job = Job(subject, [table], 0, "adam")
    job.step([[Request(table, np.arange(100))]], draw=draw.quarters)
    asked = job.local([draw.request(table, range(100 if call == "update" else 900), 2000)])
    outputs, found, _ = job.kernels.lookup_local(asked)
    work = {
        "insert_missing": lambda: job.kernels.insert_missing(asked, found),
        "update": lambda: job.kernels.update(
            [LookupGradients(asked, found, outputs)], stepping(job), 1
        ),
        "erase": lambda: asked.shards[0].erase(np.arange(50)),
    }[call]
    for granted in range(100):
        requests = iter(range(1000))
        allocator.refuses = lambda _, lasting, r=requests, n=granted: not lasting and next(r) >= n
        try:
            work()
            break
        except CoreError as error:
            assert error.status is Status.OUT_OF_MEMORY
        allocator.refuses = lambda *_: False
        job.read([[Request(table, np.arange(900))]])
    assert 4 < granted < 99


def test_a_hot_keys_gradients_are_summed_as_a_tree_of_pieces(subject):
    """So no thread adds more than 32 numbers in a row."""
    table, random = Table("t", 1, rows=3, init_scale=0.0), np.random.default_rng(0)
    keys = random.permutation(np.repeat([0, 1, 2], [7, 40_000, 5]))
    gradient, job = random.standard_normal((len(keys), 1), np.float32), Job(subject, [table])
    asked = job.local([Request(table, keys)])
    job.kernels.update(
        [LookupGradients(asked, job.kernels.lookup_local(asked)[1], [gradient])], stepping(job), 1
    )
    sums = terms = gradient[keys == 1, 0]
    while len(sums) > 1:
        sums = np.array([np.cumsum(sums[i : i + 32])[-1] for i in range(0, len(sums), 32)])
    assert -job.stored(table)[1][0][1, 0] == sums[0] != np.cumsum(terms)[-1]


@pytest.mark.parametrize("splits", [[0, 3, 2, 4], [1, 2, 3, 4], [0, 1, 2, 3], [0, 9, -9, 4]])
def test_malformed_bags_are_an_error_on_the_cpu_and_nan_on_a_gpu(subject, splits):
    table = Table("t", 4)
    request = Request(table, np.arange(4), np.array(splits))
    job = Job(bare(build.native_for_this_cpu()), [table])
    with pytest.raises(CoreError, match="do not divide its keys"):
        job.kernels.lookup_local(job.local([request]))
    job = Job(subject, [table])
    assert np.isnan(job.kernels.lookup_local(job.local([request]))[0][0]).any()


@pytest.mark.parametrize("core", [build.native_for_this_cpu, build.emulated])
def test_each_table_has_its_own_rule_and_rate_and_an_unknown_rule_is_an_error(core):
    kernels, rules = bare(core()).kernels, [rule_named("sgd"), rule_named("adagrad")]
    tables = [Table(rule.name, 4, rows=2, init_scale=0.0) for rule in rules]
    shards = [kernels.new_shard(ShardSpec(table, RowWise(1))) for table in tables]
    shards[1].reset_state([4], 16.0)
    asked = LocalRequests(shards, tables, [Request(table, np.array([1])) for table in tables])
    arrays = {"rows": kernels.lookup_local(asked)[1], "vectors": [np.full((1, 4), 3, "f")] * 2}
    settings = [ctypes_core.Optimizer.of(RowStep(rules[0], rate)).settings for rate in (1, 10)]

    def update(*names):
        each = map(ctypes_core.Optimizer, names, settings)
        batch = ctypes_core.Batch.of(kernels.describe(asked, shards, **arrays), 2)
        optimizers = array_of(ctypes_core.Optimizer, list(each))
        kernels.core.update(array_kernels.handles(shards), optimizers, batch, np.ones(1, "f"))

    update(b"sgd", b"adagrad")
    for names, phrase in [
        ((b"sgd", b"nadam"), "no optimizer called nadam"),
        ((b"sgd", b"sgd"), "another"),
    ]:
        with pytest.raises(CoreError, match=phrase):
            update(*names)
    rows = [shard.find(np.arange(2))[1].matrices[0][:, 0] for shard in shards]
    np.testing.assert_allclose(rows, [[0, -3], [0, -10 * 3 / 5]], rtol=1e-6)


def test_the_mirror_of_the_c_structures_has_their_sizes(tmp_path):
    names = ["Call", "TableSpec", "Feature", "Batch", "Optimizer", "VectorList"]
    names += ["Piece", "StepChecks", "DenseWeight"]
    sizes = {name: ctypes.sizeof(getattr(ctypes_core, name)) for name in names}
    sizes["LayerCall"] = ctypes.sizeof(layers.LayerCall)
    lines = [f"static_assert(sizeof(densedemo::{name}) == {size});" for name, size in sizes.items()]
    (tmp_path / "sizes.cc").write_text("\n".join(['#include "common/layers.h"', *lines]))
    flags = ["-std=c++17", "-fsyntax-only", f"-I{compilers.SOURCES}"]
    assert run([*cxx(), *flags, tmp_path / "sizes.cc"]).stdout == ""
