"""What a dataset of start states costs: in collection, and in loading."""

import statistics
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np

import isaac_collect as ic
from benchmarks.measure import DEVICE, hardware, interleaved, table
from isaac_collect.resets.dataset import ORDERS


def rows(count):
    return np.random.default_rng(0).uniform(-0.05, 0.05, (count, 4)).astype(np.float32)


def collector(dataset):
    env = ic.make("cartpole", 4096, DEVICE)
    return ic.Collector(env, ic.ActorCritic(env, hidden_dims=(64, 64)), 24, dataset)


if __name__ == "__main__":
    source, weights = {"state": rows(10**6)}, np.random.default_rng(1).random(10**6)
    datasets = {
        order: ic.ResetDataset(source, order, weights=weights if order == "weighted" else None) for order in ORDERS
    }
    datasets = {"none": None, **datasets, "shuffle, on the host": ic.ResetDataset(source, storage="host")}
    times = interleaved({name: collector(dataset).collect for name, dataset in datasets.items()}, 21)
    slowdown = {
        name: statistics.median(a / b for a, b in zip(own[1:], times["none"][1:])) for name, own in times.items()
    }
    lines = [[name, f"{1e3 * statistics.median(times[name]):.0f}", f"{slowdown[name] - 1:+.0%}"] for name in times]
    print(hardware(), table(["Order, a million rows", "Rollout, ms", "Against none"], lines), sep="\n\n")

    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for count in (10**6, 10**7):
            path = Path(folder, "rows.npz")
            np.savez(path, state=rows(count))
            time = min(interleaved({"": lambda path=path: ic.ResetDataset(path)}, 5)[""])
            tracemalloc.start()  # numpy reports its arrays to it
            ic.ResetDataset(path)
            lines.append([f"{count:,}", f"{1e3 * time:.0f}", f"{tracemalloc.get_traced_memory()[1] / 2**20:.0f}"])
            tracemalloc.stop()
    print(table(["Rows in an .npz", "Load and check, ms", "Peak, MiB"], lines))
