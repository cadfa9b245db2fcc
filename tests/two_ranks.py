"""Run under torchrun by test_launcher.py: trains through the launcher, and saves what each rank ended with."""

import os

import numpy as np
import torch
from support import Walk, starts

from isaac_collect.cli.main import main
from isaac_collect.train.trainer import Trainer


class Dies(Walk):
    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > 60 and os.environ["RANK"] == "1":
            os._exit(1)
        return super().step(action)


if __name__ == "__main__":
    rank, rows, iterate = os.environ["RANK"], set(), Trainer.run_iteration

    def iterate_and_save(trainer):
        result = iterate(trainer)
        steps = trainer.collector._batch["steps"]
        rows.update(steps["reset_row"].flatten().tolist())
        shared = {"policy": trainer.policy.state_dict(), "optimizer": trainer.ppo.state_dict()["optimizer"]}
        torch.save({"shared": shared, "rows": rows, "actions": steps["action"]}, f"rank{rank}.pt")
        return result

    Trainer.run_iteration = iterate_and_save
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
