"""Trains with parameter servers. Every pod runs this, and takes its role from TF_CONFIG."""

from densedemo.commands.train import main

if __name__ == "__main__":
    main("run_ps")
