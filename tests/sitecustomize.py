"""Python imports this at start-up where tests/ is on PYTHONPATH: in CI, and in most processes that the tests start.

Searching torch's modules for garbage, during the import and again at exit, is a quarter of a short process's time.
"""

import atexit
import gc
import os

gc.set_threshold(50_000)
atexit.register(gc.freeze)

if "STANDIN_BUILD" in os.environ:  # set by standin/run
    import standin.patches  # noqa: F401
