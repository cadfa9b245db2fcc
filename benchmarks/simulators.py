"""Collection and whole iterations on a real simulator, beside rsl_rl. Nothing is subtracted from either.

python -m benchmarks.simulators <case> ...    in the venv of that case's simulator
"""

import argparse
import statistics
from collections import Counter
from dataclasses import dataclass, field

import torch

import isaac_collect as ic
from benchmarks.measure import DEVICE, ON_GPU, hardware, seconds, spread, table, use_tf32
from benchmarks.ours import OurTrainer
from benchmarks.peer_rsl_rl import RslTrainer
from isaac_collect.collect.final_obs import choose_final_obs

CARTPOLE_AGENT = {"steps": 16, "hidden_dims": (32, 32)}
GO1_AGENT = {"steps": 24, "hidden_dims": (512, 256, 128), "normalize_obs": True}
# rsl_rl as its runner steps, with its NaN check and episode counts, which we do too; and without them
BASELINES = ("rsl_rl", "rsl_rl, bare")
LSTM = {"rnn": "lstm", "rnn_hidden_dim": 256}
GO1, GO1_STEP_SECONDS = "Mjlab-Velocity-Flat-Unitree-Go1", 0.02


@dataclass(frozen=True)
class Case:
    task: str
    num_envs: int
    agents: dict  # by name: the steps and network of the task's agent config, or a variant
    rounds: int  # twice as many for an MLP, whose iterations are short
    launch: dict = field(default_factory=dict)
    stub_physics: bool = False


def few_go1s(count):
    """With as many steps in an episode as there are envs, one env times out on every step, as among thousands."""
    return {"env": {"episode_length_s": count * GO1_STEP_SECONDS}}


CARTPOLE_AGENTS = {"MLP": CARTPOLE_AGENT, "LSTM 256": CARTPOLE_AGENT | LSTM}
CASES = {
    "cartpole": Case("Isaac-Cartpole", 1024, CARTPOLE_AGENTS, 8),
    "cartpole-warp": Case(
        "Isaac-Cartpole", 1024, CARTPOLE_AGENTS if ON_GPU else {"MLP": CARTPOLE_AGENT}, 7, {"sim": {"frontend": "warp"}}
    ),
    "go1": (
        Case(GO1, 4096, {"MLP": GO1_AGENT, "LSTM 256": GO1_AGENT | LSTM}, 7)
        if ON_GPU
        else Case(GO1, 32, {"MLP": GO1_AGENT}, 2, few_go1s(32))
    ),
    "go1-host-bound": Case(GO1, 100, {"MLP": GO1_AGENT}, 16, few_go1s(100), stub_physics=True),
}


def count_physics_calls(sim, stub):
    """On a GPU each of these calls is one graph launch. Without their work, a CPU shows the host's share of a step."""
    calls = Counter()

    def counted(name, call):
        return lambda *args, **options: (calls.update([name]), None if stub else call(*args, **options))[1]

    for name in ("step", "forward", "sense", "reset") if stub else ("forward",):
        setattr(sim, name, counted(name, getattr(sim, name)))
    return calls


def model_groups(env):
    return {"actor": ["actor"], "critic": ["critic"]} if "actor" in env.spec.groups else None


def contenders(env, agent):
    trainers = {
        label: RslTrainer(env.unwrapped, **agent, obs_groups=model_groups(env), as_runner=label == "rsl_rl")
        for label in BASELINES
    }
    early = "auto" if choose_final_obs("auto", env, False) == "early" else "early"  # auto also watches the rewards.
    for final_obs in [early] if env.no_final_obs else [early, "bootstrap"]:
        trainers[f"ours, {final_obs}"] = OurTrainer(env, **agent, collector={"final_obs": final_obs})
    return take_turns(env, trainers)


def take_turns(env, trainers):
    """Warms the trainers up on their one simulator, and staggers its episodes, which none of them then restarts."""
    for trainer in trainers.values():
        trainer.collect()
        trainer.update()
    for trainer in trainers.values():
        if isinstance(trainer, OurTrainer):
            trainer.collector._started_at = env.restarts
    raw = env.unwrapped
    raw.episode_length_buf[:] = torch.arange(env.num_envs) * raw.max_episode_length // env.num_envs
    return trainers


def both(ratios):
    return "{:.2f} ({:.2f})".format(*ratios)


def measure(name, case, env, calls):
    rows = []
    for network, agent in case.agents.items():
        trainers = contenders(env, agent)
        runs = {label: [] for label in trainers}
        for _ in range(1 + case.rounds * (1 if "rnn" in agent else 2)):
            for label, trainer in trainers.items():
                calls.clear()
                collect = seconds(trainer.collect)
                runs[label].append((collect, collect + seconds(trainer.update), calls["forward"] / agent["steps"]))
        for label, own in runs.items():
            collect, whole, forwards = zip(*own[1:])
            shares, speedups = [], []
            for their_collect, their_whole, _ in (zip(*runs[baseline][1:]) for baseline in BASELINES):
                shares.append(statistics.median(a / b for a, b in zip(collect, their_collect)))
                speedups.append(statistics.median(b / a for a, b in zip(whole, their_whole)))
            cells = [spread(collect, 1e3), both(shares), spread(whole, 1e3), both(speedups)]
            rows.append([f"{network}, {label}", *cells, f"{statistics.mean(forwards):.1f}"])
    header = ["Collect, ms", "Over rsl_rl's (bare)", "Iteration, ms", "Speed-up (bare)", "sim.forward() per step"]
    print(hardware(), table([f"{name}, {case.num_envs} envs", *header], rows), sep="\n\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=list(CASES))
    use_tf32()
    for name in parser.parse_args().cases:
        case = CASES[name]
        with ic.launch(case.task, case.num_envs, DEVICE, **case.launch) as env:
            measure(name, case, env, count_physics_calls(env.unwrapped.sim, case.stub_physics))
