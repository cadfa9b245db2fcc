"""One TorchRL policy on the near-free env, collected by TorchRL's collector and by ours."""

import statistics

import torch
from tensordict import TensorDict

import isaac_collect as ic
from benchmarks.measure import DEVICE, ON_STANDIN, cost_of, hardware, seconds, table, use_tf32
from benchmarks.peer_torchrl import TorchRLTrainer
from benchmarks.workloads import WORKLOADS, DriftEnv

ROUNDS = 1 if ON_STANDIN else 9


def milliseconds(work):
    return cost_of(work)["ms"] if ON_STANDIN else 1e3 * seconds(work)


@torch.no_grad()
def only_act_and_step(env, policy):
    """Stores nothing and clears no memory. Without graphs, no collector can be faster."""
    data = TensorDict(observation=env.x, is_init=env.x[:, :1] > float("inf"), batch_size=[env.num_envs])
    for _ in range(env.w.steps):
        env.step(policy(data.copy())["action"])


def row_for(name):
    w = WORKLOADS[name]
    theirs = TorchRLTrainer(DriftEnv(w, str(DEVICE)), w.steps, w.hidden, w.rnn, w.rnn_size)
    ours = ic.Collector(AsTorchRLNamesIt(w, str(DEVICE)), theirs.actor, w.steps, final_obs="off")
    bare = DriftEnv(w, str(DEVICE))
    works = {
        "theirs": lambda: next(theirs.rollouts),
        "ours": ours.collect,
        "with states": lambda: ic.to_torchrl(ours.collect()),
        "bare": lambda: only_act_and_step(bare, theirs.actor),
    }
    rounds = [{label: milliseconds(work) for label, work in works.items()} for _ in range(2 + ROUNDS)][2:]
    speedups = [statistics.median(ms["theirs"] / ms[label] for ms in rounds) for label in list(works)[1:]]
    return [name, f"{statistics.median(ms['theirs'] for ms in rounds):.1f}", *(f"{x:.2f}" for x in speedups)]


class AsTorchRLNamesIt(DriftEnv):
    def reset(self):
        return {"observation": super().reset()[0]["policy"]}, {}

    def step(self, action):
        obs, *rest, _ = super().step(action)
        return {"observation": obs["policy"]}, *rest, {}


if __name__ == "__main__":
    use_tf32()
    torch.distributions.Distribution.set_default_validate_args(False)  # as our collector does
    if ON_STANDIN:
        import standin

        standin.set_exact(False)
    header = ["Workload", "TorchRL's collector, ms", "Our speed-up", "With to_torchrl"]
    header.append("The policy and the env alone")
    print("A forecast, on the stand-in" if ON_STANDIN else "Measured", f"({hardware()})\n")
    print(table(header, [row_for(name) for name in WORKLOADS]))
