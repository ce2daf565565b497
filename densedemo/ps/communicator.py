"""The back end "ps". Pods share no collectives, so to the core each looks like a lone worker."""

import atexit
from contextlib import nullcontext

from densedemo.comm.base import Communicator
from densedemo.embedding.context import Drainable
from densedemo.errors import DenseDemoError
from densedemo.ps.cluster.credentials import TLS_DIR, Credentials
from densedemo.ps.cluster.errors import UnreachableError
from densedemo.ps.cluster.membership import Follower, Roster, threads_for
from densedemo.ps.cluster.pod import Pod
from densedemo.ps.cluster.rpc import Method, Service
from densedemo.ps.queue import WorkQueue
from densedemo.runtime import watchdog
from densedemo.runtime.devices import Devices
from densedemo.runtime.launch import Launch
from densedemo.runtime.settings import Settings


def join(launch: Launch, devices: Devices, settings: Settings) -> Communicator:
    """Returns the communicator of this pod's role."""
    assert isinstance(launch, Pod)
    credentials = Credentials.from_environment()
    if credentials.tls_dir and settings.engine == "plain":
        raise DenseDemoError(
            "--tf sends the model through TensorFlow's own servers, which have no TLS. Leave out "
            f"--tf, or unset {TLS_DIR}."
        )
    kind = ChiefCommunicator if launch.role == "chief" else FollowerCommunicator
    return kind(devices, launch, credentials)


class PodCommunicator(Communicator):
    """What every pod knows of its job."""

    name = "parameter servers"

    def __init__(self, devices: Devices, pod: Pod, credentials: Credentials) -> None:
        super().__init__(devices)
        self.pod = pod
        self.credentials = credentials

    @property
    def leads(self) -> bool:
        return self.pod.leads


class ChiefCommunicator(PodCommunicator):
    """Answers the other pods' heartbeats and the workers' calls for work, until the process ends.

    Attributes:
        dispatcher: the driver that fills the queue, once the program has made its `Trainer`.
    """

    def __init__(self, devices: Devices, pod: Pod, credentials: Credentials) -> None:
        super().__init__(devices, pod, credentials)
        self.dispatcher: Drainable | None = None
        self.roster = roster = Roster(pod, watchdog.timeout())
        self.queue = WorkQueue(
            lambda index: roster.is_alive("worker", index), roster.timeout / 2, pod.count("worker")
        )
        methods: list[Method] = [roster.heartbeat, self.queue.take, self.queue.plan]
        self._service = Service(pod.address, methods, credentials, threads_for(pod), self._guard)
        roster.start()
        atexit.register(self._close)

    def drain(self) -> None:
        """Lets the batches in flight finish. The chief's store calls it before it touches rows."""
        if self.dispatcher:
            self.dispatcher.drain()

    def _guard(self, session: str, method: str) -> nullcontext[None]:
        if method != "heartbeat" and session != self.roster.session:
            raise UnreachableError("the chief was started again.")
        return nullcontext()

    def _close(self) -> None:
        """Ends the job at the end of a program that has not failed."""
        self.roster.announce_end(0)
        self._service.close()


class FollowerCommunicator(PodCommunicator):
    """That of any other pod. Its follower joins later, once the pod is ready for what the chief will ask."""

    def __init__(self, devices: Devices, pod: Pod, credentials: Credentials) -> None:
        super().__init__(devices, pod, credentials)
        self.follower = Follower(pod, watchdog.timeout(), credentials)
        if pod.role == "worker":
            self.independent_rank = pod.index
