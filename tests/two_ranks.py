"""Run under torchrun by the tests. It saves what the ranks end with, through the launcher or after one update."""

import os
import sys

import numpy as np
import torch
from support import ScriptedEnv, Walk, assert_same, small_policy, starts

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.run.trainer import Trainer
from isaac_collect.utils.ranks import join_ranks


class Dies(Walk):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 60 and os.environ["RANK"] == "1":
            os._exit(1)
        return super().step(action)


def one_update(envs):
    """The weights after learning from some envs of a batch. With SGD and no clipping, a gradient's scale shows."""
    env = ScriptedEnv.random(8)
    policy = small_policy(env, "gru", normalize_obs=True)
    batch = ic.Collector(env, policy, 7).collect()[envs].clone()
    settings = {"optimizer": "sgd", "learning_rate": 4e-3, "max_grad_norm": 99.0, "desired_kl": 2e-6}
    ic.PPO(policy, batch, num_mini_batches=1, **settings).update(batch)
    return policy.state_dict()


def check_gather():
    def state(rank):
        buffer = torch.randn(5_000_003, 2, generator=torch.Generator().manual_seed(rank))
        return {"buffer": buffer, "column": buffer[:, 1], "flags": buffer[:, 0] > 0, "view": buffer[:3], "rank": rank}

    with join_ranks("cpu") as ranks, torch.profiler.profile(record_shapes=True) as profiler:
        states = ranks.gather(state(ranks.rank))
    sizes = [event.input_shapes[0][0] for event in profiler.events() if event.name.startswith("gloo:")]
    assert 2**20 < max(sizes) <= 2**24
    assert_same(dict(enumerate(states)), {rank: state(rank) for rank in range(2) if ranks.is_main})


if __name__ == "__main__" and sys.argv[1:] == ["gather"]:
    check_gather()
elif __name__ == "__main__" and sys.argv[1:] == ["halves"]:
    torch.distributed.init_process_group("gloo")
    weights = one_update(slice(torch.distributed.get_rank(), None, 2))
    if torch.distributed.get_rank() == 1:
        torch.save(weights, "halves.pt")
    torch.distributed.destroy_process_group()
elif __name__ == "__main__":
    rank, rows, iterate = os.environ["RANK"], set(), Trainer.run_iteration

    def iterate_and_save(trainer):
        result = iterate(trainer)
        steps = trainer.collector._batch["steps"]
        rows.update(steps.get("reset_row", torch.zeros(0)).flatten().tolist())
        shared = {"policy": trainer.policy.state_dict(), "optimizer": trainer.algorithm.state_dict().get("optimizer")}
        shared |= {name: learner.state_dict().get("model") for name, learner in trainer.learners.items()}
        torch.save({"shared": shared, "rows": rows, "actions": steps["action"]}, f"rank{rank}.pt")
        return result

    Trainer.run_iteration = iterate_and_save
    if sys.argv[1:2] == ["words"]:
        raise SystemExit(main(["train", *sys.argv[2:]]))
    np.savez(f"rows{rank}.npz", **starts(9))
    sizes = ["num_envs=6", "num_steps_per_env=4", "iterations=3", "policy.hidden_dims=[8]", "policy.rnn_hidden_dim=4"]
    options = [
        "policy=lstm",
        "policy.normalize_obs=true",
        "execution=emulated",
        "device=cpu",
        f"resets.path=rows{rank}.npz",
    ]
    raise SystemExit(main(["train", "task=support:Walk", *sizes, *options, "run_dir=a"]))
