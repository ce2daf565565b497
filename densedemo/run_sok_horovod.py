"""The sharded engine under Horovod: one process a worker."""

from densedemo.commands.train import main
from densedemo.training.config import RUNNERS

if __name__ == "__main__":
    main(RUNNERS["run_sok_horovod"])
