"""Launches, waits and milliseconds of an iteration on a real task, beside rsl_rl's. On the stand-in they are forecasts.

python -m benchmarks.forecast [<case> ...]    by default, the cases whose simulator is installed
"""

import argparse
import importlib.util
import os
import statistics
import tempfile
from dataclasses import dataclass

import torch

import isaac_collect as ic
from benchmarks.measure import DEVICE, GO2, ON_STANDIN, cost_of, hardware, table, use_local_assets, use_tf32
from benchmarks.ours import OurTrainer, private_step_graphs
from benchmarks.peer_rsl_rl import RslTrainer
from benchmarks.peer_sac import OurSac
from benchmarks.simulators import CARTPOLE_AGENT, GO1, GO1_AGENT, LSTM, model_groups, take_turns
from isaac_collect.utils.tensors import nest


@dataclass(frozen=True)
class Case:
    task: str
    simulator: str
    agent: dict
    physics_ms: float  # of one call, in mjlab's nightly benchmark. We know of no such figure for Isaac Lab.


CASES = {
    "go1": Case(GO1, "mjlab", GO1_AGENT, 1.02),
    "g1-tracking": Case("Mjlab-Tracking-Flat-Unitree-G1", "mjlab", GO1_AGENT, 1.4),
    "go2": Case(GO2, "isaaclab", {"steps": 24, "hidden_dims": (128, 128, 128)}, 0.0),
    "cartpole": Case("Isaac-Cartpole", "isaaclab", CARTPOLE_AGENT, 0.0),
}
OURS = {
    "ours": {},
    "ours, step graphs": {"step_graphs": True},
    "ours, bf16": {"use_mixed_precision": True},
    "ours, start states": {"datasets": ["reset_inputs"]},
    "ours, start states and validation": {"datasets": ["reset_inputs", "validation"]},
    "ours, validation alone": {"datasets": ["validation"]},
    "ours, compiled": {"compile": True},
    "ours, compiled step graphs": {"compile": True, "step_graphs": True},  # On the stand-in, only with few envs
    "ours, compiled bf16": {"compile": True, "use_mixed_precision": True},
}
THEIRS = "rsl_rl, step graphs"
HEADER = ["Collection: launches", "kernels in graphs", "waits", "ms", "Update: launches", "kernels in graphs", "waits"]
HEADER += ["ms", "Speed-up", "Speed-up with measured host time", "Host time over rsl_rl's, measured"]


def env_settings(case, folder):
    if "Tracking" not in case.task:
        return {}
    from benchmarks.g1_clip import write_clip

    return {"commands": {"motion": {"motion_file": write_clip(f"{folder}/clip.npz", 500)}}}


def joint_states(env):
    """Without root poses, which only physics that runs would show as written."""
    return ic.ResetDataset(nest({key: x.clone() for key, x in env.read_state().items() if "joint" in key[-1]}))


def contenders(env, agent, variants):
    # The stand-in has no cuDNN, and cannot judge our Triton kernels. So there, both run their LSTMs in plain torch.
    shared = {"collector": {"final_obs": "auto"}, "rnn_kernel": "torch" if ON_STANDIN else "auto"}
    trainers = {"rsl_rl": RslTrainer(env.unwrapped, **agent, obs_groups=model_groups(env))}
    if THEIRS in variants:
        trainers[THEIRS] = RslTrainer(env.unwrapped, **agent, obs_groups=model_groups(env))
        _, own_step = private_step_graphs(env.unwrapped, compile=False)
        trainers[THEIRS].collect = own_step()(trainers[THEIRS].collect)
    for label in (label for label in variants if label in OURS):
        options = dict(OURS[label])
        datasets = {name: joint_states(env) for name in options.pop("datasets", ())}
        trainers[label] = OurTrainer(env, **agent, **shared | {"collector": shared["collector"] | datasets}, **options)
    take_turns(env, trainers)
    spread_timers(env.unwrapped)
    return trainers


def spread_timers(simulator):
    """As in a long run, some env is pushed and some env draws a command on every step, whoever's turn it is."""
    commands = [simulator.command_manager.get_term(name).time_left for name in simulator.command_manager.active_terms]
    for seconds_left in (*commands, *simulator.event_manager._interval_term_time_left):
        seconds_left *= torch.rand_like(seconds_left)


def median_cost(costs):
    return {name: statistics.median(cost[name] for cost in costs) for name in costs[0]}


