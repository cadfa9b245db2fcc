"""Compile, capture and check the graphs of a training config, without stepping a simulator."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from isaac_collect.cli import train
from isaac_collect.run.assembly import executors_of, open_task
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.trainer import Trainer
from isaac_collect.utils.devices import synchronize
from isaac_collect.utils.ranks import join_ranks
from isaac_collect.utils.tensors import dotted, flatten

# `cli/main.py` reads these two, for --help and for --cfg.
KEYS = train.KEYS
configure = train.configure
_TIMED_RUNS = 3


def run(overrides: Overrides) -> None:
    warm_up(train.config_to_try("warmup", overrides))


def warm_up(config: TrainConfig) -> None:
    """Builds a trainer, captures its graphs, and prints the batch's layout and what each graph costs."""
    with join_ranks(config.env_device) as ranks:
        if config.execution in ("auto", "eager"):
            config = replace(config, execution="cuda_graph" if ranks.device.type == "cuda" else "emulated")
        with open_task(config, ranks) as (env, dataset):
            trainer = Trainer(config, ranks, env, dataset)
            trainer.collector.capture()
            if ranks.is_main:
                for asset, names in env.joint_names().items():
                    print(f"The joints of {asset}, in the order of a start state: {', '.join(names)}")
                _print_batch(trainer)
                _print_graphs(trainer)


def _print_batch(trainer: Trainer) -> None:
    print(f"\n{'batch key':<36}{'shape':<24}{'dtype':<10}{'bytes':>14}")
    leaves = flatten(trainer.collector.outline())
    for key, x in sorted(leaves.items()):
        print(f"{dotted(key):<35} {list(x.shape)!s:<23} {str(x.dtype).removeprefix('torch.'):<10}{x.nbytes:>14,}")
    print(f"{'the whole batch':<70}{sum(x.nbytes for x in leaves.values()):>14,}")


@torch.no_grad()
def _print_graphs(trainer: Trainer) -> None:
    collector = trainer.collector
    device = trainer.env.device
    print(f"\n{'graph':<16}{'ops':>8}{'capture s':>12}{'replay ms':>12}{'eager ms':>12}")
    learner_executors = [x for learner in trainer.learners.values() for x in executors_of(learner)]
    for executor in (collector.executor, collector.value_executor, *learner_executors):
        for name, graph in executor.graphs.items():
            replay = _milliseconds(graph.replay, device)
            eager = _milliseconds(graph.function, device)
            print(f"{name:<16}{graph.ops:>8}{graph.capture_seconds:>12.2f}{replay:>12.2f}{eager:>12.2f}")
    if device.type == "cuda":
        print(
            f"\nmemory in all: {torch.cuda.max_memory_reserved(device) / 2**20:,.0f} MiB reserved by torch on {device}"
        )
    else:
        import resource  # not on Windows

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(f"\nmemory in all: {peak:,.0f} MiB at this process's peak")
        print("These graphs are emulated, which checks them and does not speed them up.")
    for name, learner in trainer.learners.items():
        if not executors_of(learner):
            print(f"{name} does not derive from ic.Learner, so its update is not among these graphs.")
    print("Every graph was captured, and its replay matches eager.")
    if trainer.config.compile:
        print("The compile cache is filled for this config.")


def _milliseconds(run: Callable[[], None], device: torch.device) -> float:
    """Returns the time of the fastest of a few calls."""
    times = []
    for _ in range(_TIMED_RUNS):
        synchronize(device)
        started = time.perf_counter()
        run()
        synchronize(device)
        times.append(time.perf_counter() - started)
    return 1e3 * min(times)
