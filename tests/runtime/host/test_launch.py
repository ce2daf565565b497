"""TF_CONFIG in the forms that operators and templates write it, and the choice of an interface."""

import json

import pytest

from densedemo.errors import DenseDemoError
from densedemo.runtime.launch import Launch

WORKERS = {"worker": ["a:1", "b:1"]}
SECOND = {"type": "worker", "index": 1}


@pytest.fixture
def detect(monkeypatch):
    def under(config):
        monkeypatch.setenv("TF_CONFIG", json.dumps(config))
        return Launch.detect()

    return under


@pytest.mark.parametrize(
    "config",
    [
        {"cluster": WORKERS, "task": {"type": "worker", "index": "1"}},
        {"cluster": WORKERS, "task": {"type": "worker", "index": 1.0, "trial": 7}},
        {"cluster": WORKERS | {"ps": [], "chief": None}, "task": SECOND, "environment": "cloud"},
        {"cluster": WORKERS | {"evaluator": {"0": "c:1"}}, "task": SECOND},
        {"cluster": {"worker": ["b:1"], "master": ["a:1"]}, "task": {"type": "worker"}},
    ],
)
def test_every_way_to_name_the_second_of_two_workers(detect, config):
    assert detect(config) == Launch("tf_config", 1, 2, 0, 1, ("a:1", "b:1"))


@pytest.mark.parametrize("config", [{"task": 3}, {"cluster": {"worker": []}, "task": None}])
def test_a_cluster_without_tasks_is_one_worker(detect, config):
    assert detect(config) == Launch()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([], "Expected `object`, got `array`"),
        ({"cluster": None}, "$.cluster"),
        ({"cluster": WORKERS}, "missing required field `task`"),
        ({"cluster": {"worker": "a:1"}, "task": SECOND}, "$.cluster.worker"),
        ({"cluster": WORKERS, "task": {"type": "worker", "index": None}}, "$.task.index"),
        ({"cluster": WORKERS, "task": {"type": "chief"}}, "has no chief 0"),
        ({"cluster": {"worker": ["a:1", "a:1"]}, "task": SECOND}, "two tasks have one address"),
        ({"cluster": WORKERS, "task": {"type": "evaluator"}}, "use --eval_every"),
    ],
)
def test_a_bad_tf_config_is_refused_with_its_cause(detect, config, cause):
    with pytest.raises(DenseDemoError, match="TF_CONFIG") as error:
        detect(config)
    assert cause in str(error.value)


def test_a_stated_interface_gives_the_workers_address(monkeypatch):
    monkeypatch.setenv("DENSEDEMO_INTERFACE", "lo")
    assert Launch().own_host() == "127.0.0.1"
    monkeypatch.setenv("DENSEDEMO_INTERFACE", "typo0")
    with pytest.raises(DenseDemoError, match=r"is 'typo0', .* It has lo"):
        Launch().own_host()