def rows_for(network, trainers, rounds):
    runs = {label: [] for label in trainers}
    for _ in range(1 + rounds):
        for label, trainer in trainers.items():
            runs[label].append((cost_of(trainer.collect), cost_of(trainer.update)))
    medians = {label: [median_cost(costs) for costs in zip(*own[1:])] for label, own in runs.items()}

    def over_rsl_rls(label, time):
        """The median over the rounds, in each of which both have met the machine in the same state."""
        ours, theirs = ([collect[time] + update[time] for collect, update in runs[x][1:]] for x in (label, "rsl_rl"))
        return statistics.median(a / b for a, b in zip(ours, theirs))

    for label, (collect, update) in medians.items():
        cells = [collect["launches"], collect["in_graphs"], collect["waits"], collect["ms"]]
        cells += [update["launches"], update["in_graphs"], update["waits"]]
        ratios = [
            1 / over_rsl_rls(label, "ms"),
            1 / over_rsl_rls(label, "with_host_ms"),
            over_rsl_rls(label, "host_ms"),
        ]
        cells = [*(f"{x:,.0f}" for x in cells), f"{update['ms']:.1f}", *(f"{x:.2f}" for x in ratios)]
        yield [f"{network}, {label}", *cells]


def memory_of(graphs):
    text = graphs.report().splitlines()[-1]
    if cuda := graphs._backend.cuda:
        pool = [x for x in torch.cuda.memory_snapshot() if tuple(x["segment_pool_id"]) == tuple(cuda._pool)]
        text += f" Their pool has {sum(x['total_size'] for x in pool) / 2**20:.0f} MiB."
    return text


def measure(case, num_envs, rounds, variants, with_lstm):
    os.environ["STANDIN_PHYSICS_MS"] = str(case.physics_ms)
    with (
        tempfile.TemporaryDirectory() as folder,
        ic.launch(case.task, num_envs, DEVICE, env=env_settings(case, folder)) as env,
    ):
        env.reset()
        if ON_STANDIN:
            import standin

            standin.set_exact(False)  # The physics stands still from here on, so time-outs are the only resets.
        trainers = contenders(env, case.agent, variants)
        rows = [*rows_for("MLP", trainers, rounds)]
        notes = [f"{label}: {memory_of(x.graphs)}" for label, x in trainers.items() if hasattr(x, "graphs")]
        del trainers
        if with_lstm:
            rows += rows_for("LSTM 256", contenders(env, case.agent | LSTM, ["ours"]), rounds)
        if ON_STANDIN:
            standin.set_exact(True)
    print("A forecast, on the stand-in" if ON_STANDIN else "Measured", f"({hardware()})\n")
    print(table([f"{case.task}, {num_envs:,} envs", *HEADER], rows), *notes, sep="\n\n", flush=True)


def measure_sac(case, num_envs):
    """With its default sizes. To compare with PPO's iterations, divide each by its steps."""
    os.environ["STANDIN_PHYSICS_MS"] = str(case.physics_ms)
    with ic.launch(case.task, num_envs, DEVICE) as env:
        env.reset()
        if ON_STANDIN:
            import standin

            standin.set_exact(False)
        sizes = {"num_warmup_transitions": 0, "replay_buffer_capacity": 64 * num_envs}
        trainer = OurSac(env, 8, (128, 128), collector={"final_obs": "auto", "stagger": True}, **sizes)
        costs = [(cost_of(trainer.collect)["ms"], cost_of(trainer.update)["ms"]) for _ in range(3)]
        if ON_STANDIN:
            standin.set_exact(True)
    print("SAC, 8 steps of {:,} envs: {:.0f} ms to collect, and {:.0f} ms to update".format(num_envs, *costs[-1]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--num-envs", type=int, default=4096 if torch.cuda.is_available() else 8)
    parser.add_argument("--rounds", type=int, default=3 if ON_STANDIN else 5)
    parser.add_argument("--variants", nargs="+", choices=[*OURS, THEIRS], default=[*list(OURS)[:3], THEIRS])
    parser.add_argument("--no-lstm", action="store_true")
    parser.add_argument("--sac", action="store_true", help="only SAC on Go1, with a quarter of the envs")
    args = parser.parse_args()
    if wrong := set(args.cases) - set(CASES):
        parser.error(f"There is no case {wrong.pop()!r}. Choose from {', '.join(CASES)}.")
    use_tf32()
    use_local_assets()
    if args.sac:
        measure_sac(CASES["go1"], args.num_envs // 4)
        parser.exit()
    for name in args.cases or CASES:
        if args.cases or importlib.util.find_spec(CASES[name].simulator):
            measure(CASES[name], args.num_envs, args.rounds, args.variants, not args.no_lstm)
        else:
            print(f"{name} was not run, since {CASES[name].simulator} is not installed.")
