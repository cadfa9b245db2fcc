"""Soft actor-critic, with FlashSAC's recipe. Start at `SAC.update`, and then read the three losses.

Each update's sampling and its gradient steps are graphs. The writes to the replay buffer and a mirror function stay
outside them. The settings are in `sac_config.py`, and the critics and the sampled batch are in `sac_parts.py`.
"""

import logging
import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.algorithms.sac_config import (
    UPDATES_PER_STEP,
    SACConfig,
    check_policy,
    count_updates,
    inherited_settings,
    run_defaults,
    warn_if_run_ends_in_warm_up,
)
from isaac_collect.algorithms.sac_parts import ReplayBatch, SACModel, average_batch_norms, run_network
from isaac_collect.algorithms.symmetry import check_mirror_function
from isaac_collect.batch import check_batch, source_of
from isaac_collect.graphs.executor import Executor, compiled
from isaac_collect.guards import DivergenceWarnings
from isaac_collect.learn.algorithm import Algorithm, Needs, Settings, config_class_of, declared_defaults
from isaac_collect.learn.optimizer import FlatOptimizer
from isaac_collect.learn.replay import ReplayBuffer
from isaac_collect.learn.update import Statistics, Update
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.policy.layers import project_weights
from isaac_collect.utils.devices import explain_out_of_memory
from isaac_collect.utils.errors import UsageError, check_state
from isaac_collect.utils.ranks import broadcast_from_main, num_joined_ranks
from isaac_collect.utils.rng import load_generator, make_generator, mix_seed, seeded
from isaac_collect.utils.tensors import flatten, load_if_shapes_match, snapshot

_MAX_SHARE_BEYOND_BINS = 0.25  # of the critics' targets, before a warning

log = logging.getLogger("isaac_collect")


