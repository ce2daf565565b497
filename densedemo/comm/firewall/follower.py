"""A small process that keeps a firewall up to date with the addresses of the peers' names.

A pod's name is unknown until the pod has started, and moves when the pod is replaced. A thread could
not follow that, because TensorFlow holds Python's lock for as long as it waits for the peers.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import msgspec

from densedemo import console
from densedemo.comm.firewall.addresses import TRUSTED
from densedemo.comm.firewall.firewall import Firewall
from densedemo.comm.firewall.gate import Gate
from densedemo.errors import DenseDemoError
from densedemo.runtime.launch import split_address

_LOOKUPS_A_SECOND = 10
_WHY_PEERS_MAY_BE_MISSING = (
    "The workers have not met yet. Each admits only the addresses of the hosts in TF_CONFIG. If they "
    f"connect from others, as from behind NAT or a Service with a cluster IP, name those in {TRUSTED}."
)


class _Request(msgspec.Struct):
    """What a worker asks of its follower."""

    gates: list[Gate]
    hosts: set[str]
    patience: float | None


@contextmanager
def following(
    firewall: Firewall, tasks: Iterable[str], patience: float | None = None
) -> Iterator[None]:
    """Admits the hosts of `tasks`, which are `host:port`, at the ports that the firewall has so far.

    Their last addresses stay admitted after the block. A peer that is turned away looks just like one
    that has not started, so a block that lasts for `patience` seconds prints what may be wrong.
    """
    hosts = {split_address(task)[0] for task in tasks}
    if len(hosts) == 1 or not firewall.gates:
        yield
        return
    firewall.look_up(hosts)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.PIPE,
        pass_fds=[gate.descriptor for gate in firewall.gates],
        start_new_session=True,  # out of Ctrl-C's reach
    ) as follower:
        try:
            assert follower.stdin
            follower.stdin.write(msgspec.json.encode(_Request(firewall.gates, hosts, patience)))
            follower.stdin.write(b"\n")
            follower.stdin.flush()
            yield
        finally:
            follower.kill()
    firewall.look_up(hosts)


def _follow(request: _Request) -> None:
    firewall = Firewall(request.gates)
    try:
        while True:
            firewall.look_up(request.hosts)
            time.sleep(max(1, len(request.hosts) / _LOOKUPS_A_SECOND))
    except DenseDemoError as error:  # The peers stay out, so the job ends at its timeout.
        console.report_error(error)


def main() -> None:
    """Runs the follower. When the worker dies and its input closes, it ends at once to free the port."""
    if line := sys.stdin.readline():
        request = msgspec.json.decode(line, type=_Request)
        threading.Thread(target=_follow, args=[request]).start()
        if request.patience:
            threading.Timer(request.patience, console.warn, [_WHY_PEERS_MAY_BE_MISSING]).start()
        sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
