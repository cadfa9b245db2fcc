"""The final observations of time-outs, kept until the value pass."""

import numpy as np
import torch
from torch import Tensor

from isaac_collect.envs.base import Env, Step
from isaac_collect.errors import UsageError
from isaac_collect.policy.network import Network
from isaac_collect.tensors import Leaves


def _rounded_up(count: int) -> int:
    """To a power of two, since each growth costs a capture."""
    return 1 << max(count - 1, 0).bit_length()


class FinalSlots:
    """Slot s of an env holds the final observation of its s-th time-out in the rollout.

    Each step writes every env's next free slot, and a time-out moves the env on, so no mask is needed. There is always
    room: an env either bounds its time-outs, or reports them on the host in time to grow, or gets a slot per step.
    For images a slot per step would double the batch, so their time-outs are read from the device if need be.
    """

    _not_captured = ("_host_count", "_env")

    def __init__(self, env: Env, critic: Network, num_steps: int) -> None:
        self._fields = {key: env.spec.obs[key] for key in critic.inputs}
        self._env = env
        self._num_steps, self._device = num_steps, env.device
        self._envs = torch.arange(env.num_envs, device=env.device)
        self.count = torch.zeros_like(self._envs)
        self._host_count = np.zeros(env.num_envs, np.int64)
        self.obs: Leaves = {}
        self.capacity = 0
        self.used = 0  # the slots that the value pass evaluates
        expected = env.expected_timeouts(num_steps)
        self._reads_flags = expected is None and bool(critic.image_keys)
        self._grows = env.reports_timeouts or self._reads_flags
        self.reserve(expected if expected is not None else 1 if self._grows else num_steps)
        self.used = 1 if expected is None else expected

    def reserve(self, timeouts: int) -> bool:
        """Make room for this many time-outs per env. True if the buffers moved."""
        capacity = min(timeouts + 1, self._num_steps)
        if capacity <= self.capacity:
            return False
        for key, field in self._fields.items():
            grown = field.zeros(capacity, len(self._envs), device=self._device)
            if self.capacity:
                grown[: self.capacity] = self.obs[key]
            self.obs[key] = grown
        self.capacity = capacity
        return True

    def expect(self, step: Step) -> bool:
        """Make room for the time-outs that are about to be stored. True if the buffers moved."""
        timeouts = step.timeouts
        if self._reads_flags:
            timeouts = self._env.resolve_flags(step.terminated.bool(), step.truncated.bool())[1].cpu().numpy()
        if timeouts is None:
            return not self._grows and self.reserve(self._bound())  # The step may have shortened the time limit.
        self._host_count += timeouts
        return self.reserve(_rounded_up(int(self._host_count.max())))

    def use(self, timeouts: int) -> None:
        """Have the value pass cover this many time-outs per env."""
        if self.capacity < min(timeouts + 1, self._num_steps):
            raise UsageError(
                f"An env timed out {timeouts} times in one rollout, more than its time limit allows. "
                "Keep max_episode_length in a tensor, or change it only between rollouts."
            )
        if timeouts > self.used:
            self.used = min(_rounded_up(timeouts), self.capacity)

    def new_rollout(self, all_at_once: bool) -> None:
        """With `all_at_once`, the value pass is in the rollout's graph, and cannot wait for the count."""
        self._host_count[:] = 0
        if not self._grows or all_at_once:
            self.reserve(self._bound())  # A curriculum may have changed the time limit.
        if all_at_once:
            self.used = self._bound()

    def _bound(self) -> int:
        bound = self._env.expected_timeouts(self._num_steps)
        return self._num_steps if bound is None else bound

    def store(self, final: Leaves, truncated: Tensor) -> None:
        slot = self.count.clamp(max=self.capacity - 1)  # only a graph's warm-up gets that far
        for key, slots in self.obs.items():
            slots.index_put_((slot, self._envs), final[key])
        self.count += truncated
