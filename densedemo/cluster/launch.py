"""What the launcher, if any, told this process through its environment."""

import os
from dataclasses import dataclass

# Rank, size, local rank and local size, by launcher.
_VARIABLES = {
    "gloo": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    "openmpi": tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}
# Over MPI, horovodrun sets no variable of its own, but always hands mpirun these options.
_HOROVODRUN_OPTIONS = {
    "OMPI_MCA_orte_tag_output": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib",
}


@dataclass(frozen=True)
class Launch:
    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def detect(cls) -> "Launch":
        for launcher, names in _VARIABLES.items():
            if names[0] in os.environ and names[1] in os.environ:
                return cls(launcher, *(int(os.environ[n]) for n in names if n in os.environ))
        return cls()

    @property
    def by_horovodrun(self) -> bool:
        options = _HOROVODRUN_OPTIONS.items()
        return self.launcher == "gloo" or all(os.environ.get(k) == v for k, v in options)
