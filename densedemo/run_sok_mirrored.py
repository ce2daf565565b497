"""Trains with the sharded engine under MirroredStrategy. One process has a worker on each device."""

from densedemo.commands.train import main

if __name__ == "__main__":
    main("run_sok_mirrored")
