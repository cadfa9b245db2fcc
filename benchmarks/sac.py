"""SAC beside rsl_rl 6.1's: `update` times it, `short` times short rollouts, and a task's name compares learning."""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
from dataclasses import replace

import numpy as np
import torch

import isaac_collect as ic
from benchmarks.learning import RESULTS, UNCLIPPED, clock, scored
from benchmarks.measure import DEVICE, ON_GPU, hardware, interleaved, spread, table, use_tf32
from benchmarks.ours import OurTrainer
from benchmarks.peer_sac import OurSac, RslSac
from benchmarks.workloads import WORKLOADS, DriftEnv
from isaac_collect.run.folder import RunFolder

SIZES = {"The recipe": ((128, 128), 2048), "For a CPU": ((32,), 256)}  # the actor's blocks, and the batch
SMALL = {"steps": 8, "hidden_dims": (32,), "batch_size": 256, "replay_buffer_capacity": 400_000}
RATES = {f"{name}_learning_rate": 1e-3 for name in ("actor", "critic", "alpha")}
# name: task, envs, env steps, SAC's settings
CASES = {
    "cartpole": (
        "Isaac-Cartpole",
        32,
        80_000,
        SMALL | RATES | {"num_warmup_transitions": 5000, "action_range": [-1, 1], "gamma": 0.99},
    ),
    "hopper": ("Hopper-v5", 32, 300_000, SMALL | RATES | {"num_warmup_transitions": 5000, "gamma": 0.99}),
}
PPO_STEPS, PPO_ENVS = 1_000_000, 64  # as in benchmarks.learning
PPO_RETURN = 1978  # its mean final return on Hopper there, over 15 seeds


def update(compile, sizes):
    rows = []
    for name, (hidden_dims, batch_size) in sizes.items():
        count = 16 if ON_GPU or name == "For a CPU" else 2
        settings = {"batch_size": batch_size, "num_updates": count, "num_warmup_transitions": 0}
        settings["replay_buffer_capacity"], works = 256_000, {}
        contenders = [(RslSac, {}), (OurSac, {}), *[(OurSac, {"compile": True})] * compile]
        for place, (kind, options) in enumerate(contenders):
            env = ic.wrap(DriftEnv(replace(WORKLOADS["legged-mlp"], envs=256), str(DEVICE)))
            trainer = kind(env, 8, hidden_dims, [-1, 1], **settings, **options)
            works |= {(place, "collect"): trainer.collect, place: trainer.update}
        times = interleaved(works, 8)
        theirs, *ours = (times[place][2:] for place in range(len(contenders)))
        speedups = [f"{statistics.median(a / b for a, b in zip(theirs, own)):.2f}" for own in ours]
        rows.append([name, spread(theirs, 1e3 / count, 1), spread(ours[0], 1e3 / count, 1), *speedups])
    print(
        hardware(),
        table(["One update", "rsl_rl, ms", "Ours, ms", "Speed-up", *["Compiled"] * compile], rows),
        sep="\n\n",
    )


def drifting(num_envs, device):
    return DriftEnv(replace(WORKLOADS["small-mlp"], envs=num_envs), device)


def short():
    """All that the launcher does for a step, with the updates held back by the warm-up."""
    costs = {1: [], 24: []}
    for steps in [*costs] * 4:
        words = f"task={__spec__.name}:drifting", "algorithm=sac", "num_envs=256", "policy.action_range=[-1,1]"
        words += f"num_steps_per_env={steps}", f"iterations={360 // steps}", "final_obs=early"
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            lines = RunFolder(ic.train(*words, "sac.replay_buffer_capacity=100000", f"run_dir={folder}")).metrics()
        costs[steps].append((lines[-1]["seconds"] - lines[0]["seconds"]) / (360 - 24))
    print(table(["Steps in a rollout", "A step, ms"], [[steps, spread(own, 1e3, 2)] for steps, own in costs.items()]))


def learn(case, library, seed):
    task, num_envs, total, settings = CASES[case]
    if library == "ppo":
        num_envs, total, settings = PPO_ENVS, PPO_STEPS, {"steps": 64, "hidden_dims": (64, 64)} | UNCLIPPED
    with ic.launch(task, num_envs, DEVICE, seed) as env, scored(env, False) as returns:
        torch.manual_seed(seed)
        kind, own = {"rsl_rl": RslSac, "ours": OurSac, "ppo": OurTrainer}[library], {"seed": seed}
        trainer, curve, started = kind(env, **settings, **{} if library == "rsl_rl" else own), [], clock()
        for steps in range(0, total, per_iteration := num_envs * settings["steps"]):
            trainer.collect()
            trainer.update()
            curve.append([steps + per_iteration, clock() - started, np.mean(returns[-num_envs:] or [0.0])])
            if len(curve) % 100 == 0:
                print(
                    "{} {} {}: {:,} steps, {:.0f} s, return {:.4g}".format(case, library, seed, *curve[-1]), flush=True
                )
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"sac-{case}_{library}_{seed}.json").write_text(json.dumps(curve))


def first_reaching(curve, target):
    reached = curve[curve[:, 2] >= target]
    return "{:,.0f} steps, {:.0f} s".format(*reached[0]) if len(reached) else "not reached"


def report():
    rows = []
    for case in CASES:
        for library in ("ppo", "rsl_rl", "ours"):
            for file in sorted(RESULTS.glob(f"sac-{case}_{library}_*")):
                curve = np.array(json.loads(file.read_text()))
                cells = f"{curve[-len(curve) // 10 :, 2].mean():.4g}", f"{curve[-1, 1]:.0f}"
                reached = first_reaching(curve, PPO_RETURN) if case == "hopper" else ""
                rows.append([case, library, file.stem.rpartition("_")[2], *cells, reached])
    print(table(["Task", "", "Seed", "Return, last tenth", "Seconds", f"First at {PPO_RETURN}"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["update", "short", *CASES, "report"])
    parser.add_argument("--libraries", nargs="+", default=["ours", "rsl_rl"], choices=["ours", "rsl_rl", "ppo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--compile", action="store_true", help="also time ours with compile=True")
    parser.add_argument("--tiny", action="store_true", help="only to show that the code of `update` works")
    args = parser.parse_args()
    use_tf32()
    for part in args.parts:
        if part not in CASES:
            {
                "update": lambda: update(args.compile, {"Tiny": ((4,), 8)} if args.tiny else SIZES),
                "short": short,
                "report": report,
            }[part]()
            continue
        for seed in args.seeds:
            for library in args.libraries:
                learn(part, library, seed)
