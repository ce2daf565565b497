"""Memory, cores and imports, as this host reports them."""

import json
import os
import sys

import psutil
import pytest

from densedemo.runtime.host import machine
from tests.support import processes

MEMORY = """
from densedemo.runtime.host import machine
start = machine.rss_mb()
block = b"x" * (64 << 20)
held = machine.rss_mb()
del block
print(held - start, machine.rss_mb() - start, machine.peak_rss_mb() - start)
"""
PINNING = """
import json, os, threading
from densedemo.runtime.host import affinity
from densedemo.runtime.launch import Launch
thread = threading.Thread(target=threading.Event().wait, daemon=True)
thread.start()
launch = Launch("openmpi", 1, 2, 1, 2)
affinity.pin(launch, [], False)
sets = os.sched_getaffinity(0), os.sched_getaffinity(thread.native_id), affinity.launchers_cores(launch)
print(json.dumps(list(map(sorted, sets))))
"""


def test_resident_memory_falls_again_and_its_peak_does_not():
    held, freed, peak = map(float, processes.python("-c", MEMORY).stdout.split())
    assert (held, freed, peak) == pytest.approx((64, 0, 64), abs=8)
    assert machine.memory_bytes() == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert machine.rss_mb() * 2**20 < machine.memory_limit_bytes(None) <= machine.memory_bytes()


@pytest.mark.skipif(not psutil.LINUX or machine.usable_cores() < 2, reason="needs two cores")
def test_pinning_moves_every_thread_and_leaves_the_launcher_alone():
    main, other, launchers = json.loads(processes.python("-c", PINNING).stdout)
    assert main == other and set(main) < set(launchers) == machine.allowed_cores()


def test_doctor_reports_a_broken_tensorflow_and_all_the_rest(here):
    (here / "tensorflow.py").write_text("raise ImportError('undefined symbol: abc')")
    done = processes.run([sys.executable, "-m", "densedemo", "doctor"], check=False)
    processes.assert_one_clear_error(done, "until TensorFlow imports")
    assert "--  TensorFlow  ImportError: undefined symbol: abc\n" in done.stdout
    assert "mend: pip install tensorflow" in done.stdout and "  MPI  " in done.stdout
    assert "run_sok_mirrored   no\n" in done.stdout
