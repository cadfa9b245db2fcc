"""A state estimator: a network in front of the actor, which learns a privileged group with an optimizer of its own."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.batch import source_of
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.guards import is_sound
from isaac_collect.learn.learner import Driven, Learner
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import keys_named
from isaac_collect.policy.layers import Normalizer, mlp
from isaac_collect.policy.network import Network, StockNetwork
from isaac_collect.policy.rnn.cells import CELLS
from isaac_collect.policy.rnn.recurrent import Recurrent, unroll_together
from isaac_collect.policy.rnn.scan import StepwiseLoop
from isaac_collect.policy.user_modules import Extras
from isaac_collect.utils.errors import UsageError, check_widths, unknown
from isaac_collect.utils.settings import Config, Kind, count, defaults_of, number, one_of, setting
from isaac_collect.utils.tensors import Leaves, below, flatten, select, squared_error

_ESTIMATE = ("", "estimate")  # among the observations. No group has that name.
_USUAL_HISTORY = 5


@dataclass(frozen=True, kw_only=True)
class EstimatorConfig(Config):
    target: str | None = setting(None, "The observation group to predict. It switches this on.", kind=Kind.TEXT)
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


class StateEstimator(nn.Module):
    """From the actor's normalised inputs to the target, in deviations from its running mean."""

    def __init__(self, config: EstimatorConfig, spec: EnvSpec, inputs: int, activation: str) -> None:
        super().__init__()
        self.config = config
        self.keys = keys_named(spec, [str(config.target)])
        if not self.keys:
            raise unknown("observation group in estimator.target:", config.target, spec.groups)
        self.width = sum(torch.Size(spec.obs[key].shape).numel() for key in self.keys)
        self.history = config.history or (1 if config.rnn else _USUAL_HISTORY)
        self.inputs = inputs
        features = self.history * inputs
        self.rnn = Recurrent(config.rnn, features, config.rnn_hidden_dim, 1) if config.rnn else None
        self.mlp = mlp(config.rnn_hidden_dim if config.rnn else features, config.hidden_dims, self.width, activation)
        self.normalizer = Normalizer(self.width)

    def learner_apart(self, driver: Learner, fake_batch: TensorDict) -> Driven:
        return Driven("estimator", EstimatorLearner(self, driver, fake_batch), driver)

    def fresh_memory(self, n: int) -> Leaves:
        memory = {} if self.rnn is None else self.rnn.fresh_memory(n)
        if self.history > 1:
            memory["history",] = self.normalizer.mean.new_zeros(n, self.history - 1, self.inputs)
        return memory

    def forward(self, x: Tensor, memory: Leaves) -> tuple[Tensor, Leaves]:
        """One step."""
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
        """All steps [T, B, ...] at once. Without memory, any rows will do."""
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
        """[T, B, history, inputs], with zeros for the steps before an episode's start."""
        steps = torch.cat([earlier.transpose(0, 1), x]).unfold(0, self.history, 1).transpose(2, 3)
        episode = is_init.cumsum(0)
        episodes = nn.functional.pad(episode, (0, 0, self.history - 1, 0)).unfold(0, self.history, 1)
        return select(episodes == episode.unsqueeze(-1), steps, 0.0)


class EstimatingActor(StockNetwork):
    """It reads the estimate beside its observations. No gradient of its own reaches the estimator."""

    def __init__(self, plain: Network, spec: EnvSpec, settings: Any) -> None:
        if type(plain) is not StockNetwork or plain.has_user_code or not plain.vector_keys:
            raise UsageError("An estimator needs an actor of our own layers that reads numbers. Drop one of the two.")
        config = EstimatorConfig.from_settings(settings)
        estimator = StateEstimator(config, spec, plain.vector_dim, plain.config.activation)
        if set(estimator.keys) <= set(plain.inputs):
            raise UsageError(f"The actor reads {config.target!r} already. Name a group that it lacks.")
        super().__init__(plain.input_spec, plain.config, plain.distribution, extra_features=estimator.width)
        self.estimator = estimator
        self.recurrent |= bool(estimator.fresh_memory(1))

    def fresh_memory(self, n: int) -> Leaves:
        return super().fresh_memory(n) | _as_the_actors(self.estimator.fresh_memory(n))

    def run(self, obs: Leaves, memory: Leaves) -> tuple[Tensor, Leaves, Extras]:
        inputs = self.normalized(obs)
        estimate, of_estimator = self.estimator(inputs, below(memory, "estimator"))
        if not inputs.requires_grad:  # A slope by the observation also passes through the estimate.
            estimate = estimate.detach()
        output, own, extras = super().run(obs | {_ESTIMATE: estimate}, memory)
        return output, own | _as_the_actors(of_estimator), extras

    def estimates(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Tensor, Leaves]:
        return self.estimator.unroll(self.normalized(obs), below(memory, "estimator"), is_init)

    @torch.no_grad()
    def before_layers(self, obs: Leaves, memory: Leaves, is_init: Tensor) -> tuple[Leaves, Leaves]:
        estimate, last = self.estimates(obs, memory, is_init)
        return obs | {_ESTIMATE: estimate}, _as_the_actors(last)

    def features(self, obs: Leaves) -> list[Tensor]:
        return [*super().features(obs), obs[_ESTIMATE]]

    def _stages(self) -> list[str]:
        return [f"with an estimate of {self.estimator.config.target}", *super()._stages()]


def _as_the_actors(memory: Leaves) -> Leaves:
    return {("estimator", *key): x for key, x in memory.items()}


class EstimatorLearner(Learner, stock=True):
    """It runs after the policy's own update, which so sees the estimates that acted."""

    advances_policy = False
    _left_out = ("critic", "auxiliary_critic")

    def __init__(self, estimator: StateEstimator, driver: Learner, fake_batch: TensorDict) -> None:
        super().__init__(
            driver.policy,
            fake_batch,
            driver.executor.mode,
            model=estimator,
            rnn_kernel="torch",
            learning_rate=estimator.config.learning_rate,
            num_learning_epochs=driver.config.num_learning_epochs,
            num_mini_batches=min(driver.config.num_mini_batches, len(fake_batch)),
        )
        source_of(fake_batch).guard(estimator.keys)

    def _target(self, steps: TensorDict) -> tuple[Tensor, Tensor]:
        """And where it is fit to learn from."""
        target = torch.cat([steps["obs"][key].reshape(*steps.shape, -1).float() for key in self.model.keys], -1)
        counts = steps["valid"] & is_sound(target)
        return select(counts, target, 0.0), counts

    def _learn(self, batch: TensorDict) -> None:
        self.model.normalizer.update(*self._target(batch["steps"]), self._world_size > 1)
        super()._learn(batch)

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        target, counts = self._target(batch["steps"])
        return {"valid": counts, "target": self.model.normalizer(target)}

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, Statistics]:
        actor: Any = self.policy.actor
        obs = flatten(minibatch.obs)
        if minibatch.recurrent:
            obs = {key: obs[key].transpose(0, 1) for key in actor.vector_keys}
            estimate, _ = actor.estimates(obs, below(flatten(minibatch.memory), "actor"), minibatch.is_init.T)
            estimate = estimate.transpose(0, 1)
        else:
            estimate, _ = actor.estimates(obs, {}, minibatch.is_init)
        loss = minibatch.mean(squared_error(estimate, minibatch.target).mean(-1))
        return loss, {"loss": loss}
