"""What the estimator, the smoothness loss and a teacher gain on EnvPool's Hopper.

python -m benchmarks.legged <case> ... [--seeds ...]    trains. `plain` comes before `teacher`, which learns from it.
python -m benchmarks.legged report
"""

import argparse
import json

import numpy as np
import torch

import isaac_collect as ic
from benchmarks.learning import RESULTS, scored
from benchmarks.measure import table
from benchmarks.walkers import SameStep

TASK, POSITIONS = "Hopper-v5", 5  # The rest of its observation is velocities.
NUM_ENVS, STEPS, ITERATIONS = 64, 64, 100
POLICY = {"hidden_dims": (64, 64), "normalize_obs": True}
PPO = {"entropy_coef": 0.0, "normalize_value": True}
BLIND = {"obs_groups": {"actor": ["position"], "critic": ["policy"]}}
ESTIMATOR = {"target": "velocity", "history": 3, "hidden_dims": [64]}
TAUGHT = {"imitation_coef": 1.0, "imitation_decay_iterations": 30}
# case: the policy's settings, and PPO's
CASES = {
    "plain": ({}, {}),
    "blind": (BLIND, {}),
    "estimator": (BLIND | {"estimator": ESTIMATOR}, {}),
    "l2c2": ({}, {"smoothness": {"form": "l2c2"}}),
    "gradient": ({}, {"smoothness": {"form": "gradient"}}),
    "teacher": ({}, TAUGHT),
}


class InGroups(SameStep):
    def reset(self):
        return self.split(super().reset()[0]), {}

    def step(self, action):
        obs, *rest, extras = super().step(action)
        return self.split(obs), *rest, {"final_obs": self.split(extras["final_obs"])}

    @staticmethod
    def split(obs):
        return obs | {"position": obs["policy"][:, :POSITIONS], "velocity": obs["policy"][:, POSITIONS:]}


def make(seed):
    return ic.wrap(InGroups(TASK, NUM_ENVS, seed))


def played(policy, seed):
    """Each env's first episode, without noise: the return, and the mean size of the action's change in a step."""
    steps = ic.Collector(ic.wrap(InGroups(TASK, 16, seed)), policy, 1000, deterministic=True).collect()["steps"]
    is_first = steps["is_init"].cumsum(1) == 1
    change = steps["action"].clamp(-1, 1).diff(dim=1).abs()[is_first[:, 1:]]
    return (steps["reward"] * is_first).sum(1).mean().item(), change.mean().item()


def train(case, seed, coef=None):
    of_policy, of_ppo = CASES[case]
    env = make(seed)
    if coef is not None:
        of_ppo = {"smoothness": of_ppo["smoothness"] | {"coef": coef}}
    if case == "teacher":
        teacher = ic.ActorCritic(env, **POLICY)
        teacher.load_state_dict(torch.load(RESULTS / f"legged-plain_{seed}.pt"))
        of_ppo = of_ppo | {"teacher": teacher}
    torch.manual_seed(seed + 100 * (case == "teacher"))  # so that a student does not start as its teacher did
    policy = ic.ActorCritic(env, **POLICY | of_policy)
    with scored(env, False) as returns:
        collector = ic.Collector(env, policy, STEPS, seed=seed)
        ppo, curve = ic.PPO(policy, collector.fake_tensordict(), seed=seed, **PPO | of_ppo), []
        for _ in range(ITERATIONS):
            ppo.update(collector.collect())
            curve.append(float(np.mean(returns[-NUM_ENVS:] or [0.0])))
    score, change = played(policy, 1000 + seed)
    name = case if coef is None else f"{case} {coef}"
    print(f"{name}, seed {seed}: return {score:.0f}, change {change:.3f}", flush=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"legged-{name}_{seed}.json").write_text(json.dumps({"curve": curve, "return": score, "change": change}))
    if case == "plain":
        torch.save(policy.state_dict(), RESULTS / f"legged-plain_{seed}.pt")


def report():
    runs = {}
    for path in sorted(RESULTS.glob("legged-*.json")):
        name, seed = path.stem.removeprefix("legged-").rsplit("_", 1)
        runs.setdefault(name, {})[seed] = json.loads(path.read_text())

    def time_to_plain(run, seed):
        goal = 0.9 * runs["plain"][seed]["curve"][-1]
        return str(next((n + 1 for n, x in enumerate(run["curve"]) if x >= goal), "never"))

    rows = [
        [
            name,
            ", ".join(f"{run['return']:.0f}" for run in seeds.values()),
            ", ".join(f"{run['change']:.3f}" for run in seeds.values()),
            ", ".join(time_to_plain(run, seed) for seed, run in seeds.items()),
        ]
        for name, seeds in runs.items()
    ]
    print(table(["", "Return, by seed", "Change of action per step", "Iterations to 90% of plain's last return"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "report"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--coef", type=float, help="of the smoothness loss")
    args = parser.parse_args()
    for case in args.cases:
        for seed in () if case == "report" else args.seeds:
            train(case, seed, args.coef)
    if "report" in args.cases:
        report()
