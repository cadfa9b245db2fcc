"""rl_games' PPO, and ours, from one rl_games config."""

import contextlib
import io

import torch
from gymnasium.spaces import Box

import isaac_collect as ic
from isaac_collect.envs.base import Request
from isaac_collect.interop.rl_games import convert
from isaac_collect.utils.patching import replaced


class RlGamesEnv:
    """What Isaac Lab's own wrapper for rl_games does, around one of our wrappers."""

    def __init__(self, env, clip_observations=torch.inf, clip_actions=1.0):
        self.env, self.clip_obs, self.clip_actions = env, clip_observations, clip_actions

    def get_env_info(self):
        obs, action = self.env.spec.obs["policy",].shape, self.env.spec.action.shape
        return {
            "observation_space": Box(-self.clip_obs, self.clip_obs, obs),
            "action_space": Box(-self.clip_actions, self.clip_actions, action),
        }

    def observed(self, obs):
        return {"obs": obs["policy",].clamp(-self.clip_obs, self.clip_obs)}

    def reset(self):
        return self.observed(self.env.reset())

    def step(self, action):
        step = self.env.step(action.clamp(-self.clip_actions, self.clip_actions), Request())
        self.env.log.clear()
        return self.observed(step.obs), step.reward, step.terminated | step.truncated, {"time_outs": step.truncated}

    def set_train_info(self, *arguments):
        pass


def build_agent(config, vec_env, num_envs, device, folder):
    """Ready for `train_epoch`, which is one iteration without rl_games' logging."""
    from rl_games.torch_runner import Runner

    config["params"]["torch_threads"] = 0  # or it would set them itself
    config["params"]["config"] |= {"num_actors": num_envs, "device": str(device), "train_dir": str(folder)}
    precision, tf32 = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    with contextlib.redirect_stdout(io.StringIO()):
        runner = Runner()
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = tf32
        runner.load(config)
        runner.params["config"] |= {"env_info": vec_env.get_env_info(), "vec_env": vec_env}
        # rl_games scripts its normalisers, which torch 2.16 cannot.
        with replaced(torch.jit, "script", getattr(torch.jit, "script", lambda module: module)):
            agent = runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params)
    agent.init_tensors()
    agent.obs = agent.env_reset()
    return agent


def our_trainer(config, env, final_obs="bootstrap", **options):
    """The policy, the collector and PPO, as the launcher builds them from that config."""
    env = ic.wrap(env)
    settings = convert(config, {"num_envs": env.num_envs, "device": str(env.device)})
    ic.wrap(env, clip_actions=settings["clip_actions"], finite_horizon=settings["finite_horizon"])
    torch.manual_seed(seed := settings["seed"])
    policy = ic.ActorCritic(env, **settings["policy"])
    collector = ic.Collector(env, policy, settings["num_steps_per_env"], final_obs=final_obs, seed=seed, **options)
    ppo = settings["ppo"] | {"decay_iterations": settings["iterations"]}
    return policy, collector, ic.PPO(policy, collector.fake_tensordict(), seed=seed, **ppo, **options)
