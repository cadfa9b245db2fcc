"""Isaac Lab's whole training script with and without the prefix, and `isaac-collect train`. Run it in that venv."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import DEVICE, ON_GPU, hardware, seconds, spread, table


def commands(iterations):
    folder, sizes = Path(sys.executable).parent, f"--task Isaac-Cartpole --num_envs 1024 --max_iterations {iterations}"
    script = f"train --rl_library rsl_rl {sizes} --device {DEVICE} agent.device={DEVICE}".split()
    return {
        "Isaac Lab's script": [folder / "isaaclab", *script],
        "The same, with the prefix": [sys.executable, "-m", "isaac_collect.rsl_rl", "isaaclab", *script],
        "isaac-collect train": [folder / "isaac-collect", "train", *sizes.split()],
    }


def measure(iterations):
    """A CPU's speed drifts, so there all run at once, on a thread each, and each one's processor time counts."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if ON_GPU:
            return {k: seconds(lambda c=c: subprocess.check_call(c, **quiet)) for k, c in commands(iterations).items()}
        quiet["env"] = os.environ | {"OMP_NUM_THREADS": "1"}
        times, processes = {}, {label: subprocess.Popen(c, **quiet) for label, c in commands(iterations).items()}
        for label, process in processes.items():
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, f"{label} failed: {process.args}"
            times[label] = usage.ru_utime + usage.ru_stime
        return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=150)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    runs = [measure(args.iterations) for _ in range(args.rounds)]
    rows = [
        [
            label,
            spread([run[label] for run in runs]),
            f"{statistics.mean(next(iter(run.values())) / run[label] for run in runs):.3f}",
        ]
        for label in runs[0]
    ]
    print(hardware(), table(["Command", "Seconds", "Speed-up"], rows), sep="\n\n")
