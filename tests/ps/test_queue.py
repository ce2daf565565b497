"""The chief's queue, without a job."""

from densedemo.ps.messages import Rates, WorkItem, WorkResult
from densedemo.ps.queue import WorkQueue


def item(batch, needs_commit=False):
    return WorkItem(batch, 0, 1, 8, Rates(0.1, {}), None, needs_commit=needs_commit)


def queue_of(batches, is_alive=lambda _: True, max_staleness=None):
    queue = WorkQueue(is_alive, lease_seconds=100, workers=3)
    queue.add([item(batch) for batch in range(batches)])
    queue.open(None, max_staleness)
    return queue


def done(batch):
    return WorkResult(batch, 0)


def test_a_lost_workers_batch_goes_to_another_and_counts_once():
    alive = {0, 1}
    queue = queue_of(3, alive.__contains__)
    assert [queue.take(worker, None, False).batch for worker in (0, 1)] == [0, 1]
    alive.remove(0)
    assert queue.take(1, done(1), False).batch == 0
    assert queue.take(1, done(0), False).batch == 2
    alive.add(0)
    assert queue.take(0, done(0), False) is None  # it was only frozen
    results = iter(lambda: queue.collect(0), None)
    assert [(worker, result.batch) for worker, result in results] == [(1, 1), (1, 0)]


def test_a_slow_batch_holds_the_others_back_only_under_a_bound():
    for bound, expected in ((None, [1, 2, 3, 4]), (2, [1, 2])):
        queue, taken = queue_of(5, max_staleness=bound), []
        queue.take(0, None, False)
        while leased := queue.take(1, done(taken[-1]) if taken else None, False):
            taken.append(leased.batch)
            queue.count_applied()
        assert taken == expected


def test_a_batch_that_needs_a_commit_is_the_only_one_out_until_it_is_counted():
    queue = queue_of(0)
    queue.add([item(batch, needs_commit=batch == 1) for batch in range(4)])
    assert queue.take(0, None, False).batch == 0
    assert queue.take(0, done(0), False) is None
    queue.count_applied()
    assert queue.take(0, None, False).batch == 1
    assert queue.take(0, done(1), False) is None
    queue.count_applied()
    assert [queue.take(worker, None, False).batch for worker in (0, 1)] == [2, 3]
