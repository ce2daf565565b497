"""The sharded engine under MirroredStrategy: one process, a worker on each device."""

from densedemo.training.config import RUNNERS
from densedemo.training.main import main

if __name__ == "__main__":
    main(RUNNERS["run_sok_mirrored"])
