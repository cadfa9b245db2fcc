"""A home-made VecEnv and runner configs, for whichever version of rsl_rl is on the path. As a script, it trains."""

import contextlib
import io
import sys

import rsl_rl.runners
import torch
from tensordict import TensorDict

from isaac_collect.interop.rsl_rl_checkpoint import installed_version

MAJOR = installed_version()[0]
STOCK_LEARN = {
    kind: kind.learn for kind in (rsl_rl.runners.OnPolicyRunner, rsl_rl.runners.DistillationRunner)
}  # from before any install()


class Slider:
    """Push a point to the origin. As in Genesis' examples, it has no reset, and derives from nothing."""

    num_actions, device, cfg, step_dt = 2, "cpu", {}, 0.04

    def __init__(self, num_envs=16, flags=torch.long, max_episode_length=7, seed=0, final_obs=False):
        self.num_envs, self.flags, self.max_episode_length, self.final_obs = (
            num_envs,
            flags,
            max_episode_length,
            final_obs,
        )
        self.generator = torch.Generator().manual_seed(seed)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self.x, self.steps, self.unwrapped = self.start(), 0, self

    def start(self):
        return torch.rand(self.num_envs, 2, generator=self.generator) * 2 - 1

    def get_observations(self):
        return TensorDict(policy=self.x + 3, critic=torch.cat([self.x, self.x.square()], 1), batch_size=[self.num_envs])

    def step(self, action):
        self.steps += 1
        self.x, self.episode_length_buf = self.x + 0.2 * action.clamp(-1, 1), self.episode_length_buf + 1
        reward, fell = -self.x.square().sum(1), self.x.abs().amax(1) > 1.3
        time_outs = (self.episode_length_buf >= self.max_episode_length) & ~fell
        extras = {"time_outs": time_outs.to(self.flags), "log": {"/distance": self.x.norm(dim=1)}}
        extras |= {"final_obs": self.get_observations()} if self.final_obs else {}
        dones = fell | time_outs
        self.x = torch.where(dones[:, None], self.start(), self.x)
        self.episode_length_buf = self.episode_length_buf * ~dones
        return self.get_observations(), reward, dones.to(self.flags), extras


def mirror(env=None, obs=None, actions=None):
    """Written as Isaac Lab's are: it builds tensors, and indexes with lists."""
    assert env.unwrapped.num_envs
    if obs is not None:
        flipped = obs.clone()
        flipped["policy"] = 6 - obs["policy"][:, [0, 1]]
        flipped["critic"] = obs["critic"] * torch.tensor([-1.0, -1, 1, 1], device=obs["critic"].device)
        obs = torch.cat([obs, flipped])
    return obs, None if actions is None else torch.cat([actions, -actions])


def _models(roles, rnn, noise, model):
    if MAJOR == 3:
        name = ("ActorCritic" if "actor" in roles else "StudentTeacher") + "Recurrent" * bool(rnn)
        policy = {"class_name": name, "activation": "tanh", "init_noise_std": 0.7}
        for role in roles:
            policy |= {f"{role}_hidden_dims": [9, 5], f"{role}_obs_normalization": True}
        return {"policy": policy | ({"rnn_type": rnn, "rnn_hidden_dim": 6, "rnn_num_layers": 1} if rnn else {}) | model}
    config = {}
    for role in roles:
        config[role] = {
            "class_name": "MLPModel",
            "hidden_dims": [9, 5],
            "activation": "tanh",
            "obs_normalization": True,
        }
        if rnn and role != "teacher":
            config[role] |= {"class_name": "RNNModel", "rnn_type": rnn, "rnn_hidden_dim": 6, "rnn_num_layers": 1}
        if role != "critic":
            config[role]["distribution_cfg"] = dict(noise or {"class_name": "GaussianDistribution", "init_std": 0.7})
        config[role] |= model
    return config


def train_cfg(rnn=None, noise=None, model=None, distil=False, actor_reads="policy", **algorithm):
    roles = ("student", "teacher") if distil else ("actor", "critic")
    own = (
        {"class_name": "Distillation", "gradient_length": 3} if distil else {"class_name": "PPO", "num_mini_batches": 2}
    )
    return {
        "num_steps_per_env": 6,
        "save_interval": 2,
        "logger": "tensorboard",
        "obs_groups": {"policy" if MAJOR == 3 else roles[0]: [actor_reads], roles[1]: ["critic"]},
        "algorithm": {"num_learning_epochs": 2, "learning_rate": 2e-3} | own | algorithm,
        **_models(roles, rnn, noise, model or {}),
    }


def build(kind, config, folder=None, env=None, seed=0):
    torch.manual_seed(seed)
    with contextlib.redirect_stdout(io.StringIO()):
        runner = kind(env or Slider(), config, folder and str(folder), "cpu")
    getattr(runner, "logger", runner).git_status_repos.clear()
    return runner


def stock(name="OnPolicyRunner"):
    kind = getattr(rsl_rl.runners, name)
    return type(name, (kind,), {"learn": STOCK_LEARN[kind]})


def state_of(runner):
    """All that rsl_rl's objects hold."""
    algorithm = runner.alg
    names = [
        name for name in ("policy", "actor", "critic", "student", "teacher", "rnd") if getattr(algorithm, name, None)
    ]
    state = {name: {k: x.clone() for k, x in getattr(algorithm, name).state_dict().items()} for name in names}
    saved = algorithm.optimizer.state_dict()
    moments = {index: {k: x.clone() for k, x in entry.items()} for index, entry in saved["state"].items()}
    return state | {"moments": moments, "rate": saved["param_groups"][0]["lr"]}


if __name__ == "__main__":
    import os

    rank = int(os.environ.get("RANK", 0))
    rnd = {"weight": 1.0, "num_outputs": 2, "predictor_hidden_dims": [4], "target_hidden_dims": [4]}
    config = train_cfg("gru", rnd_cfg=rnd)
    runner = build(rsl_rl.runners.OnPolicyRunner, config, sys.argv[1], Slider(seed=rank), seed=rank)
    if rank == 0:  # rsl_rl's schedule follows the first rank.
        runner.alg.learning_rate = 1e-4
    runner.learn(3, init_at_random_ep_len=True)
    torch.save(state_of(runner), os.path.join(sys.argv[1], f"rank_{rank}.pt"))
