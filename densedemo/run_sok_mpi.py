"""The sharded engine under MultiWorkerMirroredStrategy: one process a worker, over MPI."""

from densedemo.commands.train import main

if __name__ == "__main__":
    main("run_sok_mpi")
