"""The sharded engine under MirroredStrategy: one process, a worker on each device."""

from densedemo.commands.train import main

if __name__ == "__main__":
    main("run_sok_mirrored")
