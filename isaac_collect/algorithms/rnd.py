"""Random network distillation: a reward for states on which a predictor still misses a fixed random network.

The reward is computed outside the graphs, once per rollout.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.batch import source_of
from isaac_collect.graphs.executor import compiled
from isaac_collect.guards import is_finite_and_not_outlier
from isaac_collect.learn.algorithm import config_class_of
from isaac_collect.learn.learner import Learner, LearnerConfig
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.policy.layers import ACTIVATIONS, Normalizer, mlp
from isaac_collect.utils.errors import UsageError, check_choice, check_number, check_widths
from isaac_collect.utils.rng import mix_seed, seeded
from isaac_collect.utils.settings import POSITIVE, count, number, one_of, setting
from isaac_collect.utils.tensors import finite, masked_mean, mean_and_variance, moments_of, select

# The keys that each mode of `weight_schedule` needs.
_SCHEDULES = {
    "constant": (),
    "step": ("final_step", "final_value"),
    "linear": ("initial_step", "final_step", "final_value"),
}
_GAMMA = 0.99  # discounts the return that normalises the reward. This and the next are rsl_rl's.
_SETTLED_COUNT = 10**8  # Past that many samples the statistics stay as they are.


def _check_widths(name: str, widths: Any) -> None:
    if isinstance(widths, list | tuple):
        widths = [1 if width == -1 else width for width in widths]  # -1 stands for the state's width.
    check_widths(name, widths)


def _check_schedule(name: str, schedule: Mapping[str, Any]) -> None:
    if not schedule:
        return
    check_choice(f"{name}.mode", schedule.get("mode"), _SCHEDULES)
    for key in schedule:
        check_choice(f"key of {name}", key, ("mode", *_SCHEDULES["linear"]))
    for key in _SCHEDULES[schedule["mode"]]:
        check_number(f"{name}.{key}", schedule.get(key))
    if schedule["mode"] == "linear":
        check_number(f"{name}.final_step", schedule["final_step"], schedule["initial_step"], above=True)


@dataclass(frozen=True, kw_only=True)
class RNDConfig(LearnerConfig):
    """RND's settings: rsl_rl's names, and Isaac Lab's defaults."""

    max_grad_norm: float | None = setting(None, "The gradient is clipped to this.", check=POSITIVE)
    joint_grad_norm: bool = False
    sequence_length: int | None = None
    weight: float = setting(0.0, "The weight of the added reward. It is multiplied by `step_dt`.", check=number())
    weight_schedule: Mapping[str, Any] | None = setting(
        None,
        "`{mode:step,final_step:…,final_value:…}`, or `mode:linear` with an `initial_step` too, in one env's steps.",
        check=_check_schedule,
    )
    state_normalization: bool = setting(False, "Normalises the networks' input.")
    reward_normalization: bool = setting(False, "Divides the reward by the deviation of its discounted sum.")
    num_outputs: int = setting(1, "Of both networks.", check=count())
    predictor_hidden_dims: Sequence[int] = setting((-1,), "-1 is the width of the state.", check=_check_widths)
    target_hidden_dims: Sequence[int] = setting((-1,), "The same for the fixed network.", check=_check_widths)
    activation: str = setting("elu", "One of rsl_rl's names.", check=one_of(ACTIVATIONS))
    step_dt: float | None = setting(None, "By default the env's, or 1 if it has none.")

    def weight_at(self, step: Tensor) -> Tensor:
        """Returns the reward's weight. `step` counts the steps of one env, from 1."""
        schedule = self.weight_schedule or {"mode": "constant"}
        if schedule["mode"] == "constant":
            return torch.full_like(step, self.weight, dtype=torch.float32)
        if schedule["mode"] == "step":
            return torch.where(step < schedule["final_step"], float(self.weight), float(schedule["final_value"]))
        progress = (step - schedule["initial_step"]) / (schedule["final_step"] - schedule["initial_step"])
        return self.weight + (schedule["final_value"] - self.weight) * progress.clamp(0, 1)


class _Networks(nn.Module):
    """The predictor, the fixed target, and the running statistics that are saved with them."""

    steps: Tensor  # one env's steps so far, for the weight's schedule
    return_moments: Tensor  # the count, the sum and the sum of squares of the discounted intrinsic return

    def __init__(self, width: int, config: RNDConfig) -> None:
        super().__init__()
        self.predictor, self.target = (
            mlp(width, [width if n == -1 else n for n in dims], config.num_outputs, config.activation)
            for dims in (config.predictor_hidden_dims, config.target_hidden_dims)
        )
        self.target.requires_grad_(False)
        self.normalizer = Normalizer(width) if config.state_normalization else nn.Identity()
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.register_buffer("return_moments", torch.zeros(3, dtype=torch.float64))


