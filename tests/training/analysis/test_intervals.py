"""By simulation: the intervals hold the true difference as often as they claim.

`python -m tests.training.analysis.test_intervals` prints the table of docs/evaluation.md.
"""

import numpy as np
import pytest
from scipy import stats

from densedemo.runtime.group import ProcessGroup
from densedemo.training.analysis import intervals
from densedemo.training.metrics.cells import Cells
from densedemo.training.metrics.columns import Column
from densedemo.training.metrics.pointwise import LabelMetrics

METRICS = ("auc", "gauc", "accuracy", "logloss", "ne", "calibration")
# The users, the spread of the logarithm of their sizes, and the logit of the base rate.
WORLDS = {
    "1,000 users of 8 samples": (1000, 0.0, 0.0),
    "2,000 users, a few of whom have most samples": (2000, 1.5, 0.0),
    "40 users of 8 samples": (40, 0.0, 0.0),
    "1,000 users, with 2% positives": (1000, 0.5, -4.8),
}


class Alone(ProcessGroup):
    process_index, process_count = 0, 1

    def gather_arrays(self, array, to=None):
        return [array]


def draw(random, users, spread, base):
    """Each model errs in a way of its own for each user, so a user's samples are far from independent."""
    sizes = np.ceil(8 * np.exp(spread * random.normal(size=users) - spread**2 / 2)).astype(int)
    user = np.repeat(random.permutation(users), sizes)
    truth = base + random.normal(size=users)[user] + random.normal(size=len(user))
    labels = random.random(len(user)) < 1 / (1 + np.exp(-truth))

    def scores(error):
        return truth + error * (
            random.normal(size=users)[user] + 0.5 * random.normal(size=len(user))
        )

    return labels, scores(0.5), scores(0.7), user


def differences(labels, first, second, users):
    groups = None
    if users is not None:
        (groups := Column(np.int64)).append(users)
    cells, estimates = Cells(Alone(), len(labels), groups, resampled=True), []
    for scores in (first, second):
        metrics = LabelMetrics([n for n in METRICS if groups or n != "gauc"], "logit", "the label")
        metrics.update(labels, scores, None)
        estimates.append(metrics.estimates(cells))
    return {n: intervals.difference(estimates[0][n], estimates[1][n]) for n in estimates[0]}


def coverage(world, trials, grouped=True, independent=False):
    """Returns each metric's share of the intervals that hold the difference in many such data sets as one."""
    random, (users, *shape) = np.random.default_rng(0), WORLDS[world]

    def sample(count):
        if not independent:
            return draw(random, count, *shape)
        labels, first, second, user = draw(random, 4 * count, *shape)
        one_each = np.unique(user, return_index=True)[1]
        return labels[one_each], first[one_each], second[one_each], user[one_each]

    *everyone, user = sample(min(trials, 300) * users)
    truth = differences(*everyone, user if grouped else None)
    hits = {name: [] for name in truth}
    for _ in range(trials):
        *columns, user = sample(users)
        for name, found in differences(*columns, user if grouped else None).items():
            if np.isfinite(found.low[0]):
                hits[name].append(found.low[0] <= truth[name].values[0] <= found.high[0])
    assert all(len(each) > 0.98 * trials for each in hits.values())
    return {name: np.mean(each) for name, each in hits.items()}


def test_resampling_users_covers_and_resampling_their_samples_does_not():
    assert all(0.9 <= share <= 0.99 for share in coverage(next(iter(WORLDS)), 150).values())
    assert coverage(next(iter(WORLDS)), 100, grouped=False)["calibration"] < 0.8


@pytest.mark.release
@pytest.mark.parametrize("world", WORLDS)
def test_the_intervals_cover(world):
    assert all(0.92 <= share <= 0.98 for share in coverage(world, 1000).values())


@pytest.mark.release
def test_without_a_group_they_cover_for_independent_samples():
    shares = coverage(next(iter(WORLDS)), 1000, grouped=False, independent=True)
    assert all(0.92 <= share <= 0.98 for share in shares.values())


def test_too_few_users_give_no_interval():
    found = differences(*draw(np.random.default_rng(0), 9, 0, 0))["auc"]
    assert np.isfinite(found.values[0]) and np.isnan([found.low[0], found.high[0]]).all()


def test_users_that_a_metric_leaves_out_do_not_count_as_enough():
    labels, first, second, user = draw(np.random.default_rng(0), 100, 0, 0)
    found = differences(labels & (user < 5), first, second, user)
    assert np.isfinite([found["gauc"].values[0], found["logloss"].low[0]]).all()
    assert np.isnan(found["gauc"].low[0])


def test_students_t():
    freedom = np.array([2, 3, 5.5, 30, 255])
    np.testing.assert_allclose(
        intervals.t_quantile(0.975, freedom), stats.t.ppf(0.975, freedom), rtol=0.01
    )


if __name__ == "__main__":
    rows = {world: coverage(world, 2000) for world in WORLDS}
    rows["4,000 independent samples, with no group"] = coverage(
        next(iter(WORLDS)), 2000, False, True
    )
    for world, shares in rows.items():
        print(
            f"| {world} |",
            " | ".join(f"{shares[n]:.1%}" if n in shares else "" for n in METRICS),
            "|",
        )
