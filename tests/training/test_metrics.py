"""The metrics, in one process."""

import numpy as np
import pytest

from densedemo import AUC, DenseDemoError
from densedemo.training.metrics.cells import Cells
from densedemo.training.metrics.ranking import RankingMetrics


def test_ranking_loses_ties(cluster):
    metrics = RankingMetrics(group=13)
    scores = np.array(
        [[5, *[1] * 12], [5, 5, 6, *[1] * 10], [5, *[5] * 10, 1, 1], [5, *[9] * 9, 1, 1, 1]]
    )
    metrics.update(None, scores.reshape(-1, 1), None)
    found = metrics.estimates(Cells(cluster, 4))
    assert {name: estimate.values[0] for name, estimate in found.items()} == pytest.approx(
        {"hr_at_10": 3 / 4, "ndcg_at_10": (1 + 1 / 2 + 1 / np.log2(11)) / 4}
    )


def test_auc_takes_one_column(cluster):
    auc, labels = AUC(), np.eye(3)
    with pytest.raises(DenseDemoError, match=r"labels have shape \(3, 3\).*each column"):
        auc.update(labels, labels)
    auc.update(labels[:, 0], np.array([[2.0], [1.0], [3.0]]))
    assert auc.result() == 0.5
