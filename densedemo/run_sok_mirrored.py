"""The sharded engine under MirroredStrategy: one process, a worker on each device."""

from densedemo.commands.train import main
from densedemo.training.config import RUNNERS

if __name__ == "__main__":
    main(RUNNERS["run_sok_mirrored"])
