"""The measured parts of `benchmarks.gpu_check`. Without a GPU they run small, to show that their code works."""

import importlib.util
import statistics
import sys
import tempfile
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from benchmarks.measure import (
    DEVICE,
    GO2,
    ON_GPU,
    ON_STANDIN,
    hardware,
    interleaved,
    seconds,
    spread,
    table,
    use_local_assets,
    use_tf32,
)
from benchmarks.ours import OurTrainer
from benchmarks.peer_rsl_rl import RslTrainer
from benchmarks.workloads import WORKLOADS, DriftEnv
from isaac_collect.cli.main import main
from isaac_collect.graphs.executor import Executor
from isaac_collect.policy.rnn.recurrent import Recurrent, choose_loop, unroll_together
from isaac_collect.run.folder import RunFolder

LEGGED = replace(WORKLOADS["legged-lstm"], envs=4096)
# A workload, and its number of recurrent layers. The last has minibatches of 4 sequences, as Isaac Lab's Factory has.
ITERATIONS = {
    "MLP 128, 128, 128": (WORKLOADS["legged-mlp"], 1),
    "LSTM 256": (LEGGED, 1),
    "GRU 256": (replace(LEGGED, rnn="gru"), 1),
    "2 LSTM layers of 1,024": (replace(LEGGED, envs=16, steps=128, rnn_size=1024), 2),
    **{name: (WORKLOADS[name], 1) for name in ("small-mlp", "small-gru", "small-lstm")},
}
# The kind, steps, envs, units and layers of one minibatch
SCANS = [
    ("lstm", 24, 1024, 256, 1),
    ("gru", 24, 1024, 256, 1),
    ("lstm", 24, 1024, 64, 1),
    ("lstm", 24, 64, 32, 1),
    ("lstm", 128, 4, 1024, 2),
]


def training():
    """The launcher trains an LSTM and a GRU to balance a pole without velocities."""
    sizes = ["num_envs=4096"] if ON_GPU else ["num_envs=128", "iterations=50", "policy.rnn_hidden_dim=16"]
    for kind in ("lstm", "gru") if ON_GPU else ("lstm",):
        with tempfile.TemporaryDirectory() as folder:
            assert main(["train", *sizes, f"policy={kind}", "env.hide_velocity=true", f"run_dir={folder}"]) == 0
            lines = RunFolder(folder).metrics()
        best = max(line["episode_return"] or 0 for line in lines)
        speed = statistics.median(line["steps_per_second"] for line in lines)
        error = max(line["first_ratio_error"] for line in lines)
        print(f"{kind}, {sizes[0]}: best return {best:.1f}, {speed:,.0f} steps/s, first_ratio_error up to {error:.1e}")
        assert best >= (195 if ON_GPU else 100) and error < 0.1


def go2():
    """The launcher trains an LSTM on Isaac Lab's Go2, in graphs on a GPU, with start states from a file."""
    if not importlib.util.find_spec("isaaclab"):
        print("Go2 was not trained, since Isaac Lab is not installed.")
        return
    use_local_assets()
    sizes = ["num_envs=4096", "iterations=100"]
    if ON_STANDIN or not ON_GPU:
        sizes = ["num_envs=8", "iterations=2", "num_steps_per_env=4", "env.episode_length_s=0.06"]
        sizes += ["policy.hidden_dims=[16]", "policy.rnn_hidden_dim=8", "ppo.num_learning_epochs=1"]
    with tempfile.TemporaryDirectory() as folder:
        upright = [[0, 0, height, 0, 0, 0, 1] for height in np.linspace(0.4, 0.5, 11)]
        np.savez(f"{folder}/starts.npz", root_pose=upright)
        words = f"task={GO2}", "policy=lstm", f"resets.path={folder}/starts.npz", f"run_dir={folder}/run"
        assert main(["train", *words, *sizes]) == 0
        run = RunFolder(f"{folder}/run")
        lines = run.metrics()
        assert ("cuda_graph" in (run.path / "train.log").read_text()) == ON_GPU
    speed = statistics.median(line["steps_per_second"] for line in lines)
    error = max(line["first_ratio_error"] for line in lines)
    print(f"Go2, {sizes[0]}: return {lines[-1]['episode_return']:.2f}, {speed:,.0f} steps/s, ratio error {error:.1e}")
    assert error < (1e-3 if ON_STANDIN else 0.1) and all(line["grad_norm"] > 0 for line in lines)


