"""The warning of idle workers."""

import pytest

from densedemo.ps.chief.idleness import IdleWarning


@pytest.mark.parametrize(("slowest", "share"), [(1.5, None), (5, "53%")])
def test_waiting_for_a_slow_worker_names_async_once(capsys, slowest, share):
    idleness = IdleWarning()
    idleness.note_step([(0, 1000), (1, 1), (2, 1)])  # which traces the graph
    for _ in range(300):
        idleness.note_step([(0, 1), (1, 1), (2, slowest)])
    said = "".join(capsys.readouterr())
    assert said.count("--async") == said.count(f"spent {share} of their time") == bool(share)
