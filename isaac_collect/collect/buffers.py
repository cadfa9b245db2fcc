"""The fixed buffers through which an env's results reach the graphs."""

from typing import NamedTuple

import torch
from torch import Tensor

from isaac_collect.envs.base import Env, Step, check_obs, check_per_env
from isaac_collect.envs.held_out import HeldOutEnvs
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, Leaves, copy_together


class StepRows(NamedTuple):
    """A step's results, in the order of the batch's rows."""

    obs: Leaves
    final_obs: Leaves
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    has_final_obs: Tensor


class StepBuffers:
    """Fixed copies of the env's last `Step`, for graphs to read. They have a row for each env, in the env's order.

    final_keys: the observation groups whose final observations are kept.
    """

    def __init__(self, env: Env, final_keys: tuple[Key, ...]) -> None:
        self._num_envs = env.num_envs
        self._fields = env.spec.obs
        self._final_fields = {key: env.spec.obs[key] for key in final_keys}
        self.obs = {key: field.zeros(env.num_envs, device=env.device) for key, field in self._fields.items()}
        self.final_obs = {key: torch.zeros_like(self.obs[key]) for key in final_keys}
        self.reward = torch.zeros(env.num_envs, device=env.device)
        self.terminated = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
        self.truncated = torch.zeros_like(self.terminated)
        self.has_final_obs = torch.zeros_like(self.terminated)
        self._all_false = self.has_final_obs.clone()
        self._all_true = ~self.has_final_obs

    def check(self, step: Step) -> None:
        """Raises unless the step has the groups, shapes and dtypes of the env's spec."""
        check_obs(step.obs, self._fields, self._num_envs)
        if len(step.obs) != len(self._fields):
            added = [".".join(key) for key in step.obs if key not in self._fields]
            raise UsageError(
                f"The env's observation has gained the groups {added}. Return the same groups on every step."
            )
        check_per_env(self._num_envs, reward=step.reward, terminated=step.terminated, truncated=step.truncated)
        if step.final_obs is not None:
            check_obs(step.final_obs, self._final_fields, self._num_envs, "final observation")

    def load(self, step: Step) -> None:
        """Copies a step into the buffers."""
        pairs = [(self.reward, step.reward), (self.terminated, step.terminated), (self.truncated, step.truncated)]
        pairs += [(buffer, step.obs[key]) for key, buffer in self.obs.items()]
        if step.final_obs is None:
            pairs.append((self.has_final_obs, self._all_false))
        else:
            lacking = step.lacks_final_obs
            pairs.append((self.has_final_obs, self._all_true if lacking is None else ~lacking))
            pairs += [(buffer, step.final_obs[key]) for key, buffer in self.final_obs.items()]
        copy_together(pairs)

    def by_row(self, held_out: HeldOutEnvs) -> StepRows:
        """Returns the step with the held-out envs last, as in the rollout's buffers."""
        obs = {key: held_out.by_row(x) for key, x in self.obs.items()}
        final_obs = {key: held_out.by_row(x) for key, x in self.final_obs.items()}
        per_env = self.reward, self.terminated, self.truncated, self.has_final_obs
        return StepRows(obs, final_obs, *map(held_out.by_row, per_env))

    def scramble(self, generator: torch.Generator) -> None:
        """Fills the buffers with random data, so that a wrong replay would differ from an eager run."""
        for buffer in (self.reward, *self.obs.values(), *self.final_obs.values()):
            if buffer.is_floating_point():
                buffer.normal_(generator=generator)
        self.terminated.bernoulli_(0.25, generator=generator)
        self.truncated.bernoulli_(0.25, generator=generator)
