"""`python -m isaac_collect`, which is also how torchrun starts it."""

import sys

from isaac_collect.cli.main import main

sys.exit(main())
