"""The same as `isaac-collect warmup`."""

import sys

from isaac_collect.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["warmup", *sys.argv[1:]]))
