"""Trains with the sharded engine under Horovod. Each process is one worker."""

from densedemo.commands.train import main

if __name__ == "__main__":
    main("run_sok_horovod")
