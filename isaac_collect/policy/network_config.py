"""The settings of one network, and the layers that they describe."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from torch import nn

from isaac_collect.policy.distributions import Distribution
from isaac_collect.policy.inputs import CNNConfig
from isaac_collect.policy.layers import ACTIVATIONS, FORMULAS, ResidualMLP, hidden_layers, mlp
from isaac_collect.policy.rnn.cells import CELLS
from isaac_collect.policy.rnn.recurrent import Recurrent
from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_flag, check_number, check_widths


class Layers(NamedTuple):
    """The ready-made layers of a network that shares them with another one."""

    cnns: nn.ModuleList
    stem: nn.Module | None  # the MLP in front of the RNN, with `rnn_after_mlp`
    rnn: Recurrent | None
    mlp: nn.Module


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The architecture of an actor or a critic. `ActorCritic` explains each setting."""

    hidden_dims: Sequence[int]
    activation: str
    rnn: str | None
    rnn_hidden_dim: int
    rnn_num_layers: int
    normalize_obs: bool
    cnn: dict[str, Any] | None
    residual: bool = False
    normalizer: str = "rsl_rl"
    clip_obs: float | None = None
    rnn_layer_norm: bool = False
    rnn_after_mlp: bool = False

    def __post_init__(self) -> None:
        check_widths("hidden_dims", self.hidden_dims)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("rnn", self.rnn, (None, *CELLS))
        check_count("rnn_hidden_dim", self.rnn_hidden_dim)
        check_count("rnn_num_layers", self.rnn_num_layers)
        for name in ("normalize_obs", "residual", "rnn_layer_norm", "rnn_after_mlp"):
            check_flag(name, getattr(self, name))
        check_choice("normalizer", self.normalizer, FORMULAS)
        if self.clip_obs is not None:
            check_number("clip_obs", self.clip_obs, above=True)
        if self.residual and self.rnn and (self.rnn_layer_norm or self.rnn_after_mlp):
            raise UsageError("rnn_layer_norm and rnn_after_mlp need the plain MLP. Drop them, or drop residual.")
        for name in self.cnn or {}:
            check_choice("cnn setting", name, (f.name for f in fields(CNNConfig)))

    def builtin_only_settings(self) -> list[str]:
        """Returns the names of the settings in use that only the built-in layers support."""
        names = "normalizer", "clip_obs", "rnn_layer_norm", "rnn_after_mlp"
        return [name for name in names if getattr(self, name) != getattr(NetworkConfig, name)]

    def cnn_config(self) -> CNNConfig:
        return CNNConfig(**self.cnn or {})

    def build_rnn(self, width: int) -> tuple[nn.Module | None, Recurrent | None, int]:
        """Returns the stem and the recurrent layers for an input of `width`, and the width of their output."""
        if not self.rnn:
            return None, None, width
        stem = None
        if self.rnn_after_mlp and self.hidden_dims:
            stem = nn.Sequential(*hidden_layers(width, self.hidden_dims, self.activation))
            width = self.hidden_dims[-1]
        return stem, Recurrent(self.rnn, width, self.rnn_hidden_dim, self.rnn_num_layers), self.rnn_hidden_dim

    def build_mlp(self, width: int, output_dim: int, distribution: Distribution | None) -> nn.Module:
        """Returns the layers that follow the RNN. An actor's `distribution` initialises the last one."""
        hidden_dims = self.hidden_dims
        if self.rnn and self.rnn_after_mlp:  # The stem has the hidden layers.
            hidden_dims = ()
        layers: Any
        if self.residual:
            layers = ResidualMLP(width, hidden_dims, output_dim)
        else:
            layers = mlp(width, hidden_dims, output_dim, self.activation)
        if self.rnn and self.rnn_layer_norm:
            layers = nn.Sequential(nn.LayerNorm(width), *layers)
        if distribution is not None:
            linear_layers = [layer for layer in layers.modules() if isinstance(layer, nn.Linear)]
            distribution.initialise(linear_layers[-1])
        return layers

    def describe_rnn(self) -> list[str]:
        """Returns the recurrent stages of a network's description, which are none for an MLP."""
        if not self.rnn:
            return []
        stages = [f"{self.rnn.upper()} {[self.rnn_hidden_dim] * self.rnn_num_layers}"]
        if self.rnn_layer_norm:
            stages.append("LayerNorm")
        return stages

    def describe_mlp(self) -> str:
        style = "residual blocks" if self.residual else self.activation
        return f"MLP {list(self.hidden_dims)} ({style})"
