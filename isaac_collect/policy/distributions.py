"""Action distributions as plain maths on a network's output, `params` [..., width].

They make no host reads, and `sample` takes its noise as an argument, so they can run inside a CUDA graph.
"""

import math
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from isaac_collect.utils.tensors import masked_mean, squared_error

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(Protocol):
    """The members that an action distribution needs. It is also a module.

    `width` is the size of `params`, and `size` that of the noise for one sample.
    """

    width: int
    size: int

    def mode(self, params: Tensor) -> Tensor:
        """Returns the deterministic action."""

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        """Draws the noise [n, size] for `sample`, in place."""

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        """Returns the action that this noise gives."""

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        """Returns the log-probability, summed over the entries of an action."""

    def entropy(self, params: Tensor) -> Tensor:
        """Returns the entropy, in a shape that broadcasts to the leading dimensions of `params`."""

    def kl(self, old_params: Tensor, old_shared_std: Tensor | None, params: Tensor) -> Tensor:
        """Returns KL(old || new). `old_shared_std` is what `shared_std` gave when the old policy acted."""

    def std(self, params: Tensor) -> Tensor | None:
        """Returns the standard deviation of each action, for the log."""

    def shared_std(self) -> Tensor | None:
        """Returns the standard deviation, if all states share one. The batch then stores it once per env."""

    def initialise(self, last_layer: nn.Linear) -> None:
        """Sets the starting weights of the layer that outputs `params`, if they matter."""

    def keep_in_range(self) -> None:
        """Clamps any parameters to their bounds. It is called after each optimizer step."""

    def describe(self) -> str:
        """Returns a few words for the description of the network."""


def action_std_of(distribution: Distribution, params: Tensor, valid: Tensor) -> dict[str, Tensor]:
    """Returns the statistic `action_std` for the log, if the distribution has a deviation."""
    std = distribution.std(params)
    if std is None:
        return {}
    return {"action_std": masked_mean(std.mean(-1), valid)}


class _InwardGradClamp(torch.autograd.Function):
    """A clamp that, beyond its bounds, passes only gradients whose descent leads back inside."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: float, high: float) -> Tensor:
        clamped = x.clamp(low, high)
        ctx.save_for_backward(x - clamped)
        return clamped

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.where(gradient * ctx.saved_tensors[0] >= 0, gradient, 0.0), None, None


class _StraightThroughClamp(torch.autograd.Function):
    """A clamp that lets every gradient through. torch's own stops it at the bounds, from 2.14 on."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


