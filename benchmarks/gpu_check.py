"""Checks the CUDA path, and times it beside rsl_rl and cuDNN. Each part takes under five minutes.

Output is printed as it comes, and each part's is also kept in gpu-report/<part>.md.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
NO_GPU = "No GPU was found, so nothing about CUDA was checked."
TEST_FILES = (
    *("scan", "collector", "ppo", "oracles", "graphs", "stale_graphs"),
    *("resets", "nonfinite", "meaning", "gymnasium", "memory", "cuda", "sim_to_real", "sac", "rl_games", "amp"),
    *("regions", "end_reward", "bad_numbers", "python_in_graphs"),
)
PARTS = ("tests", "training", "go2", "iterations", "step_graphs", "forecast", "algorithms", "sac", "kernels", "compile")


def paths_of(names):
    return [str(next(ROOT.glob(f"tests/*/test_{name}.py"))) for name in names]


def command(part, on_gpu):
    if part == "forecast":
        return ["-m", "benchmarks.forecast"]
    if part == "step_graphs":
        return step_graphs_command()
    if part in ("algorithms", "sac"):
        return ["-m", f"benchmarks.{part}", *["update"] * (part == "sac"), *["--tiny"] * (not on_gpu)]
    if part not in ("tests", "compile"):
        return ["-m", "benchmarks.gpu_parts", part]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    if not on_gpu:  # Every file is imported, so that a missing package shows.
        return [*pytest, *paths_of(TEST_FILES), "-k", "test_a_fixed_input"]
    workers = ["-n", str(min(12, os.cpu_count())), "--dist", "worksteal"] if importlib.util.find_spec("xdist") else []
    files = TEST_FILES if part == "tests" else ["compile"]
    return [*pytest, "-m", "cuda", *workers, *paths_of(files)]


def step_graphs_command():
    if not any(map(importlib.util.find_spec, ("mjlab", "isaaclab"))):
        return ["-c", "print('The twin test was not run, since neither mjlab nor Isaac Lab is installed.')"]
    return ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/sims/test_step_graphs.py"]


def run(part, on_gpu, report):
    """A process for each part, so that a CUDA error in one cannot fail the next."""
    started = time.perf_counter()
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with open(report, "w", buffering=1) as file:

        def say(text):
            print(text, end="", flush=True)
            file.write(text)

        say(f"## {part}\n\n" + ("" if on_gpu else f"{NO_GPU}\n\n"))
        with subprocess.Popen([sys.executable, "-u", *command(part, on_gpu)], **options) as process:
            for line in process.stdout:
                say(line)
        say(f"\n{part}: {'FAILED' if process.returncode else 'passed'} in {time.perf_counter() - started:.0f} s\n\n")
    return process.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, run them small on the CPU, then fail")
    parser.add_argument("--out", type=Path, default=Path("gpu-report"))
    args = parser.parse_args()
    if wrong := set(args.parts) - set(PARTS):
        parser.error(f"There is no part {wrong.pop()!r}. Choose from {', '.join(PARTS)}.")
    if missing := [n for n in ("torch", "tensordict", "hydra", "rsl_rl", "pytest") if not importlib.util.find_spec(n)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Set PYTHON= to one with torch, and see `make wheels`.")

    import torch

    on_gpu = torch.cuda.is_available()
    if not on_gpu and not args.rehearse:
        sys.exit(f"{NO_GPU} To try the parts on the CPU: make gpu-check ARGS=--rehearse")
    args.out.mkdir(parents=True, exist_ok=True)
    failed = [part for part in args.parts if not run(part, on_gpu, args.out / f"{part}.md")]
    sys.exit(f"These parts failed: {', '.join(failed)}." if failed else None if on_gpu else NO_GPU)
