"""Trains the baseline, with stock TensorFlow ops and Keras optimizers. Each MPI process is one worker."""

from densedemo.commands.train import main

if __name__ == "__main__":
    main("run_tf")