class Gaussian(nn.Module):
    """A diagonal Gaussian.

    `params` is the mean, followed by the standard deviation (or its log) if that depends on the state.
    """

    def __init__(
        self, shape: tuple[int, ...], init_std: float, log: bool, state_dependent: bool, std_range: tuple[float, float]
    ) -> None:
        super().__init__()
        self.shape = shape
        self.size = math.prod(shape)
        self.log = log
        self.width = self.size * (2 if state_dependent else 1)
        self.init_std = init_std
        to_raw = math.log if log else float
        self.initial = to_raw(init_std)  # "raw", like the bounds: the log of the deviation if `log` is set
        self.bounds = tuple(to_raw(bound) for bound in std_range)
        self.std_param = None if state_dependent else nn.Parameter(torch.full((self.size,), self.initial))

    def initialise(self, last_layer: nn.Linear) -> None:
        with torch.no_grad():
            if self.std_param is None:
                last_layer.weight[-self.size :] = 0.0
                last_layer.bias[-self.size :] = self.initial

    def describe(self) -> str:
        if self.std_param is None:
            source = "state-dependent"
        elif self.std_param.requires_grad:
            source = "learned"
        else:
            source = "fixed"
        quantity = "log std" if self.log else "std"
        return f"Gaussian {list(self.shape)}, {source} {quantity}"

    def shared_std(self) -> Tensor | None:
        return None if self.std_param is None else self._std(self.std_param)

    def std(self, params: Tensor) -> Tensor:
        return self._split(params)[1]

    def keep_in_range(self) -> None:
        """Clamps the parameter, which would otherwise drift beyond its bounds and take as long to come back."""
        if self.std_param is not None:
            self.std_param.clamp_(*self.bounds)

    def _std(self, raw: Tensor) -> Tensor:
        if not raw.requires_grad:
            raw = raw.clamp(*self.bounds)
        elif self.std_param is None:
            raw = _InwardGradClamp.apply(raw, *self.bounds)
        else:
            raw = _StraightThroughClamp.apply(raw, *self.bounds)
        return raw.exp() if self.log else raw

    def _split(self, params: Tensor, shared_std: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the mean and the standard deviation."""
        if self.std_param is None:
            return params[..., : self.size], self._std(params[..., self.size :])
        if shared_std is None:
            shared_std = self._std(self.std_param)
        return params, shared_std

    def mode(self, params: Tensor) -> Tensor:
        return params[..., : self.size].reshape(params.shape[:-1] + self.shape)

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        noise.normal_(generator=generator)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        mean, std = self._split(params)
        action = torch.addcmul(mean, std, noise)
        if len(self.shape) == 1:
            return action
        return action.reshape(params.shape[:-1] + self.shape)

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        mean, std = self._split(params)
        distance = (squared_error(mean, action.reshape(mean.shape)) * std.pow(-2)).sum(-1)
        return torch.sub(-self.size * HALF_LOG_TWO_PI - std.log().sum(-1), distance, alpha=0.5)

    def entropy(self, params: Tensor) -> Tensor:
        return self._split(params)[1].log().sum(-1) + self.size * (0.5 + HALF_LOG_TWO_PI)

    def kl(self, old_params: Tensor, old_shared_std: Tensor | None, params: Tensor) -> Tensor:
        old_mean, old_std = self._split(old_params, old_shared_std)
        mean, std = self._split(params)
        ratio = (old_std / std).square()
        shift = (old_mean - mean) / std
        return 0.5 * torch.addcmul(ratio - 1 - ratio.log(), shift, shift).sum(-1)


class Categorical(nn.Module):
    """One categorical distribution for each entry of a discrete action. `params` is their logits, in a row."""

    start: Tensor  # each entry's lowest choice, as in Gymnasium's spaces

    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        super().__init__()
        self.shape = tuple(space.shape or ())
        self.counts: list[int] = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
        self.size = self.width = sum(self.counts)
        self.register_buffer("start", torch.tensor(np.ravel(space.start).tolist()), persistent=False)

    def initialise(self, last_layer: nn.Linear) -> None:
        pass

    def describe(self) -> str:
        return f"choices {self.counts}"

    def keep_in_range(self) -> None:
        pass

    def shared_std(self) -> None:
        return None

    def std(self, params: Tensor) -> None:
        return None

    def _log_probs(self, params: Tensor) -> list[Tensor]:
        return [logits.log_softmax(-1) for logits in params.split(self.counts, -1)]

    def mode(self, params: Tensor) -> Tensor:
        choices = torch.stack([logits.argmax(-1) for logits in params.split(self.counts, -1)], -1)
        return (choices + self.start).reshape(params.shape[:-1] + self.shape)

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        noise.uniform_(generator=generator)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        return self.mode(params - (-noise.clamp(min=1e-20).log()).log())  # the Gumbel-max trick

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        choices = (action.reshape(*params.shape[:-1], -1) - self.start).split(1, -1)
        return torch.cat([p.gather(-1, choice) for p, choice in zip(self._log_probs(params), choices)], -1).sum(-1)

    def entropy(self, params: Tensor) -> Tensor:
        log_p = torch.cat(self._log_probs(params), -1)
        return -(log_p.exp() * log_p).sum(-1)

    def kl(self, old_params: Tensor, old_shared_std: Tensor | None, params: Tensor) -> Tensor:
        old = torch.cat(self._log_probs(old_params), -1)
        new = torch.cat(self._log_probs(params), -1)
        return (old.exp() * (old - new)).sum(-1)
