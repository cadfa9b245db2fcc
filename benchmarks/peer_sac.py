"""SAC on any wrapped env, in the form that the benchmarks drive: rsl_rl 6.1's, and ours."""

import contextlib
import io

import rsl_rl.runners
import torch
from tensordict import TensorDict

import isaac_collect as ic
from isaac_collect.envs.base import Request
from isaac_collect.policy.bounded import find_action_range
from isaac_collect.utils.tensors import nest


class WithFinalObs:
    """A VecEnv that gives the final observations without which rsl_rl's SAC refuses to run."""

    cfg: dict = {}

    def __init__(self, env):
        self.env, self.num_envs, self.device, self.num_actions = env, env.num_envs, env.device, env.spec.action.shape[0]
        self.obs = self.groups(env.reset())

    def groups(self, obs):
        return TensorDict(nest({key: x.float().clone() for key, x in obs.items()}), [self.num_envs])

    def get_observations(self):
        return self.obs

    def step(self, action):
        step = self.env.step(action, Request(tuple(self.env.spec.obs), True))
        terminated, truncated = self.env.resolve_flags(step.terminated, step.truncated)
        self.env.log.clear()
        self.obs = self.groups(step.obs)
        extras = {"time_outs": truncated, "final_obs": self.groups(step.final_obs) if step.final_obs else self.obs}
        return self.obs, step.reward.float(), terminated | truncated, extras


class RslSac:
    def __init__(self, env, steps, hidden_dims, action_range=None, residual=True, **settings):
        def network(scale):
            if not residual:
                return {"hidden_dims": [scale * width for width in hidden_dims]}
            blocks = {"hidden_dim": scale * hidden_dims[0], "num_blocks": len(hidden_dims)}
            return {"network_cfg": {"class_name": "ResidualMLP", **blocks}}

        noise = {"class_name": "SquashedGaussianDistribution", "action_range": action_range or find_action_range(env)}
        config = {
            "num_steps_per_env": steps,
            "obs_groups": {"actor": ["policy"], "critic": ["critic" if "critic" in env.spec.groups else "policy"]},
            "algorithm": {"class_name": "SAC", "num_updates": 2 * steps, "use_cuda_graph": env.device.type == "cuda"}
            | settings,
            "actor": {"class_name": "MLPModel", "distribution_cfg": noise, **network(1)},
            "critic": {"class_name": "QMLPModel", **network(2)},
        }
        self.env, self.steps = WithFinalObs(env), steps
        with contextlib.redirect_stdout(io.StringIO()):
            self.algorithm = rsl_rl.runners.OffPolicyRunner(self.env, config, device=str(env.device)).alg
        self.algorithm.train_mode()

    @torch.no_grad()
    def collect(self):
        for _ in range(self.steps):
            self.algorithm.process_env_step(*self.env.step(self.algorithm.act(self.env.obs)))

    def update(self):
        return self.algorithm.update()

    def replay_bytes(self):
        tensors = [x for x in vars(self.algorithm.storage).values() if isinstance(x, torch.Tensor | TensorDict)]
        return sum(x.nbytes if isinstance(x, torch.Tensor) else x.bytes() for x in tensors)


class OurSac:
    def __init__(
        self,
        env,
        steps,
        hidden_dims,
        action_range=None,
        residual=True,
        collector=None,
        execution="auto",
        seed=0,
        std_range=None,
        **settings,
    ):
        options = {"distribution": "squashed", "action_range": action_range, "residual": residual, "critic": False}
        self.policy = ic.ActorCritic(env, hidden_dims, **options, **{"std_range": std_range} if std_range else {})
        options = {"final_obs": "all", "execution": execution, "seed": seed} | (collector or {})
        self.collector = ic.Collector(env, self.policy, steps, **options)
        self.algorithm = ic.SAC(self.policy, self.collector.fake_tensordict(), execution, seed=seed, **settings)

    def collect(self):
        self.batch = self.collector.collect()

    def update(self):
        return self.algorithm.update(self.batch)

    def replay_bytes(self):
        return self.algorithm.replay.nbytes
