"""An iteration's time and memory: ours, rsl_rl's and TorchRL's, side by side."""

import argparse
import statistics
import warnings

import torch

from benchmarks.measure import DEVICE, hardware, peak_bytes, seconds, spread, table, use_tf32
from benchmarks.ours import OurTrainer
from benchmarks.peer_rsl_rl import RslTrainer
from benchmarks.peer_torchrl import TorchRLTrainer
from benchmarks.workloads import WORKLOADS, DriftEnv

CONTENDERS = {
    "rsl_rl": (RslTrainer, {}),
    "TorchRL": (TorchRLTrainer, {}),
    "ours, eager": (OurTrainer, {}),
}
OPTIONAL = {
    "ours, compiled": (OurTrainer, {"compile": True}),
    "rsl_rl, compiled": (RslTrainer, {"compile": True}),
    "ours, bf16": (OurTrainer, {"use_mixed_precision": True}),
}


def iteration(trainer):
    """Seconds to collect with advantages, and for the whole iteration."""
    collect = seconds(trainer.collect)
    # Our update computes the advantages itself, so this extra run counts towards collection only.
    advantages = seconds(trainer.advantages) if hasattr(trainer, "advantages") else 0.0
    return collect + advantages, collect + seconds(trainer.update)


def measure(name, contenders, rounds, rate):
    w, trainers, warm_up = WORKLOADS[name], {}, {}
    for label, (kind, options) in contenders.items():

        def start(label=label, kind=kind, options=options):
            trainers[label] = kind(DriftEnv(w, str(DEVICE)), w.steps, w.hidden, w.rnn, w.rnn_size, **options)
            iteration(trainers[label])

        warm_up[label] = seconds(start)
    runs = {label: [] for label in trainers}
    for _ in range(1 + (rounds or (15 if w.envs <= 256 else 4))):
        for label, trainer in trainers.items():
            runs[label].append(iteration(trainer))
    rows = []
    for label, trainer in trainers.items():
        collect, whole = zip(*runs[label][1:])
        speedup = statistics.median(theirs[1] / own for theirs, own in zip(runs["rsl_rl"][1:], whole))
        stored, peak = trainer.batch_bytes(), peak_bytes(lambda trainer=trainer: iteration(trainer))
        cells = [spread(collect, 1e3), spread(whole, 1e3), f"{speedup:.2f}", f"{warm_up[label]:.0f}"]
        rows.append([label, *cells, f"{stored / 2**20:.1f}", f"{peak / 2**20:.0f}"])
    print(f"**{name}**, matmul floor {1e3 * w.iteration_flops() / rate:.0f} ms\n")
    header = ["", "Collect, ms", "Iteration, ms", "Speed-up", "Warm-up, s", "Batch, MiB", "Peak above it, MiB"]
    print(table(header, rows), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--also", nargs="*", default=[], choices=list(OPTIONAL))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    use_tf32()
    square = torch.randn(2048, 2048, device=DEVICE)
    rate = 2 * 2048**3 / min(seconds(lambda: square @ square) for _ in range(8))
    print(f"{hardware()}; fp32 matmul at {rate / 1e9:.0f} GFLOP/s\n")
    contenders = CONTENDERS | {label: OPTIONAL[label] for label in args.also}
    for name in args.workloads:
        measure(name, contenders, args.rounds, rate)
