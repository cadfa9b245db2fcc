"""A Gaussian that tanh squashes into the action bounds, and the ways in which SAC explores with it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isaac_collect.policy.stretched import centre_and_half_width

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class SquashedGaussian(nn.Module):
    """`params` is the mean, then the raw log deviation. `noise` is normal, then uniform, then how long it is held."""

    range_offset: Tensor
    range_scale: Tensor
    acts_at_random: Tensor
    hold_cdf: Tensor | None  # of the number of steps for which an env keeps its noise
    holds_noise = True  # so checkpoints keep it

    def __init__(
        self, shape: tuple[int, ...], action_range: Any, init_std: float | None, std_range: Sequence[float]
    ) -> None:
        super().__init__()
        self.shape, self.actions, self.init_std = shape, math.prod(shape), init_std
        self.width, self.size = 2 * self.actions, 2 * self.actions + 1
        self.log_low, self.log_high = (math.log(max(x, 1e-6)) for x in std_range)
        centre, half_width = centre_and_half_width(action_range, self.actions)
        self.register_buffer("range_scale", half_width)
        self.register_buffer("range_offset", centre)
        self.register_buffer("acts_at_random", torch.zeros((), dtype=torch.bool), persistent=False)
        self.register_buffer("hold_cdf", None, persistent=False)

    def bounds(self) -> tuple[Tensor, Tensor]:
        return self.range_offset - self.range_scale, self.range_offset + self.range_scale

    def initialise(self, last_layer: nn.Linear) -> None:
        if self.init_std is not None:
            place = 2 * (math.log(self.init_std) - self.log_low) / (self.log_high - self.log_low) - 1
            with torch.no_grad():
                last_layer.weight[self.actions :] = 0.0
                last_layer.bias[self.actions :] = math.atanh(min(max(place, -0.99), 0.99))

    def describe(self) -> str:
        low, high = (", ".join(f"{x:.3g}" for x in (b[:1] if b.std(correction=0) == 0 else b)) for b in self.bounds())
        return f"squashed Gaussian {list(self.shape)} from [{low}] to [{high}]"

    def keep_in_range(self) -> None:
        pass

    def shared_std(self) -> None:
        return None

    def _split(self, params: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = params.chunk(2, -1)
        half = (self.log_high - self.log_low) / 2
        return mean, raw.tanh() * half + (self.log_low + half)

    def std(self, params: Tensor) -> Tensor:
        return self._split(params)[1].exp()

    def from_unit(self, unit: Tensor) -> Tensor:
        return torch.addcmul(self.range_offset, self.range_scale, unit).reshape(unit.shape[:-1] + self.shape)

    def to_unit(self, action: Tensor) -> Tensor:
        """Flat, and in [-1, 1]."""
        return (action.flatten(-len(self.shape)) - self.range_offset) / self.range_scale

    def mode(self, params: Tensor) -> Tensor:
        return self.from_unit(params[..., : self.actions].tanh())

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        normal, uniform, steps_left = noise.split([self.actions, self.actions, 1], 1)
        fresh = torch.empty_like(normal).normal_(generator=generator)
        uniform.copy_(torch.empty_like(fresh).uniform_(-1, 1, generator=generator))
        if self.hold_cdf is None:
            normal.copy_(fresh)
            return
        more_steps = (torch.empty_like(steps_left).uniform_(generator=generator) > self.hold_cdf).sum(1, keepdim=True)
        normal.copy_(torch.where(steps_left < 1, fresh, normal))
        steps_left.copy_(torch.where(steps_left < 1, more_steps, steps_left - 1))

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        (mean, log_std), (normal, uniform, _) = self._split(params), noise.split([self.actions, self.actions, 1], -1)
        return self.from_unit(torch.where(self.acts_at_random, uniform, (mean + log_std.exp() * normal).tanh()))

    def rsample(self, params: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        """An action in [-1, 1], and its log-probability there, whatever the range's units. Both pass gradients."""
        mean, log_std = self._split(params)
        unsquashed = torch.addcmul(mean, log_std.exp(), normal)
        return unsquashed.tanh(), self._log_prob(normal, log_std, unsquashed)

    def _log_prob(self, normal: Tensor, log_std: Tensor, unsquashed: Tensor) -> Tensor:
        terms = 2 * (unsquashed + F.softplus(-2 * unsquashed)) - log_std - 0.5 * normal.square()
        return terms.sum(-1) - self.actions * (_HALF_LOG_TWO_PI + 2 * math.log(2))

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        (mean, log_std), unsquashed = self._split(params), self.to_unit(action).clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self._log_prob((unsquashed - mean) / log_std.exp(), log_std, unsquashed) - self.range_scale.log().sum()

    def entropy(self, params: Tensor) -> Tensor:
        """Before squashing, as in rsl_rl."""
        return self._split(params)[1].sum(-1) + self.actions * (0.5 + _HALF_LOG_TWO_PI)

    def kl(self, old_params: Tensor, old_shared_std: Tensor | None, params: Tensor) -> Tensor:
        (old_mean, old_log_std), (mean, log_std) = self._split(old_params), self._split(params)
        shift, log_ratio = (old_mean - mean) / log_std.exp(), 2 * (old_log_std - log_std)
        return 0.5 * (shift.square() + log_ratio.exp() - 1 - log_ratio).sum(-1)
