"""Is our recurrent PPO behind rsl_rl's? For each seed, both start from the weights that rsl_rl has drawn.

python -m benchmarks.recurrent cartpole isaac-lstm report
"""

import argparse
import json
import tempfile
from functools import partial

import numpy as np
import torch
from scipy import stats

import isaac_collect as ic
from benchmarks.learning import CASES, RESULTS, PlainEnv, curve_of, scored, scores_of
from benchmarks.measure import DEVICE, table
from benchmarks.ours import OurTrainer
from benchmarks.peer_rsl_rl import RslTrainer
from benchmarks.shared_sim import side_by_side
from isaac_collect.interop.rsl_rl_checkpoint import RslRlCheckpoint

LIBRARIES = ("rsl_rl", "ours")
SEEDS = {"cartpole": 96, "isaac-lstm": 48}  # so that the interval for a whole run is within ±2.5%
SEEDS_ON_ONE_SIMULATOR = 8


def train(case, library, seed, env, stagger=False):
    *_, iterations, _, settings = CASES[case]
    torch.manual_seed(seed)
    with scored(env, True) as returns:
        trainer = RslTrainer(PlainEnv(env), **settings)
        if library == "ours":
            with tempfile.NamedTemporaryFile() as file:
                torch.save(trainer.algorithm.save(), file.name)
                trainer = OurTrainer(env, seed=seed, collector={"stagger": stagger}, **settings)
                RslRlCheckpoint(file.name, {}).load_into(trainer.policy)
        elif stagger:
            env.stagger(torch.Generator(DEVICE).manual_seed(seed))
        curve = curve_of(trainer, returns, iterations, env.num_envs * settings["steps"])
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"paired-{case}_{library}_{seed}.json").write_text(json.dumps(curve))


def compare(case, seeds):
    task, options, num_envs, *_ = CASES[case]
    if case == "cartpole":
        for seed in seeds:
            for library in LIBRARIES:
                with ic.launch(task, num_envs, DEVICE, seed, env=options) as env:
                    train(case, library, seed, env, stagger=True)
        return
    for first in range(0, len(seeds), SEEDS_ON_ONE_SIMULATOR):
        some = seeds[first : first + SEEDS_ON_ONE_SIMULATOR]
        runs = [partial(train, case, library, seed) for seed in some for library in LIBRARIES]
        with ic.launch(task, num_envs * len(runs), DEVICE, some[0], env=options) as simulator:
            side_by_side(simulator, runs, some[0])


def report():
    rows = []
    for case in SEEDS:
        files = sorted(RESULTS.glob(f"paired-{case}_ours_*"))
        if len(files) < 2:
            continue
        pairs = [[file.with_name(file.name.replace("ours", name)) for file in files] for name in LIBRARIES]
        theirs, ours = (scores_of(np.array([json.loads(file.read_text()) for file in own])) for own in pairs)
        for what in ours:
            interval = stats.ttest_rel(ours[what], theirs[what]).confidence_interval()
            level = theirs[what].mean()
            gap, low, high = (f"{x / level:+.1%}" for x in (ours[what].mean() - level, *interval))
            rows.append(
                [case, what, len(files), f"{level:.4g}", f"{ours[what].mean():.4g}", f"{gap} ({low} to {high})"]
            )
    print(table(["Case", "Return", "Seeds", "rsl_rl", "Ours", "Difference, with its 95% interval"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=[*SEEDS, "report"])
    parser.add_argument("--seeds", nargs="+", type=int)
    args = parser.parse_args()
    for part in args.parts:
        report() if part == "report" else compare(part, args.seeds or range(SEEDS[part]))
