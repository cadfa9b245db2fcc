"""Distributions on a range of actions, and how that range follows from the env."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from torch import Tensor, nn

from isaac_collect.envs.base import Env
from isaac_collect.policy.distributions import HALF_LOG_TWO_PI, Gaussian
from isaac_collect.utils.errors import UsageError, check_number

JOINT_LIMITS = "joint_limits"  # as an `action_range`: ± the action that takes each joint to its farther limit
_SIMULATORS_BOUND = 1.0  # the range is ± this for a simulator's actions that declare none
_WIDEST_CLIP = 10  # A bound beyond ± this counts as a safety clip, and not as the range to explore.
_TRIES = 6  # of `_sample_gamma`. Each succeeds at least 95 times in 100, so all fail about once in 1e8.
_MARGIN = 1e-6  # keeps a Beta's sample off 0 and 1, where the logarithms are infinite


def clipped_to(env: Env) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lowest and highest actions that the env lets through: flat, and infinite where nothing clips."""
    space: Any = env.spec.action_space
    limit = np.inf if env.clip_actions is None else env.clip_actions
    return space.low.ravel().clip(min=-limit), space.high.ravel().clip(max=limit)


def find_action_range(env: Env, chosen: Any = None) -> Any:
    """Returns the bounds of a squashed Gaussian: those that the user has `chosen`, or else the env's."""
    if chosen is not None and str(chosen) != JOINT_LIMITS:
        return chosen
    space = env.spec.action_space
    if not isinstance(space, Box):
        raise UsageError("A squashed Gaussian needs continuous actions. Use an algorithm that takes discrete ones.")
    low, high = clipped_to(env)
    reach = env.action_reach()
    is_wide = np.maximum(-low, high) > _WIDEST_CLIP
    # A wide clip only guards the simulator. rsl_rl's wrappers write it into the space of a task that has joints.
    is_declared = np.isfinite(space.high - space.low).ravel() & (~is_wide | (reach is None))
    if chosen == JOINT_LIMITS:
        widest = np.inf if reach is None else reach
    else:
        widest = np.where(is_declared | (not env.is_simulator), np.inf, _SIMULATORS_BOUND)
    if (is_wide & ~is_declared & np.isinf(widest)).any():
        nor = ", and none follow from its joints' limits" if chosen else ""
        raise UsageError(
            f"The task's actions have no bounds within ±{_WIDEST_CLIP}{nor}. Give them with "
            "policy.action_range=[lowest,highest], each a number or a list with one for each action."
        )
    return [np.maximum(low, -widest).tolist(), np.minimum(high, widest).tolist()]


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _sample_gamma(shape: Tensor, noise: Tensor) -> Tensor:
    """Samples Gamma(shape) for shapes of 1 and more, from normal `noise`.

    It is Marsaglia and Tsang's rejection sampling, with a fixed number of tries so that a graph can hold it.
    """
    x, acceptance_noise = noise.unflatten(-1, (2, _TRIES, -1)).unbind(-3)
    d = shape.unsqueeze(-2) - 1 / 3
    v = (1 + x / (9 * d).sqrt()).pow(3).clamp(min=1e-30)
    log_uniform = (0.5 * torch.erfc(acceptance_noise / math.sqrt(2))).log()  # The normal CDF makes it uniform.
    accepted = log_uniform < x.square() / 2 + d * (1 - v + v.log())
    # argmax picks the first accepted try.
    return (d * v).gather(-2, accepted.float().argmax(-2, keepdim=True)).squeeze(-2)


