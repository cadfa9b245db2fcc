"""Timing and reporting that the benchmarks share."""

import gc
import importlib.metadata
import os
import platform
import statistics
import time
from pathlib import Path

import torch

from isaac_collect.utils.devices import resolve_device, synchronize

ON_GPU = torch.cuda.is_available()
ON_STANDIN = "STANDIN_BUILD" in os.environ
DEVICE = resolve_device("auto")
ISAAC_ASSETS = Path(__file__).parents[1] / "tests" / "assets" / "isaac-assets"
GO2 = "Isaac-Velocity-Flat-UnitreeGo2"


def use_tf32():
    """For every contender, as Isaac Lab's and mjlab's training scripts do."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True


def use_local_assets():
    """Before Isaac Lab is imported. The user's own choice of assets stays."""
    os.environ.setdefault("ISAACSIM_ASSET_ROOT", str(ISAAC_ASSETS))


def seconds(work):
    synchronize(DEVICE)
    started = time.perf_counter()
    work()
    synchronize(DEVICE)
    return time.perf_counter() - started


def cost_of(work):
    """The host's launches and waits, the kernels within graphs, and the milliseconds. A GPU does the work twice."""
    if ON_STANDIN:
        import standin

        with standin.measured() as seen:
            work()
        launches = seen["launches"] + seen["graph_launches"]
        ms = 1e3 * seen["forecast_seconds"]
        counts = {"launches": launches, "waits": seen["syncs"], "in_graphs": seen["graph_kernels"]}
        return counts | {
            "ms": ms,
            "with_host_ms": 1e3 * seen["with_host_seconds"],
            "host_ms": 1e3 * seen["cpu_seconds"],
        }
    ms = 1e3 * seconds(work)
    with torch.profiler.profile() as profiler:  # It slows the host, so it gets a run of its own.
        work()
    events = profiler.events()
    calls = [event.name for event in events if event.name.startswith("cu") and event.device_type.name == "CPU"]
    launches = sum(any(word in call for word in ("Launch", "Memcpy", "Memset")) for call in calls)
    loose = launches - sum("GraphLaunch" in call for call in calls)
    kernels = sum(event.device_type.name == "CUDA" for event in events)
    waits = sum("StreamSynchronize" in call for call in calls)
    counts = {"launches": launches, "waits": waits, "in_graphs": kernels - loose}
    return counts | {"ms": ms, "with_host_ms": ms, "host_ms": ms}


def interleaved(works, rounds):
    """Run each in turn, again and again, so that a noisy machine slows all alike."""
    times = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            times[name].append(seconds(work))
    return times


def spread(values, scale=1.0, digits=0):
    """The median, and the range."""
    middle, low, high = (f"{scale * x:.{digits}f}" for x in (statistics.median(values), min(values), max(values)))
    return f"{middle} ({low} to {high})"


def peak_bytes(work, device=DEVICE):
    """The most memory that torch holds during `work`, beyond what it held before."""
    gc.collect()  # Garbage that is freed during the work would count against it.
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    changes = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return int(torch.tensor([0, *(e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns()))]).cumsum(0).max())


def hardware():
    info = Path("/proc/cpuinfo")
    models = (
        [line.split(": ")[1] for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    )
    chip = torch.cuda.get_device_name() if DEVICE.type == "cuda" else next(iter(models), platform.processor())
    installed = {d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    versions = [
        f"{name} {installed[name]}"
        for name in ("torch", "rsl-rl-lib", "torchrl", "isaaclab", "mjlab")
        if name in installed
    ]
    return f"{chip}, {torch.get_num_threads()} threads; {', '.join(versions)}"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"
