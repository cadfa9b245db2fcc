"""Return against steps and wall time: ours and rsl_rl's PPO, with equal settings, on the same env.

python -m benchmarks.learning <case> ...    trains, and adds each run to runs/learning
python -m benchmarks.learning report        prints the table, and draws the curves
"""

import argparse
import json
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box
from matplotlib.figure import Figure

import isaac_collect as ic
from benchmarks.measure import DEVICE, hardware, table
from benchmarks.ours import OurTrainer
from benchmarks.peer_rsl_rl import RslTrainer
from isaac_collect.envs.base import Request
from isaac_collect.envs.builtin import Recall

# On one CPU thread, the process's time is the wall time of a quiet machine, whatever else is running.
clock = time.process_time if DEVICE.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
RESULTS = Path("runs/learning")
COLOURS = {"rsl_rl": "#777", "ours": "#1f66a8", "ours-early": "#2a9d6a", "ours-off": "#e08a1e"}
COLOURS["ours-bf16"] = "#8a4fb0"
ISAAC = {"steps": 16, "hidden_dims": (32, 32), "entropy_coef": 0.005}  # the task's agent config
HIDDEN = {"observations": {"policy": {"joint_vel_rel": None}}}
TOY = {"steps": 24, "hidden_dims": (32,), "rnn": "lstm", "rnn_hidden_dim": 32}
UNCLIPPED = {"normalize_obs": True, "entropy_coef": 0.0, "use_clipped_value_loss": False}
# name: task, its options, envs, iterations, seeds, settings
CASES = {
    "isaac-mlp": ("Isaac-Cartpole", {}, 1024, 100, 3, ISAAC),
    "isaac-lstm": ("Isaac-Cartpole", HIDDEN, 256, 100, 3, ISAAC | {"rnn": "lstm", "rnn_hidden_dim": 64}),
    "cartpole": ("cartpole", {"hide_velocity": True}, 128, 60, 20, TOY | UNCLIPPED | {"gamma": 0.97}),
    "recall": ("benchmarks.learning:SignedRecall", {}, 64, 30, 5, TOY),
    "hopper": ("Hopper-v5", {}, 64, 245, 15, {"steps": 64, "hidden_dims": (64, 64)} | UNCLIPPED),
}


class SignedRecall(Recall):
    """`recall`, answered by the sign of a number: rsl_rl has no discrete actions."""

    def __init__(self, num_envs, device, seed):
        super().__init__(num_envs, device, seed)
        self.single_action_space = Box(-1, 1, (1,))

    def step(self, action):
        return super().step((action[:, 0] > 0).long())


class PlainEnv:
    """Our wrapper with Isaac Lab's contract and no final observations, for rsl_rl."""

    def __init__(self, env):
        self.env, self.num_envs, self.device, self.single_action_space = (
            env,
            env.num_envs,
            env.device,
            env.single_action_space,
        )

    def reset(self):
        return {"policy": self.env.reset()["policy",].float().clone()}, {}

    def step(self, action):
        step = self.env.step(action, Request())
        self.env.log.clear()
        return {"policy": step.obs["policy",].float().clone()}, step.reward, step.terminated, step.truncated, {}


@contextmanager
def scored(env, staggered):
    """Yields the returns of whole episodes, counted outside both libraries."""
    returns, step = [], env.step
    total, whole = (
        torch.zeros(env.num_envs, device=env.device),
        torch.full((env.num_envs,), not staggered, device=env.device),
    )

    def counting(action, request):
        result = step(action, request)
        done = result.terminated | result.truncated
        total.add_(result.reward)
        returns.extend(total[result.terminated | (done & whole)].tolist())
        total.masked_fill_(done, 0)
        whole.logical_or_(done)
        return result

    env.step, env.capturable = counting, False
    yield returns


def curve_of(trainer, returns, iterations, steps_per_iteration):
    """Trains. After each iteration: the steps, the seconds, and the mean of at least the last 100 returns."""
    curve, started = [], clock()
    for iteration in range(1, iterations + 1):
        before = len(returns)
        trainer.collect()
        trainer.update()
        recent = returns[min(before, max(0, len(returns) - 100)) :]
        curve.append([iteration * steps_per_iteration, clock() - started, np.mean(recent or [0.0])])
    return curve


def scores_of(curves):
    returns = curves[..., 2]
    return {"last tenth": returns[:, -returns.shape[1] // 10 :].mean(1), "whole run": returns.mean(1)}


def train(case, library, seed):
    task, options, num_envs, iterations, _, settings = CASES[case]
    stagger = task in ("Isaac-Cartpole", "cartpole")
    with ic.launch(task, num_envs, DEVICE, seed, env=options) as env, scored(env, stagger) as returns:
        torch.manual_seed(seed)
        if library == "rsl_rl":
            trainer = RslTrainer(PlainEnv(env), **settings)
            if stagger:
                env.stagger(torch.Generator(DEVICE).manual_seed(seed))
        else:
            variant = library.partition("-")[2]
            collector = {"stagger": stagger, "final_obs": variant if variant in ("early", "off") else "bootstrap"}
            trainer = OurTrainer(env, seed=seed, collector=collector, use_mixed_precision=variant == "bf16", **settings)
        curve = curve_of(trainer, returns, iterations, num_envs * settings["steps"])
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{case}_{library}_{seed}.json").write_text(json.dumps({"hardware": hardware(), "curve": curve}))


def report():
    cases = [case for case in CASES if list(RESULTS.glob(f"{case}_*"))]
    figure, rows = Figure(figsize=(3 * len(cases), 5), layout="constrained"), []
    for case, column in zip(cases, figure.subplots(2, len(cases), squeeze=False).T):
        for library, colour in COLOURS.items():
            runs = np.array(
                [json.loads(path.read_text())["curve"] for path in sorted(RESULTS.glob(f"{case}_{library}_*"))]
            )
            if not len(runs):
                continue
            returns = runs[..., 2]
            scores = *scores_of(runs).values(), runs[:, -1, 1]
            rows.append(
                [case, library, len(runs), *(f"{x.mean():.4g} ± {x.std(ddof=min(1, len(x) - 1)):.3g}" for x in scores)]
            )
            for axes, x, label in zip(column, (runs[0, :, 0], runs[..., 1].mean(0)), ("env steps", "seconds")):
                axes.plot(x, returns.mean(0), color=colour, label=library)
                axes.fill_between(x, returns.min(0), returns.max(0), color=colour, alpha=0.2, linewidth=0)
                axes.set(xlabel=label)
                axes.ticklabel_format(axis="x", scilimits=(0, 4))
        column[0].set(title=case, ylabel="return")
        column[0].legend()
    figure.savefig(RESULTS / "learning.png", dpi=100)
    header = ["Case", "Library", "Seeds", "Return, last tenth", "Return, whole run", "Seconds"]
    print(table(header, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "report"])
    parser.add_argument("--libraries", nargs="+", default=["ours", "rsl_rl"], choices=list(COLOURS))
    parser.add_argument("--seeds", nargs="+", type=int)
    args = parser.parse_args()
    for case in args.cases:
        if case == "report":
            report()
            continue
        for seed in args.seeds or range(CASES[case][4]):
            for library in args.libraries:
                train(case, library, seed)