class Beta(nn.Module):
    """A Beta distribution, whose actions never leave their range.

    `params` is alpha and then beta, each before `softplus + 1`.
    """

    def __init__(self, shape: tuple[int, ...], action_range: Sequence[float]) -> None:
        super().__init__()
        self.shape = shape
        self.width = 2 * math.prod(shape)
        self.size = 2 * _TRIES * self.width  # a proposal and an acceptance draw for each try of each Gamma sample
        self.low = float(action_range[0])
        self.scale = float(action_range[1] - action_range[0])
        check_number("the width of action_range", self.scale, 0.0, 1e30, above=True)

    def initialise(self, last_layer: nn.Linear) -> None:
        with torch.no_grad():
            last_layer.weight[self.width // 2 :] = 0.0
            last_layer.bias[self.width // 2 :] = 0.0

    def describe(self) -> str:
        return f"Beta {list(self.shape)} on [{self.low:g}, {self.low + self.scale:g}]"

    def keep_in_range(self) -> None:
        pass

    def shared_std(self) -> None:
        return None

    def _split(self, params: Tensor) -> tuple[Tensor, ...]:
        return (nn.functional.softplus(params) + 1).chunk(2, -1)

    def _action(self, a: Tensor, b: Tensor) -> Tensor:
        return (self.low + self.scale * a / (a + b)).reshape(a.shape[:-1] + self.shape)

    def mode(self, params: Tensor) -> Tensor:
        """Returns the mean, as in rsl_rl."""
        return self._action(*self._split(params))

    def std(self, params: Tensor) -> Tensor:
        a, b = self._split(params)
        return self.scale * (a * b / (a + b + 1)).sqrt() / (a + b)

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        noise.normal_(generator=generator)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        # X / (X + Y) is Beta(a, b), for X from Gamma(a) and Y from Gamma(b).
        return self._action(*_sample_gamma(nn.functional.softplus(params) + 1, noise).chunk(2, -1))

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        a, b = self._split(params)
        x = ((action.flatten(-len(self.shape)) - self.low) / self.scale).clamp(_MARGIN, 1 - _MARGIN)
        return ((a - 1) * x.log() + (b - 1) * (-x).log1p() - _log_beta(a, b) - math.log(self.scale)).sum(-1)

    def entropy(self, params: Tensor) -> Tensor:
        """Returns the entropy on [0, 1], as in rsl_rl. The range would only add a constant."""
        a, b = self._split(params)
        entropy = _log_beta(a, b) - (a - 1) * a.digamma() - (b - 1) * b.digamma() + (a + b - 2) * (a + b).digamma()
        return entropy.sum(-1)

    def kl(self, old_params: Tensor, old_shared_std: Tensor | None, params: Tensor) -> Tensor:
        a0, b0 = self._split(old_params)
        a, b = self._split(params)
        shift = (a0 - a) * a0.digamma() + (b0 - b) * b0.digamma() + (a + b - a0 - b0) * (a0 + b0).digamma()
        return (_log_beta(a, b) - _log_beta(a0, b0) + shift).sum(-1)


def centre_and_half_width(action_range: Any, actions: int) -> tuple[Tensor, Tensor]:
    """Checks `action_range`, and returns its centre and half of its width, each [actions]."""
    try:
        low, high = (torch.tensor(x, dtype=torch.float32).flatten().expand(actions) for x in action_range)
    except (TypeError, ValueError, RuntimeError):
        low = high = torch.zeros(1)
    if not ((low < high) & (high - low).isfinite()).all():
        raise UsageError(
            f"action_range={action_range!r} is not valid. Set it to [lowest, highest], each a finite number or a "
            f"list of {actions}."
        )
    return (high + low) / 2, (high - low) / 2


def _describe_bound(bound: Tensor) -> str:
    if bound.std(correction=0) == 0:  # One number stands for all actions.
        bound = bound[:1]
    return ", ".join(f"{x:.3g}" for x in bound)


class StretchedGaussian(Gaussian):
    """rl_games' actions: a Gaussian in units in which the action range is [-1, 1].

    The deviation, the entropy and the log-probability are in those units. Only the action is stretched.
    """

    range_offset: Tensor
    range_scale: Tensor

    def __init__(self, action_range: Any, shape: tuple[int, ...], *noise: Any) -> None:
        super().__init__(shape, *noise)
        centre, half_width = centre_and_half_width(action_range, math.prod(shape))
        self.register_buffer("range_offset", centre.reshape(shape))
        self.register_buffer("range_scale", half_width.reshape(shape))

    def describe(self) -> str:
        return f"{super().describe()}, stretched to the action range"

    def unstretched(self, params: Tensor) -> Tensor:
        """Returns the mean in the units in which the range is [-1, 1]."""
        return super().mode(params)

    def mode(self, params: Tensor) -> Tensor:
        return self.range_offset + self.range_scale * super().mode(params)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        return self.range_offset + self.range_scale * super().sample(params, noise)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        return super().log_prob(params, (action - self.range_offset) / self.range_scale)


class SquashedGaussian(nn.Module):
    """A Gaussian that tanh squashes into the range.

    `params` is the mean, then the raw log deviation. `noise` has a normal draw for each action, a uniform one for
    each (see `acts_at_random`), and the number of further steps for which the env keeps the normal draws.
    """

    range_offset: Tensor
    range_scale: Tensor
    acts_at_random: Tensor  # With it, `sample` is uniform over the range, as for a warm-up.
    hold_cdf: Tensor | None  # the CDF of the number of steps for which an env keeps its noise. SAC sets it.
    holds_noise = True  # The noise can outlast a step, so the collector's state includes it.

    def __init__(
        self, shape: tuple[int, ...], action_range: Any, init_std: float | None, std_range: Sequence[float]
    ) -> None:
        super().__init__()
        self.shape = shape
        self.actions = math.prod(shape)
        self.init_std = init_std
        self.width = 2 * self.actions
        self.size = 2 * self.actions + 1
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
            position = 2 * (math.log(self.init_std) - self.log_low) / (self.log_high - self.log_low) - 1
            with torch.no_grad():
                last_layer.weight[self.actions :] = 0.0
                last_layer.bias[self.actions :] = math.atanh(min(max(position, -0.99), 0.99))

    def describe(self) -> str:
        low, high = map(_describe_bound, self.bounds())
        return f"squashed Gaussian {list(self.shape)} from [{low}] to [{high}]"

    def keep_in_range(self) -> None:
        pass

    def shared_std(self) -> None:
        return None

    def _split(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean, and the log deviation, which tanh keeps within `std_range`."""
        mean, raw = params.chunk(2, -1)
        half = (self.log_high - self.log_low) / 2
        return mean, raw.tanh() * half + (self.log_low + half)

    def std(self, params: Tensor) -> Tensor:
        return self._split(params)[1].exp()

    def from_unit(self, unit: Tensor) -> Tensor:
        """Maps flat actions in [-1, 1] to the env's range and shape."""
        return torch.addcmul(self.range_offset, self.range_scale, unit).reshape(unit.shape[:-1] + self.shape)

    def to_unit(self, action: Tensor) -> Tensor:
        """Maps the env's actions to flat ones in [-1, 1]."""
        return (action.flatten(-len(self.shape)) - self.range_offset) / self.range_scale

    def mode(self, params: Tensor) -> Tensor:
        return self.from_unit(params[..., : self.actions].tanh())

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        """Draws new noise in place. With `hold_cdf`, an env keeps its normal noise until its steps run out."""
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
        mean, log_std = self._split(params)
        normal, uniform, _ = noise.split([self.actions, self.actions, 1], -1)
        return self.from_unit(torch.where(self.acts_at_random, uniform, (mean + log_std.exp() * normal).tanh()))

    def rsample(self, params: Tensor, normal: Tensor) -> tuple[Tensor, Tensor]:
        """Returns an action in [-1, 1] and its log-probability there, whatever the range. Both pass gradients."""
        mean, log_std = self._split(params)
        unsquashed = torch.addcmul(mean, log_std.exp(), normal)
        return unsquashed.tanh(), self._log_prob(normal, log_std, unsquashed)

    def _log_prob(self, normal: Tensor, log_std: Tensor, unsquashed: Tensor) -> Tensor:
        # The Gaussian's density, less log(1 - tanh(u)^2) in its stable form 2 * (log 2 - u - softplus(-2u)).
        terms = 2 * (unsquashed + F.softplus(-2 * unsquashed)) - log_std - 0.5 * normal.square()
        return terms.sum(-1) - self.actions * (HALF_LOG_TWO_PI + 2 * math.log(2))

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        mean, log_std = self._split(params)
        unsquashed = self.to_unit(action).clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self._log_prob((unsquashed - mean) / log_std.exp(), log_std, unsquashed) - self.range_scale.log().sum()

    def entropy(self, params: Tensor) -> Tensor:
        """Returns the entropy before squashing, as in rsl_rl."""
        return self._split(params)[1].sum(-1) + self.actions * (0.5 + HALF_LOG_TWO_PI)

    def kl(self, old_params: Tensor, old_shared_std: Tensor | None, params: Tensor) -> Tensor:
        old_mean, old_log_std = self._split(old_params)
        mean, log_std = self._split(params)
        shift = (old_mean - mean) / log_std.exp()
        log_ratio = 2 * (old_log_std - log_std)
        return 0.5 * (shift.square() + log_ratio.exp() - 1 - log_ratio).sum(-1)
