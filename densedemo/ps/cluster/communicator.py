"""A job with parameter servers. Its pods share no collectives: to this interface each is a lone worker."""

import atexit

from densedemo.comm.base import Communicator
from densedemo.errors import DenseDemoError
from densedemo.ps.cluster.credentials import TLS_DIR, Credentials
from densedemo.ps.cluster.membership import Chief, Follower
from densedemo.runtime import watchdog
from densedemo.runtime.devices import Devices
from densedemo.runtime.launch import Launch, Pod
from densedemo.runtime.settings import Settings


def join(launch: Launch, devices: Devices, settings: Settings) -> Communicator:
    assert launch.pod
    credentials = Credentials.from_environment()
    if credentials.tls_dir and settings.engine == "plain":
        raise DenseDemoError(
            "--tf sends the model through TensorFlow's own servers, which have no TLS. Leave out "
            f"--tf, or unset {TLS_DIR}."
        )
    return PodCommunicator(devices, launch.pod, credentials)


class PodCommunicator(Communicator):
    """A follower joins later, once it is ready for what the chief will then ask of it."""

    name = "parameter servers"

    def __init__(self, devices: Devices, pod: Pod, credentials: Credentials) -> None:
        super().__init__(devices)
        self.independent_rank = pod.index if pod.role == "worker" else None
        self.pod, self.credentials = pod, credentials
        if pod.role == "chief":
            self.chief = Chief(pod, watchdog.timeout(), self.credentials)
            atexit.register(self.chief.close)
        else:
            self.follower = Follower(pod, watchdog.timeout(), self.credentials)
