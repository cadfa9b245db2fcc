"""The running scale of a critic's targets, as rl_games and skrl keep it."""

import torch
from torch import Tensor, nn

from isaac_collect.tensors import mean_and_variance

_EPSILON, _LIMIT = 1e-5, 5.0


class ValueNormalizer(nn.Module):
    """The network's last layer works in standard deviations. All that leaves the network is in the reward's units."""

    moments: Tensor  # the count, the sum and the sum of squares
    mean: Tensor
    std: Tensor
    of_old_values: Tensor  # the mean and the deviation before the latest targets came in

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.tensor([1.0, 0.0, 1.0], dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("std", torch.ones(()))
        self.register_buffer("of_old_values", torch.tensor([0.0, 1.0]), persistent=False)

    def forward(self, output: Tensor, clamp: bool = False) -> Tensor:
        return torch.addcmul(self.mean, self.std, output.clamp(-_LIMIT, _LIMIT) if clamp else output)

    def update(self, of_values: Tensor, of_targets: Tensor) -> None:
        """Take in the moments of a rollout's values, and then those of its targets."""
        moments = self.moments + torch.stack([of_values, of_values + of_targets])
        moments = torch.where(moments.isfinite().all(), moments, self.moments)
        mean, variance = mean_and_variance(moments)
        std = (variance + _EPSILON).sqrt()
        self.of_old_values.copy_(torch.stack([mean[0], std[0]]))
        self.moments.copy_(moments[1])
        self.mean.copy_(mean[1])
        self.std.copy_(std[1])

    def restated(self, old_value: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Both within five deviations. An old value keeps its place in the scale, which the targets have just moved."""
        mean, std = self.of_old_values.unbind()
        return self((old_value - mean) / std, clamp=True), self((target - self.mean) / self.std, clamp=True)
