"""SAC beside rsl_rl 6.1's: `update` times it, `short` times short rollouts, and a task's name trains it."""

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
from isaac_collect.algorithms.sac_config import FLASH_SAC_STD_RANGE
from isaac_collect.run.folder import RunFolder

SIZES = {"The recipe": ((128, 128), 2048), "For a CPU": ((32,), 256)}  # the actor's blocks, and the batch
SMALL = {"steps": 8, "hidden_dims": (32,), "batch_size": 256, "replay_buffer_capacity": 400_000}
RATES = {f"{name}_learning_rate": 1e-3 for name in ("actor", "critic", "alpha")}
HOPPER_ENVS, HOPPER_STEPS = 32, 300_000
HOPPER = SMALL | RATES | {"num_warmup_transitions": 5000, "gamma": 0.99}
FLASH_SAC = {"preset": "flash_sac", "num_schedule_updates": 18_450, "std_range": FLASH_SAC_STD_RANGE, "compile": True}
PPO_STEPS, PPO_ENVS = 1_000_000, 64  # as in benchmarks.learning
PPO_RETURN = 1978  # its mean final return on Hopper there, over 15 seeds
# Only sizes. As with the defaults, each step is learned from four times, and the buffer holds a fifth of the run.
CARTPOLE = """task=Isaac-Cartpole algorithm=sac num_envs=512 iterations=1100 policy.hidden_dims=[16] sac.batch_size=256
sac.num_updates=64 sac.num_warmup_transitions=20000 sac.replay_buffer_capacity=1000000 compile=true"""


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


def cartpole(seed):
    with tempfile.TemporaryDirectory() as folder:
        lines = RunFolder(ic.train(*CARTPOLE.split(), f"seed={seed}", f"run_dir={folder}")).metrics()
    return [[line["steps"], line["seconds"], line["episode_return"] or 0.0] for line in lines]


def hopper(library, seed):
    num_envs, total = (PPO_ENVS, PPO_STEPS) if library == "ppo" else (HOPPER_ENVS, HOPPER_STEPS)
    kind, settings = {
        "rsl_rl": (RslSac, HOPPER),
        "ours": (OurSac, HOPPER | {"seed": seed}),
        "flash_sac": (OurSac, HOPPER | FLASH_SAC | {"seed": seed}),
        "ppo": (OurTrainer, {"steps": 64, "hidden_dims": (64, 64), "seed": seed} | UNCLIPPED),
    }[library]
    with ic.launch("Hopper-v5", num_envs, DEVICE, seed) as env, scored(env, False) as returns:
        torch.manual_seed(seed)
        trainer, curve, started = kind(env, **settings), [], clock()
        for steps in range(0, total, per_iteration := num_envs * settings["steps"]):
            trainer.collect()
            trainer.update()
            curve.append([steps + per_iteration, clock() - started, np.mean(returns[-num_envs:] or [0.0])])
    return curve


def save(task, library, seed, curve):
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"sac-{task}-{library}-{seed}.json").write_text(json.dumps(curve))


def first_reaching(curve, target):
    reached = curve[curve[:, 2] >= target]
    return "{:,.0f} steps, {:.0f} s".format(*reached[0]) if len(reached) else "not reached"


def report():
    rows = []
    for file in sorted(RESULTS.glob("sac-*")):
        _, task, library, seed = file.stem.split("-")
        curve = np.array(json.loads(file.read_text()))
        target = PPO_RETURN if task == "hopper" else 4.5
        cells = f"{curve[-len(curve) // 10 :, 2].mean():.4g}", f"{curve[-1, 1]:.0f}"
        rows.append([task, library, seed, *cells, f"{target}: {first_reaching(curve, target)}"])
    print(table(["Task", "", "Seed", "Return, last tenth", "Seconds", "First at"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["update", "short", "cartpole", "hopper", "report"])
    libraries = ["ours", "flash_sac", "rsl_rl", "ppo"]
    parser.add_argument("--libraries", nargs="+", default=libraries[:3], choices=libraries, help="for hopper")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--compile", action="store_true", help="also time ours with compile=True")
    parser.add_argument("--tiny", action="store_true", help="only to show that the code of `update` works")
    args = parser.parse_args()
    use_tf32()
    if "update" in args.parts:
        update(args.compile, {"Tiny": ((4,), 8)} if args.tiny else SIZES)
    if "short" in args.parts:
        short()
    for seed in args.seeds:
        if "cartpole" in args.parts:
            save("cartpole", "flash_sac", seed, cartpole(seed))
        for library in args.libraries if "hopper" in args.parts else ():
            save("hopper", library, seed, hopper(library, seed))
    if "report" in args.parts:
        report()
