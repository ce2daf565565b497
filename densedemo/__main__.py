import sys

from densedemo.cli import main

sys.exit(main())
