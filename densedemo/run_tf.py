"""The baseline: stock TensorFlow ops and Keras optimizers, one process a worker, over MPI."""

from densedemo.commands.train import main

if __name__ == "__main__":
    main("run_tf")