def iterations():
    print(
        table(["Network", "Envs, steps", "rsl_rl, ms", "Ours, ms", "Speed-up", "In collection", "In the update"], []),
        end="",
    )
    for name, (w, layers) in ITERATIONS.items():
        if not ON_GPU:
            w = replace(w, envs=8, steps=3, rnn_size=w.rnn and 8)
        works = {}
        for label, kind in (("rsl_rl", RslTrainer), ("ours", OurTrainer)):
            trainer = kind(DriftEnv(w, str(DEVICE)), w.steps, w.hidden, w.rnn, w.rnn_size, layers)
            works |= {(label, "collect"): trainer.collect, (label, "update"): trainer.update}
        times = {key: own[3:] for key, own in interleaved(works, 10 if ON_GPU else 4).items()}
        for label in ("rsl_rl", "ours"):
            times[label, "whole"] = [a + b for a, b in zip(times[label, "collect"], times[label, "update"])]
        speedups = [
            f"{statistics.median(a / b for a, b in zip(times['rsl_rl', part], times['ours', part])):.1f}"
            for part in ("whole", "collect", "update")
        ]
        cells = [spread(times[label, "whole"], 1e3, 1) for label in ("rsl_rl", "ours")]
        print("|", " | ".join([name, f"{w.envs:,}, {w.steps}", *cells, *speedups]), "|")


def kernels():
    """Forward and backward through an actor's and a critic's layers, each form as one graph.

    cuDNN cannot clear memory in mid-sequence, so it has less to do.
    """
    rows = []
    for kind, steps, envs, units, layers in SCANS if ON_GPU else [("lstm", 3, 2, 8, 2)]:
        cores = [Recurrent(kind, 48, units, layers).to(DEVICE) for _ in range(2)]
        theirs = [getattr(nn, kind.upper())(48, units, layers).to(DEVICE) for _ in range(2)]
        x, is_init = torch.randn(steps, envs, 48, device=DEVICE), torch.rand(steps, envs, device=DEVICE) < 0.02
        memories, upstream = (
            [core.fresh_memory(envs) for core in cores],
            [x.new_empty(steps, envs, units).normal_()] * 2,
        )

        def ours(kernel, cores=cores, x=x, is_init=is_init, memories=memories):
            loop = choose_loop(kernel, cores, x.shape[1], torch.float32)
            return cores, lambda: unroll_together(cores, [x, x], memories, is_init, loop)[0]

        forms = [
            ours("triton" if ON_GPU else "torch"),
            ours("torch"),
            (theirs, lambda theirs=theirs, x=x: [rnn(x)[0] for rnn in theirs]),
        ]
        rows.append([kind.upper(), steps, envs, units, layers, *(_milliseconds(*form, upstream) for form in forms)])
    print(table(["Kind", "Steps", "Envs", "Units", "Layers", "Our kernels, ms", "Plain torch, ms", "cuDNN, ms"], rows))


def _milliseconds(modules, forward, upstream):
    parameters, executor = [p for module in modules for p in module.parameters()], Executor("auto", DEVICE, False)

    def both_ways():
        torch.autograd.grad(forward(), parameters, upstream)

    executor.ensure(lambda: [both_ways])
    return f"{1e3 * statistics.median(seconds(executor.graphs['both_ways']) for _ in range(15)):.2f}"


if __name__ == "__main__":
    use_tf32()
    print(f"{hardware()}; CUDA {torch.version.cuda}\n")
    {"training": training, "go2": go2, "iterations": iterations, "kernels": kernels}[sys.argv[1]]()
