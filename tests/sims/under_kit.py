"""Runs a command, or a program, with a launcher that ends the process when it is closed, as Isaac Sim's Kit does."""

import atexit
import os
import runpy
import sys
from contextlib import contextmanager

import isaaclab.app

launch_simulation = isaaclab.app.launch_simulation


@contextmanager
def with_kit(config, options):
    atexit.register(os._exit, 0)
    status = 0
    try:
        with launch_simulation(config, options):
            yield
    except SystemExit as exit:
        status = exit.code
    except Exception:
        status = 1
    os._exit(status)


isaaclab.app.launch_simulation = with_kit
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__") if sys.argv[0].endswith(".py") else runpy.run_module(
    sys.argv[0], run_name="__main__"
)
