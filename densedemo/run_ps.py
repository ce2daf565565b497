"""The runner for parameter servers. Every pod runs it, and takes its role from TF_CONFIG."""

from densedemo.ps.runner import main

if __name__ == "__main__":
    main()
