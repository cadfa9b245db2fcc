"""Isaac-Cartpole under its own rl_games config, with rl_games and with us."""

import argparse
import copy
import statistics
import tempfile
from contextlib import ExitStack

import numpy as np
import torch

import isaac_collect as ic
from benchmarks.learning import clock, scored
from benchmarks.measure import DEVICE, hardware, table, use_tf32
from benchmarks.peer_rl_games import RlGamesEnv, build_agent, our_trainer
from isaac_collect.envs.sims.isaac_versions import load_configs

TASK = "Isaac-Cartpole"


def timed_steps(env, seconds):
    step = env.step

    def timed(action, request):
        started = clock()
        result = step(action, request)
        seconds[-1] += clock() - started
        return result

    env.step = timed


def train(library, seed, num_envs, iterations):
    """For each iteration: the mean return of the latest episodes, its seconds, and those within the simulator."""
    with ExitStack() as stack:
        env = stack.enter_context(ic.launch(TASK, num_envs, DEVICE, seed))
        returns, folder = stack.enter_context(scored(env, False)), stack.enter_context(tempfile.TemporaryDirectory())
        timed_steps(env, simulator := [0.0])
        config = copy.deepcopy(load_configs(TASK, "rl_games_cfg_entry_point", [], False)[1])
        config["params"]["seed"] = seed + 1  # rl_games takes 0 for no seed.
        if library == "rl_games":
            agent = build_agent(config, RlGamesEnv(env, **config["params"]["env"]), num_envs, DEVICE, folder)
        else:
            _, collector, ppo = our_trainer(config, env, final_obs="auto", compile=library == "ours, compiled")
        rows = []
        for _ in range(iterations):
            simulator.append(0.0)
            started = clock()
            (agent.update_epoch(), agent.train_epoch()) if library == "rl_games" else ppo.update(collector.collect())
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            rows.append([np.mean(returns[-num_envs:] or [0.0]), clock() - started, simulator[-1]])
    return np.array(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-envs", type=int, default=512)
    parser.add_argument("--iterations", type=int, default=150)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--libraries", nargs="+", default=["ours", "rl_games"])
    args = parser.parse_args()
    use_tf32()
    runs = {library: [] for library in args.libraries}
    for seed in args.seeds:
        for library, own in runs.items():
            own.append(train(library, seed, args.num_envs, args.iterations))
            print(f"result: {library} {seed}", own[-1][::15, 0].round(2), np.median(own[-1][:, 1:], 0), flush=True)
    rows = []
    for library, own in runs.items():
        returns, seconds, simulator = np.array(own).transpose(2, 0, 1)
        finals = ", ".join(f"{x:.2f}" for x in returns[:, -args.iterations // 10 :].mean(1))
        times = (f"{1e3 * statistics.median(x.flat):.0f}" for x in (seconds, seconds - simulator))
        rows.append([library, finals, f"{returns.mean():.2f}", *times])
    header = ["", "Return, last tenth", "Return, whole run", "Iteration, ms", "Of that, outside the simulator"]
    print(hardware(), table(header, rows), sep="\n\n")
