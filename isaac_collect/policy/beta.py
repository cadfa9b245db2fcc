"""The Beta distribution, whose actions never leave their range."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from isaac_collect.errors import check_number

_TRIES = 6  # Each succeeds at least 95 times in 100, so all fail about once in 1e8.
_MARGIN = 1e-6


def _log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _gamma(shape: Tensor, noise: Tensor) -> Tensor:
    """Marsaglia and Tsang's rejection sampling for shapes of 1 and more, with a fixed number of tries for graphs."""
    x, for_the_test = noise.unflatten(-1, (2, _TRIES, -1)).unbind(-3)
    d = shape.unsqueeze(-2) - 1 / 3
    v = (1 + x / (9 * d).sqrt()).pow(3).clamp(min=1e-30)
    log_uniform = (0.5 * torch.erfc(for_the_test / math.sqrt(2))).log()
    accepted = log_uniform < x.square() / 2 + d * (1 - v + v.log())
    return (d * v).gather(-2, accepted.float().argmax(-2, keepdim=True)).squeeze(-2)


class Beta(nn.Module):
    """`params` is alpha and then beta, each before `softplus + 1`."""

    def __init__(self, shape: tuple[int, ...], action_range: Sequence[float]) -> None:
        super().__init__()
        self.shape, self.width = shape, 2 * math.prod(shape)
        self.size = 2 * _TRIES * self.width
        self.low, self.scale = float(action_range[0]), float(action_range[1] - action_range[0])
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
        """The mean, as in rsl_rl."""
        return self._action(*self._split(params))

    def std(self, params: Tensor) -> Tensor:
        a, b = self._split(params)
        return self.scale * (a * b / (a + b + 1)).sqrt() / (a + b)

    def fill_noise(self, noise: Tensor, generator: torch.Generator) -> None:
        noise.normal_(generator=generator)

    def sample(self, params: Tensor, noise: Tensor) -> Tensor:
        return self._action(*_gamma(nn.functional.softplus(params) + 1, noise).chunk(2, -1))

    def log_prob(self, params: Tensor, action: Tensor) -> Tensor:
        a, b = self._split(params)
        x = ((action.flatten(-len(self.shape)) - self.low) / self.scale).clamp(_MARGIN, 1 - _MARGIN)
        return ((a - 1) * x.log() + (b - 1) * (-x).log1p() - _log_beta(a, b) - math.log(self.scale)).sum(-1)

    def entropy(self, params: Tensor) -> Tensor:
        """On [0, 1], as in rsl_rl. The range would only add a constant."""
        a, b = self._split(params)
        return (_log_beta(a, b) - (a - 1) * a.digamma() - (b - 1) * b.digamma() + (a + b - 2) * (a + b).digamma()).sum(
            -1
        )

    def kl(self, old_params: Tensor, old_shared_std: Tensor | None, params: Tensor) -> Tensor:
        (a0, b0), (a, b) = self._split(old_params), self._split(params)
        shift = (a0 - a) * a0.digamma() + (b0 - b) * b0.digamma() + (a + b - a0 - b0) * (a0 + b0).digamma()
        return (_log_beta(a, b) - _log_beta(a0, b0) + shift).sum(-1)
