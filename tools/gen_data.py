"""The tutorial's name for `densedemo gen-data`."""

import sys

from densedemo.cli import main

sys.exit(main(["gen-data", *sys.argv[1:]]))
