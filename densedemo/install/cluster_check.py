"""Checks that the workers which a launcher has started reach each other, and have the same software."""

import platform

import numpy as np

from densedemo import __version__
from densedemo.comm import backends
from densedemo.errors import SharedError
from densedemo.install import doctor
from densedemo.runtime import watchdog
from densedemo.runtime.host import machine
from densedemo.runtime.settings import Settings

_COMPARED_PACKAGES = ("keras", "numpy", "mpi4py", "horovod")
_MESSAGE_BYTES = 1 << 20


def check_cluster(device: str) -> None:
    """Joins the job and checks it. Every process calls this, and the first prints its host's report."""
    # With TensorFlow's own transport, its ports are tried as well as MPI's.
    comm = backends.join(Settings(device=device, transport="tensorflow"))
    with watchdog.phase("exchanging test messages", watchdog.Pace.BRIEF):
        messages = comm.gather_arrays(np.full(_MESSAGE_BYTES, comm.process_index % 256, np.uint8))
        is_intact = all((message == rank % 256).all() for rank, message in enumerate(messages))
        reports = comm.gather(lambda: (platform.node(), is_intact, _versions()))
    hosts, intact, versions = zip(*reports, strict=True)
    comm.on_first(doctor.print_report)
    if not all(intact):
        raise SharedError(
            f"worker {intact.index(False)} received damaged messages. Check its network."
        )
    for rank, theirs in enumerate(versions):
        for name, wanted in versions[0].items():
            if theirs.get(name) != wanted:
                raise SharedError(
                    f"worker {rank} on {hosts[rank]} has {name} {theirs.get(name)}, and worker 0 has "
                    f"{wanted}. Install the same on every host."
                )
    if comm.is_first:
        print(
            f"All {len(hosts)} workers reach each other ({comm.name}; on "
            f"{', '.join(dict.fromkeys(hosts))}) and have the same versions."
        )


def _versions() -> dict[str, str | None]:
    return {
        "densedemo": __version__,
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "tensorflow": machine.tensorflow_version(),
        **{name: machine.package_version(name) for name in _COMPARED_PACKAGES},
    }
