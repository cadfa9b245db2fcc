"""A state estimator: a network in front of the actor, which predicts privileged observations.

It has an optimizer of its own, so the algorithm's loss does not move it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from isaac_collect.envs.spec import EnvSpec
from isaac_collect.policy.layers import Normalizer, mlp
from isaac_collect.policy.network import Network, StockNetwork
from isaac_collect.policy.rnn.cells import CELLS
from isaac_collect.policy.rnn.recurrent import Recurrent, unroll_together
from isaac_collect.policy.rnn.scan import StepwiseLoop
from isaac_collect.policy.user_modules import Extras
from isaac_collect.utils.errors import UsageError, check_widths, unknown
from isaac_collect.utils.settings import Config, count, defaults_of, number, one_of, setting
from isaac_collect.utils.tensors import Key, Leaves, below, dotted, select

_ESTIMATE = ("", "estimate")  # the estimate's key among the observations. No group is called "".
_USUAL_HISTORY = 5


@dataclass(frozen=True, kw_only=True)
class EstimatorConfig(Config):
    """The `estimator.*` settings."""

    target: str | list[str] | None = setting(
        None, "The observation group or `<group>.<term>` to predict, or a list of those. It switches this on."
    )
    history: int | None = setting(
        None, "How many of the actor's last observations it reads. By default 5, or 1 with `rnn`.", check=count()
    )
    rnn: str | None = setting(None, "`lstm` or `gru` gives it a memory.", check=one_of(CELLS))
    rnn_hidden_dim: int = setting(64, "The width of that memory.", check=count())
    hidden_dims: list[int] = setting(lambda: [128, 64], "The widths of its MLP.", check=check_widths)
    learning_rate: float = setting(1e-3, "Of its own Adam. Epochs and minibatches are the algorithm's.", check=number())

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target is None and vars(self) != defaults_of(EstimatorConfig):
            raise UsageError("The estimator has nothing to predict. Add estimator.target=<an observation group>.")


class Target(NamedTuple):
    """One term that an estimator predicts: `width` numbers of the flattened observation `key`, from `start` on."""

    name: str
    key: Key
    start: int
    width: int


def _targets_named(spec: EnvSpec, names: str | list[str] | None) -> list[Target]:
    """Returns the terms that these groups or terms hold, in order and each once."""
    known = []
    for key, field in spec.obs.items():
        start = 0
        for term, width in field.terms or [("", torch.Size(field.shape).numel())]:
            known.append(Target(dotted((*key, term) if term else key), key, start, width))
            start += width
    targets = []
    for name in (names or [""]) if isinstance(names, list) else [names]:
        found = [target for target in known if f"{target.name}.".startswith(f"{name}.")]
        if not found:
            choices = dict.fromkeys([*spec.groups, *(target.name for target in known)])
            raise unknown("observation group or term in estimator.target:", name, choices)
        targets += found
    return list(dict.fromkeys(targets))


class StateEstimator(nn.Module):
    """Maps the actor's normalised inputs to the target, which it predicts as normalised by `normalizer`."""

    def __init__(self, config: EstimatorConfig, spec: EnvSpec, input_dim: int, activation: str) -> None:
        super().__init__()
        self.config = config
        self.targets = _targets_named(spec, config.target)
        self.keys = list(dict.fromkeys(target.key for target in self.targets))
        self.width = sum(target.width for target in self.targets)
        self.history = config.history or (1 if config.rnn else _USUAL_HISTORY)
        self.input_dim = input_dim
        features = self.history * input_dim
        self.rnn: Recurrent | None = None
        if config.rnn:
            self.rnn = Recurrent(config.rnn, features, config.rnn_hidden_dim, 1)
            features = config.rnn_hidden_dim
        self.mlp = mlp(features, config.hidden_dims, self.width, activation)
        self.normalizer = Normalizer(self.width)

    def in_target_units(self, estimate: Tensor) -> Tensor:
        return self.normalizer.mean + estimate * self.normalizer.spread()

    def fresh_memory(self, n: int) -> Leaves:
        memory = {} if self.rnn is None else self.rnn.fresh_memory(n)
        if self.history > 1:
            memory["history",] = self.normalizer.mean.new_zeros(n, self.history - 1, self.input_dim)
        return memory

    def forward(self, x: Tensor, memory: Leaves) -> tuple[Tensor, Leaves]:
        """Returns the estimate [B, width] for one step, and the new memory."""
        new: Leaves = {}
        if self.history > 1:
            window = torch.cat([memory["history",], x.unsqueeze(1)], 1)
            new["history",] = window[:, 1:]
            x = window.flatten(1)
        if self.rnn is not None:
            x, state = self.rnn(x, memory)
            new = state | new
        return self.mlp(x), new

    def unroll(self, x: Tensor, memory: Leaves, is_init: Tensor) -> tuple[Tensor, Leaves]:
        """Returns all steps' estimates [T, B, width], and the last memory. With no history or RNN, x may be [B, D]."""
        new: Leaves = {}
        if self.history > 1:
            windows = self._windows(x, memory["history",], is_init)
            new["history",] = windows[-1, :, 1:]
            x = windows.flatten(2)
        if self.rnn is not None:
            [x], [state] = unroll_together([self.rnn], [x], [memory], is_init, StepwiseLoop(), last_memory=True)
            new = state | new
        return self.mlp(x.flatten(0, -2)).unflatten(0, x.shape[:-1]).float(), new

    def _windows(self, x: Tensor, earlier: Tensor, is_init: Tensor) -> Tensor:
        """Returns each step's history [T, B, history, input_dim], with zeros before an episode's start."""
        steps = torch.cat([earlier.transpose(0, 1), x]).unfold(0, self.history, 1).transpose(2, 3)
        episode = is_init.cumsum(0)  # 0 is the episode that `earlier` is from
        episodes = nn.functional.pad(episode, (0, 0, self.history - 1, 0)).unfold(0, self.history, 1)
        return select(episodes == episode.unsqueeze(-1), steps, 0.0)


