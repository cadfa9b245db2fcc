"""Isaac-Cartpole under its own rl_games config, with rl_games and with us."""

import argparse
import copy
import statistics
import tempfile

import numpy as np
import torch

import isaac_collect as ic
from benchmarks.learning import scored
from benchmarks.measure import DEVICE, hardware, interleaved, spread, table, use_tf32
from benchmarks.peer_rl_games import RlGamesEnv, build_agent, our_trainer
from isaac_collect.envs.base import Request
from isaac_collect.sims.isaac_versions import load_configs

TASK, ITERATIONS = "Isaac-Cartpole", 150


def iteration_of(library, env, seed, folder):
    config = copy.deepcopy(load_configs(TASK, "rl_games_cfg_entry_point", [], False)[1])
    config["params"]["seed"], compile = seed + 1, library.endswith("compiled")  # rl_games takes 0 for no seed.
    if library.startswith("ours"):
        _, collector, ppo = our_trainer(config, env, final_obs="auto", compile=compile)
        return lambda: ppo.update(collector.collect())
    agent = build_agent(config, RlGamesEnv(env, **config["params"]["env"]), env.num_envs, DEVICE, folder)
    if compile:  # as its runner does by default
        agent.model = torch.compile(agent.model)
    return lambda: (agent.update_epoch(), agent.train_epoch())


def speed(folder):
    """All take turns on one env, so that they see the same share of resets."""
    with ic.launch(TASK, 1024, DEVICE) as env:
        names = "rl_games", "rl_games, compiled", "ours", "ours, compiled"
        works, action = (
            {name: iteration_of(name, env, 0, folder) for name in names},
            torch.zeros(1024, 1, device=DEVICE),
        )
        works["the simulator alone"] = lambda: [env.step(action.uniform_(-1, 1), Request()) for _ in range(16)]
        env.reset = lambda inputs=None: env._reset(
            inputs
        )  # Uncounted, or each collector would start anew in each turn.
        times = {name: own[3:] for name, own in interleaved(works, 18).items()}
    rows = [
        [name, spread(own, 1e3), f"{statistics.median(a / b for a, b in zip(times['rl_games'], own)):.2f}"]
        for name, own in times.items()
    ]
    print(hardware(), table(["", "Iteration, ms", "Speed-up"], rows), sep="\n\n")


def learning(folder):
    curves = {"ours": [], "rl_games": []}
    for seed in range(3):
        for library, own in curves.items():
            with ic.launch(TASK, 512, DEVICE, seed) as env, scored(env, False) as returns:
                iterate = iteration_of(library, env, seed, folder)
                own.append([(iterate(), np.mean(returns[-env.num_envs :] or [0.0]))[1] for _ in range(ITERATIONS)])
    rows = [
        [library, ", ".join(f"{np.mean(curve[-ITERATIONS // 10 :]):.2f}" for curve in own), f"{np.mean(own):.2f}"]
        for library, own in curves.items()
    ]
    print(table(["", "Return, last tenth", "Return, whole run"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "learning"])
    use_tf32()
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "learning": learning}[parser.parse_args().part](folder)
