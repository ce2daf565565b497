"""The tutorial's name for `densedemo split-data`."""

import sys

from densedemo.cli import main

sys.exit(main(["split-data", *sys.argv[1:]]))