class EstimatingActor(StockNetwork):
    """An actor that reads the estimate beside its observations. The actor's gradient does not reach the estimator."""

    def __init__(self, plain: Network, spec: EnvSpec, config: EstimatorConfig) -> None:
        if type(plain) is not StockNetwork or plain.has_user_code or not plain.vector_keys:
            raise UsageError("An estimator needs an actor of our own layers that reads numbers. Drop one of the two.")
        estimator = StateEstimator(config, spec, plain.vector_dim, plain.config.activation)
        if set(estimator.keys) <= set(plain.inputs):
            raise UsageError(f"The actor reads {config.target!r} already. Name a group that it lacks.")
        super().__init__(plain.input_spec, plain.config, plain.distribution, extra_features=estimator.width)
        self.estimator = estimator
        self.recurrent |= bool(estimator.fresh_memory(1))

    def fresh_memory(self, n: int) -> Leaves:
        return super().fresh_memory(n) | _nested_in_actor(self.estimator.fresh_memory(n))

    def run(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Extras]:
        inputs = self.normalized(obs)
        estimate, estimator_memory = self.estimator(inputs, below(memory, "estimator"))
        if not inputs.requires_grad:  # The smoothness loss differentiates by the observation, through the estimate.
            estimate = estimate.detach()
        output, actor_memory, extras = super().run(obs | {_ESTIMATE: estimate}, memory)
        return output, actor_memory | _nested_in_actor(estimator_memory), extras

    def prediction(self, obs: Leaves, memory: Leaves) -> Tensor:
        """Returns one step's estimate [B, width] in the target's own units."""
        estimate, _ = self.estimator(self.normalized(obs), below(memory, "estimator"))
        return self.estimator.in_target_units(estimate)

    def estimates(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Tensor, Leaves]:
        return self.estimator.unroll(self.normalized(obs), below(memory, "estimator"), is_init)

    @torch.no_grad()
    def before_layers(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Leaves, Leaves]:
        estimate, last = self.estimates(obs, memory, is_init)
        return obs | {_ESTIMATE: estimate}, _nested_in_actor(last)

    def features(self, obs: Leaves) -> list[Tensor]:
        return [*super().features(obs), obs[_ESTIMATE]]

    def _stages(self) -> list[str]:
        return [f"with an estimate of {self.estimator.config.target}", *super()._stages()]


def _nested_in_actor(memory: Leaves) -> Leaves:
    """Returns the estimator's memory under the keys that it has within the actor's."""
    return {("estimator", *key): x for key, x in memory.items()}
