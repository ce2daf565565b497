"""The roles that TF_CONFIG gives."""

import json

import pytest

from densedemo.errors import DenseDemoError
from densedemo.ps.cluster.pod import detect_pod


@pytest.mark.parametrize(
    ("cluster", "phrase"),
    [
        ({"ps": ["a:1"], "worker": ["b:1"]}, "first worker is one, so list two or more"),
        ({"ps": ["a:1"], "chief": ["b:1", "c:1"], "worker": ["d:1"]}, "needs one chief"),
        ({"ps": ["a:1"], "chief": ["b:1"]}, "at least one worker"),
        ({"ps": ["a:1"], "chief": ["b:1"], "worker": ["a:1"]}, "two tasks have one address"),
    ],
)
def test_clusters_that_cannot_work_are_refused(monkeypatch, cluster, phrase):
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "ps", "index": 0}})
    )
    with pytest.raises(DenseDemoError, match=phrase):
        detect_pod()


def test_without_a_chief_the_first_worker_is_one(monkeypatch):
    def pod(role, index):
        cluster = {"ps": ["a:1"], "worker": ["b:1", "c:1", "d:1"], "chief": []}
        task = {"type": role, "index": index}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
        return detect_pod()

    pods = [pod("ps", 0), *(pod("worker", index) for index in range(3))]
    assert [f"{each.name} at {each.address}" for each in pods] == [
        "server 0 at a:1",
        "the chief at b:1",
        "worker 0 at c:1",
        "worker 1 at d:1",
    ]
    assert all(each.cluster == pod("evaluator", 0).cluster for each in pods)
    for role, index in (("worker", 3), ("worker", -1), ("chief", 0)):
        with pytest.raises(DenseDemoError, match=f"has no {role} {index}"):
            pod(role, index)
