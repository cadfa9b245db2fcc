"""Time to the end of the first iteration with compile=true: with an empty compile cache, and after `warmup`."""

import os
import subprocess
import sys
import tempfile

from benchmarks.measure import hardware, seconds

SETTINGS = ["task=cartpole", "policy=lstm", "num_envs=256", "compile=true", "iterations=1"]


def timed(command, cache):
    with tempfile.TemporaryDirectory() as run_dir:
        words = [sys.executable, "-m", "isaac_collect", command, *SETTINGS, f"run_dir={run_dir}"]
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        return seconds(lambda: subprocess.run(words, env=environment, check=True, capture_output=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as filled:
        cold, tool, warm = timed("train", empty), timed("warmup", filled), timed("train", filled)
    print(f"{hardware()}\n\ncold {cold:.0f} s; warmup {tool:.0f} s; then warm {warm:.0f} s, {warm / cold:.2f} of cold")
