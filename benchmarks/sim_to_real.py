"""What symmetry, distillation and RND achieve, through the launcher. The part `isaac` needs Isaac Lab's venv."""

import argparse
import contextlib
import io
import statistics
import tempfile

import torch
from gymnasium.spaces import Box

import isaac_collect as ic
from benchmarks.measure import table
from isaac_collect.run.folder import RunFolder


class Hairpin(ic.Task):
    """A point must go round a wall and back. Only the far end pays, and neither noise nor a steady push gets there."""

    capturable = True

    def __init__(self, num_envs, device, seed):
        super().__init__(num_envs, Box(-1, 1, (2,)), 96, device, seed)
        self.state["position"], self.start = (
            torch.zeros(num_envs, 2, device=device),
            torch.tensor([-1, -0.5], device=device),
        )

    def reset(self, mask, inputs):
        self.state["position"].copy_(torch.where(mask[:, None], self.start, self.state["position"]))

    def step(self, action):
        position = self.state["position"]
        (x, y), old_y = (position + 0.08 * action).clamp(-1, 1).unbind(1), position[:, 1]
        y = torch.where(((y > 0) != (old_y > 0)) & (x < 0.6), old_y, y)
        position.copy_(torch.stack([x, y], 1))
        return ((y > 0) & (x < -0.6)).float(), torch.zeros_like(x, dtype=torch.bool)

    def observe(self):
        """RND's state is the cell of a grid, since a smooth network would predict the far side from the near one."""
        position = self.state["position"]
        column, row = (4 * position + 4).long().clamp(max=7).unbind(1)
        return {"policy": position, "rnd_state": torch.nn.functional.one_hot(8 * row + column, 64).float()}


def negate(env, obs, actions):
    return None if obs is None else torch.cat([obs, -obs]), torch.cat([actions, -actions])


def train(folder, seed, *words):
    """The run, and a function that gives a metric's mean over the last tenth of it."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        run = ic.train(*words, f"seed={seed}", f"run_dir={tempfile.mkdtemp(dir=folder)}")
    lines = RunFolder(run).metrics()
    return run, lambda name: statistics.mean(x[name] for x in lines[-len(lines) // 10 :] if x[name] is not None)


def isaac(folder, seed):
    task = "task=Isaac-Cartpole"
    run, teacher = train(folder, seed, task, "num_envs=1024", "agent=rsl_rl_with_symmetry_cfg_entry_point")
    blind = "env.observations.policy.concatenate_terms=false", "policy.obs_groups.actor=[policy.joint_pos_rel]"
    network = "policy=gru", "policy.rnn_hidden_dim=32", "policy.init_std=0.1", "policy.normalize_obs=true"
    settings = (
        "distillation.num_learning_epochs=4",
        "distillation.learning_rate=0.005",
        "policy.obs_groups.teacher=[policy]",
    )
    words = "algorithm=distillation", f"teacher={run}", "num_envs=256", *blind, *network, *settings
    student = train(folder, seed, task, *words)[1]
    return {
        "Teacher, with symmetry": teacher("episode_return"),
        "GRU student without velocities": student("episode_return"),
    }


def mirror(folder, seed):
    words = "task=cartpole", "env.hide_velocity=true", "policy=lstm", "num_envs=128", "iterations=80"
    words += "policy.rnn_hidden_dim=32", f"ppo.symmetry_cfg.data_augmentation_func={__spec__.name}:negate"
    on = [
        f"ppo.symmetry_cfg.{x}" for x in ("use_data_augmentation=true", "use_mirror_loss=true", "mirror_loss_coeff=1")
    ]
    results = {"Plain PPO": train(folder, seed, *words)[1], "Symmetry": train(folder, seed, *words, *on)[1]}
    names = {"return": "episode_return", "mirror error": "symmetry_loss"}
    return {f"{label}, {what}": mean(name) for what, name in names.items() for label, mean in results.items()}


def rnd(folder, seed):
    words = f"task={__spec__.name}:Hairpin", "num_envs=64", "iterations=300", "policy.hidden_dims=[32,32]"
    words += "ppo.num_mini_batches=2", "ppo.num_learning_epochs=3", "ppo.gamma=0.97", "ppo.entropy_coef=0.02"
    words += "ppo.schedule=fixed", "ppo.learning_rate=0.003", "ppo.use_clipped_value_loss=false"
    networks = "num_outputs:8,predictor_hidden_dims:[64],target_hidden_dims:[64]"
    on = f"ppo.rnd_cfg={{weight:10,reward_normalization:true,learning_rate:0.0003,{networks}}}"
    results = {"Plain PPO": train(folder, seed, *words)[1], "RND": train(folder, seed, *words, on)[1]}
    return {f"{label}, steps at the far end": mean("episode_return") for label, mean in results.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["isaac", "mirror", "rnd"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            runs = [globals()[part](folder, seed) for seed in args.seeds]
        rows = [[label, *(f"{run[label]:.4g}" for run in runs)] for label in runs[0]]
        print(table([part, *(f"Seed {seed}" for seed in args.seeds)], rows), flush=True)
