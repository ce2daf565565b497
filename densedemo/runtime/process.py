"""The state that exists only once in a process, however many contexts and models it creates.

All other state belongs to an object that is handed on.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from filelock import BaseFileLock

from densedemo.object_stores.leases import Lease
from densedemo.object_stores.paths import ObjectPath
from densedemo.runtime.group import ProcessGroup
from densedemo.runtime.launch import Launch
from densedemo.runtime.sentinel_client import SentinelClient


@dataclass
class ProcessState:
    """What this process has set up, and keeps until it ends.

    Attributes:
        launch: its place in the job, if a plug-in has detected that.
        group: the job that it has joined. TensorFlow's devices can be set up only once.
        sentinel: the process that watches this one, once the watchdog has started.
        exit_callbacks: the functions that `exits.leave` calls with the exit status.
        folder_locks: the locks on its output folders, by the device and inode of each lock file.
        leases: those on its folders in object stores.
    """

    launch: Launch | None = None
    group: ProcessGroup | None = None
    sentinel: SentinelClient | None = None
    exit_callbacks: list[Callable[[int], None]] = field(default_factory=list)
    folder_locks: dict[tuple[int, int], BaseFileLock] = field(default_factory=dict)
    leases: dict[ObjectPath, Lease] = field(default_factory=dict)


@functools.cache
def this_process() -> ProcessState:
    """Returns the one state of the calling process."""
    return ProcessState()


def current_launch() -> Launch:
    """Returns this process's place among those that its launcher has started."""
    return this_process().launch or Launch.detect()
