"""On a real simulator: what everything but its own step costs, and what exact final observations add."""

import argparse
import statistics

import torch

import isaac_collect as ic
from benchmarks.measure import DEVICE, Stopwatch, hardware, seconds, spread, table
from benchmarks.ours import OurTrainer
from benchmarks.peer_rsl_rl import RslTrainer

# Envs, steps and network as in each task's agent config; rounds; and the task's options. A CPU can step few Go1s, so
# their episodes are cut to 16 steps: some env then times out on nearly every step, as among thousands.
TASKS = {
    "Isaac-Cartpole": (1024, 16, (32, 32), 15, {}),
    "Mjlab-Velocity-Flat-Unitree-Go1": (32, 24, (512, 256, 128), 6, {"episode_length_s": 0.32}),
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=list(TASKS))
    task = parser.parse_args().task
    num_envs, steps, hidden, rounds, options = TASKS[task]
    with ic.launch(task, num_envs, DEVICE, env=options) as env:
        trainers = {"rsl_rl": RslTrainer(env.unwrapped, steps, hidden)} if task.startswith("Isaac") else {}
        for final_obs, compile in [("off", False), ("bootstrap", False), ("bootstrap", True)][: 3 if trainers else 2]:
            label = f"ours, {'compiled' if compile else 'eager'}, final_obs={final_obs}"
            trainers[label] = OurTrainer(env, steps, hidden, compile=compile, collector={"final_obs": final_obs})
        watch, times = Stopwatch(env), {label: [] for label in trainers}
        for _ in range(rounds + 2):
            for label, trainer in trainers.items():
                if isinstance(trainer, OurTrainer):  # All share one simulator, so each must take its episodes over.
                    trainer.collector._restart()
                    trainer.collector._started_at = env.restarts
                env.stagger(torch.Generator(DEVICE).manual_seed(0))
                watch.seconds = 0.0
                collect = seconds(trainer.collect)
                whole = collect + seconds(trainer.update)
                times[label].append((collect, whole, whole - watch.seconds))
    first, rows = next(iter(times.values()))[2:], []
    for label, runs in times.items():
        share = statistics.median(own[2] / base[2] for own, base in zip(runs[2:], first))
        rows.append([label, *(spread(part, 1e3) for part in zip(*runs[2:])), f"{share:.2f}"])
    header = [
        f"{task}, {num_envs} envs",
        "Collect, ms",
        "Iteration, ms",
        "Outside the simulator's step, ms",
        "Relative",
    ]
    print(hardware(), table(header, rows), sep="\n\n")