class SAC(Algorithm, stock=True):
    """Learns from batches like `fake_batch`, through a replay buffer. The settings have rsl_rl 6.1's names.

    Collect with final_obs="early" or "all". The critics read the groups in `policy.obs_groups["critic"]`.
    """

    Config = SACConfig
    needs = Needs(critic=False, next_obs=True)
    critic_advice = "Size its own critics with sac.critic_hidden_dims."
    _not_captured = (
        "executor",
        "_parts",
        "replay",
        "_warnings",
        "_env_steps",
        "_update_count",
        "_explores_first",
        "_warm_up_done",
    )

    @explain_out_of_memory()
    def __init__(
        self,
        policy: ActorCritic,
        fake_batch: TensorDict,
        execution: str = "auto",
        compile: bool = False,
        seed: int = 0,
        *,
        symmetry_cfg: Mapping[str, Any] | None = None,
        rnn_kernel: str = "auto",  # which every algorithm is offered
        **settings: Any,
    ) -> None:
        check_batch(fake_batch)
        source = source_of(fake_batch)
        env = source.env
        check_policy(policy, env)
        config: SACConfig = config_class_of(type(self)).from_settings(settings | {"symmetry_cfg": symmetry_cfg})
        self.policy = policy
        self.config = config
        num_envs, num_steps = fake_batch["steps"].shape
        device = policy.version.device
        distribution = policy.actor.distribution
        min_capacity = max(config.num_warmup_transitions, num_envs * max(num_steps, config.num_return_steps))
        if config.replay_buffer_capacity < min_capacity:
            raise UsageError(
                f"The replay buffer must hold the warm-up and a rollout. Set replay_buffer_capacity={min_capacity}."
            )
        self.executor = Executor(execution, device, compile, on_fake_batch=True)
        self._world_size = num_joined_ranks()
        self._generator = make_generator("sac", seed, device)
        with seeded(mix_seed("critics", seed)):
            self.model = model = SACModel(policy, config).to(device)
        broadcast_from_main(policy, model)
        cdf = config.hold_cdf()
        # How many steps an env keeps its exploration noise is drawn from this CDF. With None, no noise is held.
        distribution.hold_cdf = None if cdf is None else cdf.to(device)

        fields = policy.actor.inputs | model.critics[0].inputs
        source.guard(fields)
        time_limit = getattr(env, "time_limit", None)
        if "next_obs" not in fake_batch["steps"] and not source.may_gain_next_obs:
            time_limit = math.inf  # Then the buffer keeps next to no room for final observations.
        self.replay = ReplayBuffer(
            config.replay_buffer_capacity, num_envs, fields, distribution.actions, time_limit, device
        )
        self._samples = ReplayBatch(config.batch_size, fields, distribution, symmetry_cfg, env)
        # The powers of gamma, from 0 to n, for n-step returns.
        self._discounts = config.gamma ** torch.arange(config.num_return_steps + 1.0, device=device)
        self._running_return = torch.zeros(num_envs, device=device)  # for the reward's scale
        self._entropy = torch.zeros((), device=device)  # measured by `actor_loss`, for `alpha_loss`
        self._entropy_target = config.entropy_target(distribution.range_scale)
        self._num_updates = config.num_updates or UPDATES_PER_STEP * num_steps  # the critics' steps per rollout
        self._parts = self._build_parts()
        self._warnings = DivergenceWarnings([policy.actor, model.critics[0]])
        self._env_steps = 0
        self._update_count = 0
        self._explores_first = True  # Whether the warm-up acts at random. A trained policy's does not.
        self._warm_up_done = False
        self._choose_exploration()

    def _build_parts(self) -> dict[str, Update]:
        """Returns the gradient steps of the actor, the critics and the temperature, in that order."""
        config = self.config
        actor_rate, critic_rate, alpha_rate = config.learning_rates(0)
        actor_steps = math.ceil(self._num_updates / config.actor_update_interval)
        actor_loss = compiled(self.actor_loss, self.executor.compile)
        critic_loss = compiled(self.critic_loss, self.executor.compile)
        update = partial(Update, mixed_precision=config.use_mixed_precision)

        def optimizer(model: nn.Module, rate: float) -> FlatOptimizer:
            return FlatOptimizer(model, config.optimizer, rate, config.max_grad_norm, weight_decay=config.weight_decay)

        actor = update(
            "actor",
            self.executor,
            optimizer(self.policy, actor_rate),
            lambda: [actor_loss],
            steps=actor_steps,
            after_step=partial(project_weights, self.policy),
        )
        critics = update(
            "critics",
            self.executor,
            optimizer(self.model.critics, critic_rate),
            lambda: [critic_loss],
            steps=self._num_updates,
            after_step=self._update_targets,
        )
        alpha_optimizer = FlatOptimizer(self.model.temperature, "adam", alpha_rate, None)
        alpha = update("alpha", self.executor, alpha_optimizer, lambda: [self.alpha_loss], steps=actor_steps)
        return {"actor": actor, "critics": critics, "alpha": alpha}

    def actor_loss(self) -> tuple[Tensor, Statistics]:
        """Returns the mean of `alpha * log_prob - min Q` for newly sampled actions, plus any mirror loss."""
        model = self.model
        samples = self._samples
        actor = self.policy.actor
        params = run_network(actor, samples.both_obs(), rows=samples.current)
        action, log_prob = actor.distribution.rsample(params, samples.noise[0])
        values = torch.stack(
            [model.value.mean(run_network(critic, samples.obs(0), action)) for critic in model.critics]
        )
        loss = samples.mean(self._entropy_weight().detach() * log_prob - values.min(0).values)
        mirror_loss, statistics = samples.mirror_loss(params)
        entropy = -samples.mean(log_prob.detach())
        self._entropy.copy_(entropy)
        statistics |= {"entropy": entropy, "action_std": samples.mean(actor.distribution.std(params.detach()).mean(-1))}
        return loss + mirror_loss, statistics | {"actor_loss": loss + mirror_loss}

    def alpha_loss(self) -> tuple[Tensor, Statistics]:
        """Returns the temperature's loss, which steers the entropy that `actor_loss` measured to its target."""
        loss = self._alpha() * (self._entropy - self._entropy_target)
        return loss, {"alpha_loss": loss}

    def critic_loss(self) -> tuple[Tensor, Statistics]:
        """Returns the critics' error against the n-step target of the lowest target critic.

        Current and next rows pass each critic together, so that its batch norm treats them alike.
        """
        model = self.model
        samples = self._samples
        actor = self.policy.actor
        with torch.no_grad():
            next_action, log_prob = actor.distribution.rsample(run_network(actor, samples.obs(1)), samples.noise[1])
            obs = samples.both_obs()
            action = torch.cat([samples.action, next_action])
            target_outputs = torch.stack([run_network(target, obs, action, samples.next) for target in model.targets])
            next_value, lowest = model.value.mean(target_outputs).min(0)
            lowest = lowest.view(1, -1, 1).expand(1, -1, target_outputs.shape[-1])
            reward = model.reward_scale.scaled(samples.reward, self.config.num_return_steps)
            # The next action's entropy bonus joins the reward, so that it shifts every bin of the target.
            reward = reward - samples.discount * self._entropy_weight() * log_prob
            target = model.value.target(target_outputs.gather(0, lowest)[0], reward, samples.discount)
            is_beyond = model.value.is_beyond(torch.addcmul(reward, samples.discount, next_value))
        outputs = torch.stack([run_network(critic, obs, action, samples.current) for critic in model.critics])
        loss = samples.mean(model.value.error(outputs, target).mean(0))
        q_value = samples.mean(model.value.mean(outputs.detach()).mean(0))
        if not self.config.reward_normalization:
            q_value = q_value * model.reward_scale.value
        return loss, {"critic_loss": loss, "q_value": q_value, "beyond_bins": samples.mean(is_beyond.float())}

    def _entropy_weight(self) -> Tensor:
        """Returns alpha, the temperature, in the units of the scaled reward.

        Without normalisation the scale only fits the values into the bins, and must not change the objective.
        """
        if self.config.reward_normalization:
            return self._alpha()
        return self._alpha() / self.model.reward_scale.value

    def _alpha(self) -> Tensor:
        return self.model.temperature["log_alpha"].exp()

    @explain_out_of_memory()
    @torch.no_grad()
    def update(self, batch: TensorDict) -> dict[str, float]:
        """Stores the batch and, once the warm-up is over, learns. It costs at most one host read."""
        self.capture()
        self._store(batch)
        if not self._is_warm_up_done():
            return {}
        self._parts["critics"].begin()
        for _ in range(self._num_updates):
            self._update_once()
        if self._world_size > 1:
            average_batch_norms([self.policy, self.model], self._world_size)
        if self.advances_policy:
            self.policy.version += 1
        actor, critics, alpha = (part.means() for part in self._parts.values())
        skipped = actor["skipped_updates"] + critics["skipped_updates"] + alpha["skipped_updates"]
        statistics = actor | alpha | critics | {"alpha": self._alpha(), "skipped_updates": skipped}
        stats = self._warnings.read(statistics, self._parts["critics"].optimizer.learning_rate)
        if stats.pop("beyond_bins") > _MAX_SHARE_BEYOND_BINS:
            warnings.warn(
                f"Many of the critics' targets lie outside value_range={list(self.config.value_range)}, where they "
                "cannot tell values apart. Widen it, as to the default of [-5, 5].",
                stacklevel=1,
            )
        return stats

    def _is_warm_up_done(self) -> bool:
        """Returns whether every rank has stored enough. After a resume on more ranks, only some have a buffer."""
        if not self._warm_up_done:
            self._warm_up_done = self.replay.steps * self.replay.num_envs >= self.config.num_warmup_transitions
            if self._world_size > 1:
                everywhere = self._entropy.new_full((), self._warm_up_done)
                dist.all_reduce(everywhere, dist.ReduceOp.MIN)
                self._warm_up_done = bool(everywhere)
        return self._warm_up_done

    def _store(self, batch: TensorDict) -> None:
        """Adds the batch to the replay buffer, and updates the normalisers and the reward's scale."""
        check_batch(batch)
        steps = batch["steps"]
        is_distributed = self._world_size > 1
        if len(steps) != self.replay.num_envs or steps.shape[1] >= self.replay.rows:
            raise UsageError("The batch is not like the fake batch. Build SAC from that of its own collector.")
        self.replay.add(batch, self.policy.actor.distribution.to_unit(steps["action"]))
        self.policy.update_normalizer(batch, is_distributed)
        critic = self.model.critics[0]
        if critic.normalizer is not None:
            critic.update_normalizer(critic.screened(flatten(steps["obs"])), steps["valid"], is_distributed)
        self.model.reward_scale.update(self._running_return, steps["reward"], steps["terminated"], is_distributed)
        self._env_steps += steps.numel()
        self._choose_exploration()

    def _choose_exploration(self) -> None:
        """Makes the policy act at random during the warm-up, unless it came trained."""
        is_early = self._explores_first and self._env_steps < self.config.num_warmup_transitions
        self.policy.actor.distribution.acts_at_random.fill_(is_early)

    def _update_once(self) -> None:
        """Draws a batch, and takes a step of the critics, after one of the actor and the temperature if due."""
        if self.config.learning_rate_schedule != "constant":
            self._set_learning_rates()
        self.executor.run(self._sample)
        self._samples.mirror()
        if self._update_count % self.config.actor_update_interval == 0:
            self._parts["actor"].step()
            self._parts["alpha"].step()
        self._parts["critics"].step()
        self._update_count += 1

    def _set_learning_rates(self) -> None:
        for part, rate in zip(self._parts.values(), self.config.learning_rates(self._update_count)):
            part.optimizer.learning_rate.fill_(rate)

    def _sample(self) -> None:
        transitions = self.replay.sample(self.config.batch_size, self._discounts, self._generator)
        self._samples.load(transitions, self._generator)

    def _update_targets(self) -> None:
        """Renormalises the critics' weights, and moves the target critics towards them by `tau`."""
        critics = self.model.critics
        project_weights(critics)
        torch._foreach_lerp_(list(self.model.targets.parameters()), list(critics.parameters()), self.config.tau)

    @explain_out_of_memory()
    @torch.no_grad()
    def capture(self) -> None:
        """Captures the graphs on made-up data, unless they are current. It changes nothing."""

        def functions() -> list[Callable[[], None]]:
            self._samples.make_up()
            in_order = [self._parts[name] for name in ("actor", "alpha", "critics")]
            return [self._sample, *(graph for part in in_order for graph in part.graphs())]

        self.executor.ensure(functions, self)

    def executors(self) -> list[Executor]:
        return [self.executor]

    @classmethod
    def defaults_for_task(cls, below: Settings, chosen: Callable[[str, Any], Any]) -> Settings:
        # The preset's defaults, with a subclass's on top. `below` holds the weaker layers of settings.
        subclass_defaults = super().defaults_for_task(below, chosen)
        _, config_defaults = declared_defaults(cls)
        subclass_sac = config_defaults | subclass_defaults.get("sac", {})
        preset = (below["sac"] | subclass_sac | chosen("sac", {})).get("preset", SACConfig.preset)
        stock = run_defaults(preset, below, chosen)
        merged = {"policy": stock["policy"] | subclass_defaults.get("policy", {}), "sac": stock["sac"] | subclass_sac}
        return stock | subclass_defaults | merged

    @classmethod
    def defaults_for_weights(cls, weights: Any, chosen: Settings) -> Settings:
        if weights.policy_settings().get("distribution") != "squashed":
            raise UsageError(
                f"SAC needs bounded actions, and the policy of init_from={weights.path} has none. Drop init_from=, or "
                "go on with the algorithm that trained it."
            )
        return {}

    @classmethod
    def settings_to_inherit(cls, stored: Settings, state: Mapping[str, Any], user: Settings) -> Settings:
        return inherited_settings(stored, user)

    @classmethod
    def learners_for_run(cls, settings: Settings, run: Settings) -> tuple[Settings, dict[str, tuple[type, Settings]]]:
        length = settings["num_schedule_updates"] or max(count_updates(run, settings), 1)
        return settings | {"num_schedule_updates": length}, {}

    @classmethod
    def check_run(cls, settings: Settings, run: Settings) -> None:
        check_mirror_function(settings.get("symmetry_cfg"))
        warn_if_run_ends_in_warm_up(settings, run)

    def take_over(self, state: Mapping[str, Any]) -> None:
        """Starts from a trained policy, with the `state_dict` of the SAC that trained it if there is one."""
        self._explores_first = False
        self._choose_exploration()
        if not load_if_shapes_match(self.model, state.get("model", {})):
            log.info("The weights come without critics of this size, so those start anew.")
            return
        for name, part in self._parts.items():
            part.optimizer.load_moments(state["optimizers"][name])

    def state_dict(self) -> dict[str, Any]:
        """Returns all that the next update needs but the policy. The buffer is in it only with `save_replay_buffer`."""
        replay = self.replay.state_dict() if self.config.save_replay_buffer else None
        return {
            "model": snapshot(self.model.state_dict()),
            "optimizers": {name: part.optimizer.state_dict() for name, part in self._parts.items()},
            "progress": {
                "env_steps": self._env_steps,
                "updates": self._update_count,
                "explores_first": self._explores_first,
            },
            "generator": self._generator.get_state(),
            "memory": {"running_return": self._running_return.clone(), "replay": replay},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the state. Without a saved buffer, learning waits until a warm-up's steps are stored again."""
        check_state("SAC", state, "optimizers")
        try:
            self.model.load_state_dict(state["model"])
        except RuntimeError as error:
            raise UsageError("The saved critics have another size. Keep the sac.* settings that shape them.") from error
        for name, part in self._parts.items():
            part.optimizer.load_state_dict(state["optimizers"][name])
        load_generator(self._generator, state["generator"])
        progress = state["progress"]
        memory = state["memory"]
        self._env_steps = progress["env_steps"]
        self._update_count = progress["updates"]
        self._explores_first = progress["explores_first"]
        self._choose_exploration()
        self._set_learning_rates()
        self._warm_up_done = False
        if memory["running_return"].shape == self._running_return.shape:
            self._running_return.copy_(memory["running_return"])
        has_replay = bool(memory["replay"]) and self.replay.load_state_dict(memory["replay"])
        if not has_replay:
            log.info(
                "The checkpoint has no replay buffer of this size (sac.save_replay_buffer), so learning goes on once "
                "%d new steps are in it.",
                self.config.num_warmup_transitions,
            )
