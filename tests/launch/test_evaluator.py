"""An operator deletes every pod once the chief has succeeded, so the evaluator must be done by then."""

import itertools
import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from densedemo import console
from densedemo.ps.cluster.membership import Member, Roster
from tests.support import checkpoints
from tests.support.pods import MODEL, RUN_PS, Pods


@pytest.mark.slow
@pytest.mark.release
def test_the_chief_stays_until_the_last_checkpoint_is_scored(small_data):
    command = [*RUN_PS, *MODEL, "--steps=3", "--eval_fraction=0.2", "--checkpoint_dir=ckpt"]
    with Pods(chief=1, ps=1, worker=1, evaluator=1) as pods:
        chief, *others = (pods.start(role, 0, command) for role in ("chief", "ps", "worker"))
        assert [each.wait(300) for each in others] == [0, 0], chief.output
        evaluator = pods.start("evaluator", 0, command)  # so it has all of its work before it
        assert chief.process.wait(300) == 0, chief.output
        scores = Path("ckpt/evaluator/metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["step"] for line in scores] == checkpoints.steps_in("ckpt") == [3]
        assert evaluator.wait() == 0, evaluator.output
        assert "has no score" not in chief.output


@pytest.mark.parametrize(
    ("heard", "gives_up"),
    [
        ([Member("a"), Member("a", silence=40), Member("b"), Member("b", is_ending=True)], False),
        ([None], True),
        ([Member("a"), Member("a", silence=51)], True),
        (map(Member, map(str, itertools.count())), True),
    ],
    ids=["replaced once", "never there", "gone", "failing for ever"],
)
def test_the_chief_gives_up_only_on_an_evaluator_that_will_not_finish(monkeypatch, heard, gives_up):
    heard, warnings = iter(heard), []
    monkeypatch.setattr(console, "warn", warnings.append)
    chief = SimpleNamespace(timeout=100, members=SimpleNamespace(get=lambda _: next(heard)))
    Roster._await_evaluator(chief, since=time.monotonic() - 51)
    assert ["has no score" in warning for warning in warnings] == [True] * gives_up
