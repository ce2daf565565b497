"""The baseline: stock TensorFlow ops and Keras optimizers, one process a worker, over MPI."""

from densedemo.commands.train import main
from densedemo.training.config import RUNNERS

if __name__ == "__main__":
    main(RUNNERS["run_tf"])
