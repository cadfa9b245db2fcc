"""Launches, waits and milliseconds of an iteration on a real task, beside rsl_rl's. On the stand-in they are forecasts.

python -m benchmarks.forecast [<case> ...]    by default, the cases whose simulator is installed
"""

import argparse
import importlib.util
import os
import statistics
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

import isaac_collect as ic
from benchmarks.measure import DEVICE, GO2, ON_STANDIN, cost_of, hardware, table, use_local_assets, use_tf32
from benchmarks.ours import OurTrainer, private_step_graphs
from benchmarks.peer_rsl_rl import RslTrainer
from benchmarks.peer_sac import OurSac
from benchmarks.simulators import CARTPOLE_AGENT, GO1, GO1_AGENT, LSTM, model_groups, take_turns
from isaac_collect.graphs.step.audit import Outcome
from isaac_collect.graphs.step.device.stretch import Stretch
from isaac_collect.sims.step_parts import spread_timers
from isaac_collect.utils.patching import replaced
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
    "ours, step graphs, bf16": {"step_graphs": True, "use_mixed_precision": True},
    "ours, bf16": {"use_mixed_precision": True},
    "ours, start states": {"datasets": ["reset_inputs"]},
    "ours, start states and validation": {"datasets": ["reset_inputs", "validation"]},
    "ours, validation alone": {"datasets": ["validation"]},
    "ours, compiled": {"compile": True},
    "ours, compiled step graphs": {"compile": True, "step_graphs": True},
    "ours, compiled step graphs, bf16": {"compile": True, "step_graphs": True, "use_mixed_precision": True},
    "ours, compiled bf16": {"compile": True, "use_mixed_precision": True},
}
THEIRS = "rsl_rl, step graphs"
THEIRS_IN_BF16 = "rsl_rl, bf16"
WARM_UP_ITERATIONS = 12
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
    if THEIRS_IN_BF16 in variants:  # It needs rsl_rl 5.5 or later.
        options = {"obs_groups": model_groups(env), "use_mixed_precision": True}
        trainers[THEIRS_IN_BF16] = RslTrainer(env.unwrapped, **agent, **options)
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


def warm_up_step_graphs(trainers, iterations):
    """A stretch is captured when it meets a count again, so the usual counts need a few iterations."""
    for label in (label for label in trainers if "step graphs" in label):
        for _ in range(iterations):
            trainers[label].collect()
            if label == THEIRS:  # Only its update empties its storage.
                trainers[label].update()


@contextmanager
def fused_kernels_for_their_cost():
    """The stand-in cannot compute large Triton kernels. So a graph is charged for those, and runs the unfused ops.

    No audit could pass that, so fused stretches have none here. The tests audit them, at a small size.
    """
    import standin

    fuse, mismatch = Stretch._fuse, Outcome.mismatch

    def fuse_for_the_cost(stretch, *args):
        fused = fuse(stretch, *args)

        def both(*tensors):
            if not torch.cuda.is_current_stream_capturing():
                return fused(*tensors)
            with standin.capturing_only(cost=True):
                fused(*tensors)
            with standin.capturing_only(work=True):
                return stretch.ops.function(*tensors)

        return fused and both

    with (
        replaced(Stretch, "_fuse", fuse_for_the_cost),
        replaced(Outcome, "mismatch", lambda self, found, is_fused: None if is_fused else mismatch(self, found, False)),
    ):
        yield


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


@contextmanager
def standing_still(case, num_envs):
    """Yields the task. On the stand-in its physics stands still after one reset, so time-outs are the only resets."""
    os.environ["STANDIN_PHYSICS_MS"] = str(case.physics_ms)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        env = stack.enter_context(ic.launch(case.task, num_envs, DEVICE, env=env_settings(case, folder)))
        env.reset()
        if ON_STANDIN:
            import standin

            standin.set_exact(False)
            stack.callback(standin.set_exact, True)
            stack.enter_context(fused_kernels_for_their_cost())
        yield env


def measure(case, num_envs, rounds, variants, with_lstm):
    with standing_still(case, num_envs) as env:
        trainers = contenders(env, case.agent, variants)
        warm_up_step_graphs(trainers, WARM_UP_ITERATIONS)
        rows = [*rows_for("MLP", trainers, rounds)]
        with_graphs = {label: x.graphs for label, x in trainers.items() if hasattr(x, "graphs")}
        notes = [f"{label}: {graphs.report().splitlines()[-1]}" for label, graphs in with_graphs.items()]
        del trainers, with_graphs
        if with_lstm:
            rows += rows_for("LSTM 256", contenders(env, case.agent | LSTM, ["ours"]), rounds)
    print("A forecast, on the stand-in" if ON_STANDIN else "Measured", f"({hardware()})\n")
    print(table([f"{case.task}, {num_envs:,} envs", *HEADER], rows), *notes, sep="\n\n", flush=True)


