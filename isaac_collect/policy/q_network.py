"""Critics of an observation and an action, whose output is a distribution over returns, or one number."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from isaac_collect.policy.network import BuiltinNetwork, Network, NetworkConfig
from isaac_collect.policy.reading import Reading
from isaac_collect.policy.residual import ResidualMLP
from isaac_collect.tensors import Leaves


def output_for(network: Network, obs: Leaves, action: Tensor | None = None, rows: slice | None = None) -> Tensor:
    """With `rows`, the output for those. A batch norm then takes its statistics from all of the rows."""
    if rows is not None and not isinstance(getattr(network, "mlp", None), ResidualMLP):
        return output_for(network, {key: x[rows] for key, x in obs.items()}, None if action is None else action[rows])
    if not isinstance(network, BuiltinNetwork) or (action is None and rows is None):
        return network(obs, {})[0].float()
    x = network.encode(obs)[0]
    x = x if action is None else torch.cat([x, action], -1)
    return (network.mlp(x) if rows is None else network.mlp(x, rows)).float()


class QNetwork(BuiltinNetwork):
    def __init__(self, reading: Reading, config: NetworkConfig, actions: int, outputs: int) -> None:
        Network.__init__(self, reading, config.normalize_obs, None, config.normalizer)
        self.config, self.output_dim = config, outputs
        self._add_mlp(self._add_core(self._add_cnns()) + actions)


class CategoricalValue(nn.Module):
    """A critic's outputs are the logits of evenly spaced returns."""

    bins: Tensor

    def __init__(self, num_bins: int, value_range: Sequence[float]) -> None:
        super().__init__()
        (self.low, self.high), self.width = value_range, num_bins
        self.register_buffer("bins", torch.linspace(self.low, self.high, num_bins), persistent=False)

    def mean(self, output: Tensor) -> Tensor:
        return (output.softmax(-1) * self.bins).sum(-1)

    def target(self, next_output: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """Each bin moves to `reward + discount * bin`, and its probability is shared by the two bins around that."""
        moved = torch.addcmul(reward[:, None], discount[:, None], self.bins).clamp_(self.low, self.high)
        place = (moved - self.low) / ((self.high - self.low) / (self.width - 1))
        lower = place.long().clamp_(0, self.width - 2)  # also where it is NaN
        probability = next_output.softmax(-1)
        upper_share = probability * (place - lower)
        target = torch.zeros_like(probability).scatter_add_(1, lower, probability - upper_share)
        return target.scatter_add_(1, lower + 1, upper_share)

    def error(self, output: Tensor, target: Tensor) -> Tensor:
        return -(target * output.log_softmax(-1)).sum(-1)


class ScalarValue(nn.Module):
    width = 1

    def mean(self, output: Tensor) -> Tensor:
        return output.squeeze(-1)

    def target(self, next_output: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        return reward + discount * next_output.squeeze(-1)

    def error(self, output: Tensor, target: Tensor) -> Tensor:
        return (output.squeeze(-1) - target).square()
