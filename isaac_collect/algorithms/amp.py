"""Adversarial motion priors: a reward for moving in ways that a discriminator takes for the reference motions.

A row is one input of the discriminator: two frames of the observation group side by side, or one observation where
that already holds several frames. The reward and the writes to the replay buffer run outside the graphs, once per
rollout.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.batch import source_of
from isaac_collect.envs.base import Env
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.guards import is_finite_and_not_outlier
from isaac_collect.learn.algorithm import Settings, config_class_of
from isaac_collect.learn.learner import Learner, LearnerConfig
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.policy.layers import ACTIVATIONS, Normalizer, mlp
from isaac_collect.resets import motions
from isaac_collect.utils.errors import UsageError, check_widths
from isaac_collect.utils.rng import mix_seed, seeded
from isaac_collect.utils.settings import POSITIVE, Kind, count, number, one_of, plain_names, setting
from isaac_collect.utils.tensors import masked_mean, select

_MAX_STYLE_REWARD = -math.log(1e-4)  # skrl's floor of 1e-4 on 1 - sigmoid(logit)

log = logging.getLogger("isaac_collect")


@dataclass(frozen=True, kw_only=True)
class AMPConfig(LearnerConfig):
    """AMP's settings: skrl's names, with the values of Isaac Lab's humanoid tasks, but for `task_reward_scale`."""

    motions: Any = setting(
        "env",
        "A file, a folder, a glob, a list of those, or `env`. No pair of frames spans two files.",
        kind=Kind.PATHS,
        is_path=lambda motions: motions != "env",
    )
    fields: Any = setting(None, "The fields to use, as for start states. By default all.", merged=False)
    clips: str | None = setting(None, "The field that tells several clips in one file apart.", kind=Kind.TEXT)
    stride: int | None = setting(
        None, "How many of the file's frames pass in one step of the env. It overrules the file's rate.", check=count()
    )
    step_dt: float | None = setting(
        None, "The seconds of one step, for an env that has neither `step_dt` nor `dt`.", check=POSITIVE
    )
    transitions: bool | None = setting(
        None, "By default a file's frames are paired. Set it to false if each row already holds several frames."
    )
    obs_group: str = setting("amp_obs", "The observation group that the discriminator reads.", kind=Kind.TEXT)
    hidden_dims: Sequence[int] = setting((1024, 512), "The discriminator's layers.", check=check_widths)
    activation: str = setting("relu", "One of rsl_rl's names.", check=one_of(ACTIVATIONS))
    normalize_obs: bool = setting(True, "Normalises the discriminator's input.")
    task_reward_scale: float = setting(1.0, "The weight of the task's own reward.", check=number())
    style_reward_scale: float = setting(2.0, "The weight of the style reward.", check=number())
    num_learning_epochs: int = setting(6, "The passes over each batch.", check=count())
    num_mini_batches: int = setting(2, "The gradient steps in each pass.", check=count())
    learning_rate: float = setting(5e-5, "The discriminator's.", check=number())
    max_grad_norm: float | None = setting(None, "The gradient is clipped to this.", check=POSITIVE)
    joint_grad_norm: bool = False
    sequence_length: int | None = None
    discriminator_batch_size: int = setting(
        4096, "The most rows of a minibatch that are used. With 0, all are.", check=count(least=0)
    )
    discriminator_logit_regularization_scale: float = setting(0.05, "A penalty on the last layer.", check=number())
    discriminator_gradient_penalty_scale: float = setting(
        5.0, "Keeps the discriminator smooth around the reference rows.", check=number()
    )
    discriminator_weight_decay_scale: float = setting(1e-4, "A penalty on all weights.", check=number())
    num_reference_rows: int = setting(200_000, "How many rows are drawn from the env.", check=count())
    replay_buffer_capacity: int = setting(
        1_000_000, "How many of the policy's past rows the discriminator also learns from.", check=count()
    )
    save_replay_buffer: bool = setting(False, "Checkpoints hold those. Otherwise a resume is not the same to the bit.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_from_env and (self.fields or self.clips or self.transitions or (self.stride or 1) > 1):
            raise UsageError("fields, clips, stride and transitions describe a file. Drop them, or add motions=<path>.")
        if (self.stride or 1) > 1 and self.transitions is False:
            raise UsageError("stride spaces the two frames of a transition. Drop it, or drop transitions=false.")

    @property
    def is_from_env(self) -> bool:
        return isinstance(self.motions, str) and self.motions == "env"


class AMP(Learner, stock=True):
    """Rewards moving like the reference motions.

    Add `reward(batch)` to the batch's reward before the policy's update, and then call `update(batch)`.
    """

    Config = AMPConfig
    config: AMPConfig
    switched_off = {"motions": None}  # In a run, this switches AMP off, and any other setting switches it on.
    _stream = "amp"
    _not_captured = (*Learner._not_captured, "config")  # noqa: SLF001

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
        device = policy.version.device
        # The entries of the observation group, which make up one frame.
        self._terms = {key: field for key, field in policy.spec.obs.items() if key[0] == config.obs_group}
        if not self._terms:
            raise UsageError(
                f"AMP reads the observation group {config.obs_group!r}, and the env has {policy.spec.groups}. Name "
                f"another in obs_group, or record it from the env's extras with extras=[{config.obs_group}]."
            )
        self._in_pairs = not config.is_from_env and config.transitions is not False
        source = source_of(fake_batch)
        self.reference = self._read_reference(config, source.env, policy.spec).to(device)
        width = self.reference.shape[1]
        with seeded(mix_seed("discriminator", seed)):
            discriminator = mlp(width, config.hidden_dims, 1, config.activation)
        normalizer = Normalizer(width, "skrl") if config.normalize_obs else nn.Identity()
        model = nn.ModuleDict({"normalizer": normalizer, "discriminator": discriminator}).to(device)
        if isinstance(normalizer, Normalizer):
            normalizer.update(self.reference[:, None], torch.ones_like(self.reference[:, :1], dtype=torch.bool), False)
        super().__init__(policy, fake_batch, execution, compile, seed, model=model, **settings)
        source.guard(self._terms)
        # The policy's past rows, in a ring. The last row takes the writes of those that do not count.
        self._replay = torch.zeros(config.replay_buffer_capacity + 1, width, device=device)
        # The rows stored so far, including those that have been overwritten.
        self._num_stored = torch.zeros((), dtype=torch.int64, device=device)

    def _read_reference(self, config: AMPConfig, env: Env | None, spec: EnvSpec) -> Tensor:
        """Returns the reference motions as rows, [rows, width]."""
        if config.is_from_env:
            width = sum(math.prod(field.shape) for field in self._terms.values())
            return motions.from_env(env, config.num_reference_rows, width)
        clips = motions.read_clips(config.motions, config.fields, config.clips)
        if not self._in_pairs:
            return motions.frames_of(clips, self._terms)
        step_dt = config.step_dt or (env or spec).step_dt
        return motions.transitions_of(clips, self._terms, config.stride, step_dt)

    def _features(self, obs: TensorDict) -> Tensor:
        return torch.cat([obs[key].reshape(*obs.shape, -1).float() for key in self._terms], -1)

    def _rows(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """Returns what each step led to, [N, T, width], and where that is known. After an episode's end it is not."""
        steps = batch["steps"]
        groups = (batch["steps", "obs"], batch["last_obs"].unsqueeze(1))
        obs = torch.cat([self._features(group) for group in groups], 1)  # [N, T + 1, ...]
        rows = torch.cat([obs[:, :-1], obs[:, 1:]], -1) if self._in_pairs else obs[:, 1:]
        is_known = steps["valid"] & ~steps["terminated"] & ~steps["truncated"] & is_finite_and_not_outlier(rows)
        return select(is_known, rows, 0.0), is_known

    @torch.no_grad()
    def reward(self, batch: TensorDict) -> Tensor:
        """Returns the style reward [N, T], less the part of the batch's reward that `task_reward_scale` takes away."""
        rows, is_known = self._rows(batch)
        config = self.config
        logits = self.model.discriminator(self.model.normalizer(rows)).squeeze(-1)
        style = select(is_known, F.softplus(logits).clamp(max=_MAX_STYLE_REWARD), 0.0)  # -log(1 - sigmoid)
        self._logged |= {"style_reward": masked_mean(style, is_known)}
        env_mean = style.sum(1, keepdim=True) / is_known.sum(1, keepdim=True).clamp(min=1)
        style = torch.where(is_known, style, env_mean)  # An unknown row earns its env's mean, and not zero.
        return config.style_reward_scale * style + (config.task_reward_scale - 1) * batch["steps", "reward"]

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        rows, is_known = self._rows(batch)
        return {"rows": rows, "valid": is_known}

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, Statistics]:
        used = slice(self.config.discriminator_batch_size or None)
        rows = minibatch.rows[used]
        weight = minibatch.valid[used].float()
        replayed = self._sample_rows(self._replay, self._replay_size(), len(rows))
        past = torch.where(self._num_stored > 0, replayed, rows)  # The ring is empty in the first update.
        reference = self._sample_rows(self.reference, len(self.reference), len(rows))
        return self.discriminator_loss(rows, weight / weight.sum().clamp(min=1), past, reference)

    def discriminator_loss(
        self, rows: Tensor, weight: Tensor, past: Tensor, reference: Tensor
    ) -> tuple[Tensor, Statistics]:
        """Returns the loss for telling the policy's `rows` and `past` rows from the `reference`, with its penalties."""
        config = self.config
        normalizer = self.model.normalizer
        network = self.model.discriminator
        logits, past_logits = network(normalizer(torch.cat([rows, past]))).float().squeeze(-1).chunk(2)
        reference = normalizer(reference).detach().requires_grad_()
        reference_logits = network(reference).float()
        # Binary cross-entropy, with the label 0 for the policy's rows and 1 for the reference.
        policy_error = 0.5 * ((weight * F.softplus(logits)).sum() + F.softplus(past_logits).mean())
        error = 0.5 * (policy_error + F.softplus(-reference_logits).mean())
        (slope,) = torch.autograd.grad(reference_logits.sum(), reference, create_graph=True)
        penalty = slope.square().sum(-1).mean()
        squares = [layer.weight.square().sum() for layer in network if isinstance(layer, nn.Linear)]
        loss = error + config.discriminator_gradient_penalty_scale * penalty
        loss = loss + config.discriminator_logit_regularization_scale * squares[-1]
        loss = loss + config.discriminator_weight_decay_scale * torch.stack(squares).sum()
        return loss, {
            "loss": loss,
            "gradient_penalty": penalty,
            "policy_logit": (weight * logits).sum(),
            "reference_logit": reference_logits.mean(),
        }

    def _replay_size(self) -> Tensor:
        return self._num_stored.clamp(1, len(self._replay) - 1)

    def _sample_rows(self, pool: Tensor, size: Tensor | int, count: int) -> Tensor:
        """Draws from the first `size` rows. The modulo lets `size` be a tensor, which a graph reads on each replay."""
        return pool[torch.randint(2**62, (count,), generator=self._generator, device=pool.device) % size]

    def _after_update(self, batch: TensorDict) -> None:
        """Updates the normaliser, and writes the batch's rows into the replay buffer."""
        rows, is_known = self._rows(batch)
        capacity = len(self._replay) - 1
        normalizer = self.model.normalizer
        if isinstance(normalizer, Normalizer):
            reference = self._sample_rows(self.reference, len(self.reference), is_known.numel()).view_as(rows)
            normalizer.update(torch.cat([rows, reference]), is_known.repeat(2, 1), self._world_size > 1)
        count = is_known.flatten().cumsum(0)
        is_kept = is_known.flatten() & (count > count[-1] - capacity)  # the last rows, if not all of them fit
        places = torch.where(is_kept, (self._num_stored + count - 1) % capacity, capacity)
        self._replay.index_copy_(0, places, select(is_kept, rows.flatten(0, 1), 0.0))
        self._num_stored += count[-1]

    @classmethod
    def check_run(cls, settings: Settings, run: Settings) -> None:
        config = AMPConfig.from_settings({name: x for name, x in settings.items() if name in plain_names(AMPConfig)})
        if not config.is_from_env:
            motions.read_clips(config.motions, config.fields, config.clips)

    def state_dict(self) -> dict[str, Any]:
        replay = {}
        if self.config.save_replay_buffer:  # on the host, since the device may have no room for a copy
            rows = self._replay[: int(self._replay_size())].to("cpu", copy=True)
            replay = {"rows": rows, "stored": self._num_stored.clone(), "size": len(self._replay)}
        return super().state_dict() | {"memory": replay}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        saved = state["memory"]
        if saved and saved.get("size", len(saved["rows"])) == len(self._replay):
            self._replay[: len(saved["rows"])].copy_(saved["rows"])
            self._num_stored.copy_(saved["stored"])
        else:
            self._num_stored.zero_()
            log.info("The checkpoint has none of AMP's past rows (amp.save_replay_buffer), so those start anew.")