def measure_start(case, num_envs, iterations):
    """The first iterations' collection with step graphs, recordings and captures included, beside that without."""
    rows = []
    with standing_still(case, num_envs) as env:
        trainers = contenders(env, case.agent, ["ours"])
        plain = trainers["ours"]
        graphs, with_graphs = private_step_graphs(env.unwrapped, compile=False)
        costs = {"plain": [cost_of(plain.collect) for _ in range(5)], "graphs": []}  # The plain cost does not change.
        for iteration in range(1, iterations + 1):
            costs["graphs"].append(cost_of(with_graphs()(plain.collect)))
            if iteration in (1, 5, 10, 25) or iteration % 50 == 0:
                sums = [sum(x[time] for x in costs["graphs"]) for time in ("ms", "with_host_ms")]
                without = [iteration * median_cost(costs["plain"])[time] for time in ("ms", "with_host_ms")]
                ratios = [f"{a / b:.2f}" for a, b in zip(sums, without)]
                rows.append([str(iteration), *ratios, graphs.report().splitlines()[-1]])
    print(table(["Iterations", "Time over that without step graphs", "With measured host time", "Graphs"], rows))


def measure_step(case, num_envs):
    """One step of the simulator alone, with graphs and without, in turns. Some envs reset on each."""
    with standing_still(case, num_envs) as env, torch.inference_mode():
        simulator = env.unwrapped
        action = torch.zeros(num_envs, *env.spec.action.shape, device=DEVICE)
        simulator.episode_length_buf[:] = torch.arange(num_envs) * simulator.max_episode_length // num_envs
        spread_timers(simulator)
        _, with_graphs = private_step_graphs(simulator, compile=False)

        def steps():
            for _ in range(case.agent["steps"]):
                simulator.step(action)

        for _ in range(WARM_UP_ITERATIONS):
            with_graphs()(steps)()
        rounds = [(cost_of(steps), cost_of(with_graphs()(steps))) for _ in range(7)]
    rows = []
    for label, costs in zip(("plain", "step graphs"), zip(*rounds)):
        per_step = [median_cost(costs)[name] / case.agent["steps"] for name in ("launches", "waits", "host_ms")]
        ratio = statistics.median(cost["host_ms"] / plain["host_ms"] for cost, (plain, _) in zip(costs, rounds))
        rows.append([label, *(f"{x:.1f}" for x in per_step), f"{ratio:.2f}"])
    print(table([f"A step of {case.task}", "Launches", "Waits", "Host ms, measured", "Over the plain step's"], rows))


def measure_sac(case, num_envs):
    """With its default sizes. To compare with PPO's iterations, divide each by its steps."""
    with standing_still(case, num_envs) as env:
        sizes = {"num_warmup_transitions": 0, "replay_buffer_capacity": 64 * num_envs}
        trainer = OurSac(env, 8, (128, 128), collector={"final_obs": "auto", "stagger": True}, **sizes)
        costs = [(cost_of(trainer.collect)["ms"], cost_of(trainer.update)["ms"]) for _ in range(3)]
    print("SAC, 8 steps of {:,} envs: {:.0f} ms to collect, and {:.0f} ms to update".format(num_envs, *costs[-1]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--num-envs", type=int, default=4096 if torch.cuda.is_available() else 8)
    parser.add_argument("--rounds", type=int, default=3 if ON_STANDIN else 5)
    parser.add_argument(
        "--variants", nargs="+", choices=[*OURS, THEIRS, THEIRS_IN_BF16], default=[*list(OURS)[:4], THEIRS]
    )
    parser.add_argument("--no-lstm", action="store_true")
    parser.add_argument("--step", action="store_true", help="only the simulator's step, with and without graphs")
    parser.add_argument("--first", type=int, help="only the first so many iterations of step graphs")
    parser.add_argument("--physics-ms", type=float, help="the time of a physics call, in place of the case's")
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
        case = CASES[name] if args.physics_ms is None else replace(CASES[name], physics_ms=args.physics_ms)
        if not args.cases and not importlib.util.find_spec(case.simulator):
            print(f"{name} was not run, since {case.simulator} is not installed.")
        elif args.step:
            measure_step(case, args.num_envs)
        elif args.first:
            measure_start(case, args.num_envs, args.first)
        else:
            measure(case, args.num_envs, args.rounds, args.variants, not args.no_lstm)
