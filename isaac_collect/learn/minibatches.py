"""Which samples form each minibatch. Shapes are fixed, so uneven splits are padded with samples of weight zero."""

import math

import torch
from torch import Tensor

from isaac_collect.devices import rows_per_pass
from isaac_collect.errors import UsageError
from isaac_collect.policy.actor_critic import ActorCritic


class Minibatches:
    """A unit is an env's whole window for a recurrent policy, and one step otherwise.

    A minibatch goes through the networks in `passes` pieces, whose gradients add up, so memory stays bounded.
    """

    def __init__(self, policy: ActorCritic, num_envs: int, num_steps: int, count: int, in_one_pass: bool) -> None:
        device, recurrent = policy.version.device, policy.actor.recurrent or policy.critic.recurrent
        self.count, self.recurrent = count, recurrent
        self._units = num_envs if recurrent else num_envs * num_steps
        if self._units < count:
            what = "envs, and a recurrent minibatch holds whole envs" if recurrent else "samples"
            raise UsageError(
                f"num_mini_batches={count}, but there are only {self._units} {what}. Lower it, or add envs."
            )
        size = math.ceil(self._units / count)
        row_size = max(policy.actor.input_size, policy.critic.input_size) * (num_steps if recurrent else 1)
        # A recurrent pass works on one step of its envs at a time, so it needs as many envs as others need samples.
        image_bytes = num_envs * num_steps * max(policy.actor.image_bytes, policy.critic.image_bytes)
        self.passes = 1 if in_one_pass else math.ceil(size / rows_per_pass(device, row_size, image_bytes))
        self.size = size = math.ceil(size / self.passes)
        # Dealt like cards, so that the padding is spread over the minibatches.
        position = (
            torch.arange(count * self.passes * size, device=device).view(size, self.passes, count).permute(2, 1, 0)
        )
        self._position = (position % self._units).contiguous()
        self.is_real = (position < self._units).contiguous()
        self.ids = self._position.clone()  # [count, passes, size]

    def shuffle(self, generator: torch.Generator) -> None:
        order = torch.randperm(self._units, generator=generator, device=self.ids.device)
        self.ids.copy_(order[self._position])

    def units(self, x: Tensor) -> Tensor:
        """[N, T, ...] with one row per unit."""
        return x if self.recurrent else x.flatten(0, 1)

    def take(self, x: Tensor, ids: Tensor) -> Tensor:
        """[N, T, ...] -> [T, B, ...] for a recurrent policy, else [B, ...]."""
        rows = self.units(x).index_select(0, ids)
        return rows.transpose(0, 1) if self.recurrent else rows