class RND(Learner, stock=True):
    """Rewards new states.

    Add `reward(batch)` to the batch's reward before the policy's update, and then call `update(batch)`.
    It reads the groups in `policy.obs_groups["rnd_state"]`, or else the group of that name, or else the actor's.
    """

    Config = RNDConfig
    config: RNDConfig
    _stream = "rnd"
    _not_captured = (*Learner._not_captured, "last_reward")  # noqa: SLF001

    def __init__(
        self,
        policy: ActorCritic,
        fake_batch: TensorDict,
        execution: str = "auto",
        compile: bool = False,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        config = config_class_of(type(self)).from_settings(settings)
        self._keys = policy.keys_of("rnd_state")
        if self._keys == policy.keys_of("actor"):
            self._keys = [key for key in self._keys if key not in policy.actor.image_keys]
        shapes = [torch.Size(policy.spec.obs[key].shape) for key in self._keys]
        if not shapes or any(len(shape) > 2 for shape in shapes):
            raise UsageError("RND cannot read images. Name groups of numbers in obs_groups.rnd_state.")
        with seeded(mix_seed("rnd networks", seed)):
            networks = _Networks(sum(shape.numel() for shape in shapes), config)
        super().__init__(policy, fake_batch, execution, compile, seed, model=networks, **settings)
        source = source_of(fake_batch)
        source.guard(self._keys)
        self._step_dt = config.step_dt or (source.env or policy).spec.step_dt or 1.0
        self._discounted_return = torch.zeros(len(fake_batch), device=self.executor.device)
        self.last_reward = torch.zeros_like(fake_batch["steps", "reward"])
        if self.is_stock:
            self._compute_loss = compiled(self.loss, compile)

    def _state(self, obs: TensorDict) -> Tensor:
        return torch.cat([obs[key].reshape(*obs.shape, -1).float() for key in self._keys], -1)

    def _valid_states(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """Returns the state before each step, and where it is fit to learn from."""
        state = self._state(batch["steps", "obs"])
        valid = batch["steps", "valid"] & is_finite_and_not_outlier(state)
        return select(valid, state, 0.0), valid

    @torch.no_grad()
    def reward(self, batch: TensorDict) -> Tensor:
        """Returns the reward [N, T] for each step's next observation. Call it once per batch, since it counts steps."""
        steps = batch["steps"]
        model = self.model
        last = self._state(batch["last_obs"]).unsqueeze(1)
        raw = torch.cat([self._state(steps["obs"])[:, 1:], last], 1)
        state = model.normalizer(raw)
        error = torch.linalg.vector_norm(model.target(state) - model.predictor(state), dim=-1)
        reward = select(is_finite_and_not_outlier(raw), finite(error), 0.0)  # A blown-up state earns nothing.
        if self.config.reward_normalization:
            reward /= self._deviation_of_returns(reward)
        times = model.steps + torch.arange(1, steps.shape[1] + 1, device=reward.device)
        model.steps += steps.shape[1]
        weight = self.config.weight_at(times) * self._step_dt
        self.last_reward = reward * weight
        self._logged |= {"weight": weight[-1], "reward": masked_mean(self.last_reward, steps["valid"])}
        return self.last_reward

    def _deviation_of_returns(self, reward: Tensor) -> Tensor:
        """Returns the running deviation of the discounted reward after each step, [T].

        As in rsl_rl, the discounted sum runs on through the ends of episodes.
        """
        returns = [self._discounted_return]
        for step_reward in reward.unbind(1):
            returns.append(torch.add(step_reward, returns[-1], alpha=_GAMMA))
        moments = moments_of(torch.stack(returns[1:]))
        before = self.model.return_moments
        self._discounted_return.copy_(returns[-1])
        if self._world_size > 1:
            dist.all_reduce(moments)
        moments = before + (moments * (before[0] < _SETTLED_COUNT)).cumsum(0)
        before.copy_(moments[-1])
        _, variance = mean_and_variance(moments)
        return torch.where(variance > 0, variance.sqrt(), 1.0).float()

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        raw, valid = self._valid_states(batch)
        state = self.model.normalizer(raw)
        return {"valid": valid, "state": state, "embedding": self.model.target(state)}

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, Statistics]:
        loss = minibatch.mean((self.model.predictor(minibatch.state) - minibatch.embedding).square().mean(-1))
        return loss, {"loss": loss}

    def _after_update(self, batch: TensorDict) -> None:
        normalizer = self.model.normalizer
        if isinstance(normalizer, Normalizer):
            state, valid = self._valid_states(batch)
            normalizer.update(state, valid & (normalizer.count < _SETTLED_COUNT), self._world_size > 1)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"memory": self._discounted_return.clone()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        # After a resume with another number of envs, each starts from the mean.
        saved = state["memory"]
        self._discounted_return.copy_(saved if saved.shape == self._discounted_return.shape else saved.mean())
