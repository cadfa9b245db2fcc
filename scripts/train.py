"""The same as `isaac-collect train`."""

import sys

from isaac_collect.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
