"""Any object with Isaac Lab's step contract."""

from typing import Any

from tensordict import TensorDict
from torch import Tensor

from isaac_collect.devices import resolve_device
from isaac_collect.envs.base import Env, Request, Step
from isaac_collect.envs.spec import EnvSpec, as_groups, describe, per_env
from isaac_collect.errors import UsageError, check_count
from isaac_collect.tensors import Leaves

MEMBERS = ("num_envs", "device", "single_action_space", "reset", "step")


class ContractEnv(Env):
    has_extras = True

    def __init__(self, env: Any) -> None:
        check_count("num_envs", env.num_envs)
        device = resolve_device(env.device)
        obs, _ = _unpack(env.reset(), "reset", "obs, extras")
        spec = EnvSpec(describe(as_groups(obs), env.num_envs, device, env), env.single_action_space, device)
        super().__init__(env, env.num_envs, spec)
        self.not_saved = f"the state of {type(env).__name__}, such as a curriculum"

    def _reset(self, inputs: TensorDict | None) -> Leaves:
        obs, extras = self.unwrapped.reset()
        self.log.add(extras or {}, count=False)
        return self.extra_groups.added_to(as_groups(obs), extras or {})

    def step(self, action: Tensor, request: Request) -> Step:
        result = self.unwrapped.step(self._own_action(action))
        obs, reward, terminated, truncated, extras = _unpack(
            result, "step", "obs, reward, terminated, truncated, extras"
        )
        extras = extras or {}
        self.log.add(extras)
        final = extras.get("final_obs", extras.get("final_observation"))
        return Step(
            self.extra_groups.added_to(as_groups(obs), extras),
            per_env(reward),
            per_env(terminated),
            per_env(truncated),
            self.extra_groups.added_to_final(None if final is None else as_groups(final)),
        )


def _unpack(result: Any, method: str, names: str) -> tuple:
    if not isinstance(result, tuple | list) or len(result) != len(names.split()):
        raise UsageError(
            f"The env's {method} must return ({names}). If it is inside an RL wrapper, pass the env itself."
        )
    return tuple(result)
