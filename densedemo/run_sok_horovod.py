"""The sharded engine under Horovod: one process a worker."""

from densedemo.commands.train import main

if __name__ == "__main__":
    main("run_sok_horovod")
