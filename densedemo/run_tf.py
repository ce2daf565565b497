"""The baseline: stock TensorFlow ops and Keras optimizers, one process a worker, over MPI."""

from densedemo.training.config import RUNNERS
from densedemo.training.main import main

if __name__ == "__main__":
    main(RUNNERS["run_tf"])
