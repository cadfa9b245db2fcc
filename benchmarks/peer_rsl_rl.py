"""rsl_rl's PPO on any env with Isaac Lab's step contract."""

import contextlib
import io

import rsl_rl.utils
import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class RslEnv:
    """What Isaac Lab's own wrapper for rsl_rl does."""

    cfg: dict = {}

    def __init__(self, env):
        self.env, self.num_envs, self.device = env, env.num_envs, env.device
        self.num_actions = env.single_action_space.shape[0]
        self.obs = TensorDict(env.reset()[0], [self.num_envs])

    def get_observations(self):
        return self.obs

    def step(self, action):
        obs, reward, terminated, truncated, extras = self.env.step(action)
        self.obs = TensorDict(obs, [self.num_envs])
        return self.obs, reward, (terminated | truncated).long(), {"time_outs": truncated, "log": extras.get("log", {})}


def model_config(hidden_dims, rnn=None, rnn_hidden_dim=0, rnn_num_layers=1, normalize_obs=False):
    net = {"class_name": "RNNModel" if rnn else "MLPModel", "hidden_dims": list(hidden_dims), "activation": "elu"}
    memory = {"rnn_type": rnn, "rnn_hidden_dim": rnn_hidden_dim, "rnn_num_layers": rnn_num_layers}
    return net | {"obs_normalization": normalize_obs} | (memory if rnn else {})


class RslTrainer:
    """The body of rsl_rl's training loop. Its logging and NaN checks are left out, in its favour.

    `as_runner` puts back the two that rsl_rl 5's runner has on every step: the NaN check, and the episode counts.
    """

    def __init__(
        self,
        env,
        steps,
        hidden_dims,
        rnn=None,
        rnn_hidden_dim=0,
        rnn_num_layers=1,
        normalize_obs=False,
        compile=False,
        obs_groups=None,
        as_runner=False,
        **ppo,
    ):
        net = model_config(hidden_dims, rnn, rnn_hidden_dim, rnn_num_layers, normalize_obs)
        config = {
            "num_steps_per_env": steps,
            "obs_groups": obs_groups or {"actor": ["policy"], "critic": ["policy"]},
            "algorithm": {"class_name": "PPO", **ppo},
            "actor": net | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
            "critic": dict(net),
            "torch_compile_mode": "default" if compile else None,
        }
        self.env, self.steps = RslEnv(env), steps
        with contextlib.redirect_stdout(io.StringIO()):
            self.runner = OnPolicyRunner(self.env, config, device=str(env.device))
        self.algorithm, self.as_runner = self.runner.alg, as_runner
        self.runner.logger.writer = as_runner or None  # It counts only if it has one.

    def collect(self):
        with torch.inference_mode():
            obs = self.env.get_observations()
            for _ in range(self.steps):
                obs, reward, done, extras = self.env.step(self.algorithm.act(obs))
                self.algorithm.process_env_step(obs, reward, done, extras)
                if self.as_runner:
                    rsl_rl.utils.check_nan(obs, reward, done)
                    self.runner.logger.process_env_step(reward, done, extras)
            self.algorithm.compute_returns(obs)

    def update(self):
        self.algorithm.update()
        self.runner.logger.ep_extras.clear()

    def batch_bytes(self):
        def size(x):
            if isinstance(x, torch.Tensor | TensorDict):
                return x.nbytes if isinstance(x, torch.Tensor) else x.bytes()
            return sum(map(size, x)) if isinstance(x, list | tuple) else 0

        return sum(map(size, vars(self.algorithm.storage).values()))
