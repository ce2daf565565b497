"""The sharded engine under Horovod: one process a worker."""

from densedemo.training.config import RUNNERS
from densedemo.training.main import main

if __name__ == "__main__":
    main(RUNNERS["run_sok_horovod"])
