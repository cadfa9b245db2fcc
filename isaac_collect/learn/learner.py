"""Epochs of minibatch gradient descent on a batch, as graphs. An algorithm adds `prepare` and `loss`.

Start at `Learner.update`. Some work stays outside the graphs, once per rollout, such as the normalisers' update.

A second learner joins a run in one of two ways. It stands beside the algorithm, and the trainer calls its `update`, as
with reward models and `extra_learners`. Or it is `Driven` by the algorithm, as a separate critic and an estimator are.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.batch import check_batch, source_of
from isaac_collect.graphs.executor import Executor
from isaac_collect.graphs.journal import undone
from isaac_collect.guards import DivergenceWarnings, is_finite_and_not_outlier
from isaac_collect.learn.algorithm import Algorithm, config_class_of
from isaac_collect.learn.config import LearnerConfig, LearnerOptions
from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.minibatches import BatchInputs, Minibatch, Minibatches
from isaac_collect.learn.optimizer import FlatOptimizer, Schedule, modules_with_own_optimizer
from isaac_collect.learn.update import AllReduceGraph, Graphable, Loss, Statistics, Update
from isaac_collect.policy.actor_critic import ROLES, ActorCritic, networks_of, trained_networks_of
from isaac_collect.policy.estimator import StateEstimator
from isaac_collect.policy.network import Network
from isaac_collect.policy.rnn.recurrent import choose_loop
from isaac_collect.policy.unroll import Unrolled, Unroller, recurrent_cores
from isaac_collect.utils.devices import explain_out_of_memory
from isaac_collect.utils.errors import UsageError, check_number, check_state
from isaac_collect.utils.ranks import broadcast_from_main, num_joined_ranks
from isaac_collect.utils.rng import load_generator, make_generator
from isaac_collect.utils.tensors import below, flatten, load_if_shapes_match, select, snapshot, squared_error

log = logging.getLogger("isaac_collect")


class Learner(Algorithm, stock=True):
    """Trains `policy` on batches like `fake_batch`. Derive from it, and write `loss` and, if needed, `prepare`.

    Both run inside graphs, which are captured by `capture` or the first `update`.

    model: a module to train in place of the policy, such as a reward model. `state_dict` then holds its weights.
    rnn_kernel: "triton" or "torch", for the LSTM and GRU layers. "auto" is Triton on a GPU.
    learner_options: for the built-in algorithms.
    settings: the fields of `LearnerConfig`, such as num_learning_epochs, num_mini_batches and learning_rate.

    Once torch.distributed is initialised, all ranks start from rank 0's weights and stay in step.
    """

    Config = LearnerConfig
    config: LearnerConfig
    standardised: tuple[str, ...] = ()  # entries of `prepare` that get mean 0 and deviation 1, over all ranks
    advances_policy = True  # `update` moves `policy.version` and the normalisers. Only one learner of a run may.
    _stream = "learner"  # names the random stream that shuffles
    # A change in any attribute but these makes the executor capture the graphs again. See graphs/fingerprint.py.
    _not_captured: tuple[str, ...] = (
        "executor",
        "_inputs",
        "_minibatches",
        "_preparation",
        "_update",
        "_unroller",
        "_warnings",
        "_logged",
        "_compute_loss",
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
        model: nn.Module | None = None,
        rnn_kernel: str = "auto",
        learner_options: LearnerOptions | None = None,
        **settings: Any,
    ) -> None:
        check_batch(fake_batch)
        config = config_class_of(type(self)).from_settings(settings)
        device = policy.version.device
        if model is not None and config.sequence_length:
            raise UsageError(f"{type(self).__name__} learns from single steps. Drop its sequence_length.")
        self.config = config
        self.policy = policy
        self._learner_options = options = learner_options or LearnerOptions()
        self.model: Any = policy if model is None else model.to(device)
        self.executor = Executor(execution, device, compile, on_fake_batch=True)
        self._trains_the_policy = model is None or not {*model.parameters()}.isdisjoint(policy.parameters())
        self._generator = make_generator(self._stream, seed, device)
        self._world_size = num_joined_ranks()
        broadcast_from_main(self.model)
        _allow_backward_through_rnns(self.model)

        networks = {role: network for role, network in self._networks().items() if role in ROLES}
        keep_all = options.needs_full_batch or not options.is_builtin_loss
        self._inputs = BatchInputs(fake_batch, networks, device, self.executor.captures, keep_all)
        self._minibatches = Minibatches(
            networks,
            fake_batch["steps"].shape,
            device,
            config.num_mini_batches,
            config.sequence_length,
            in_one_pass=not options.is_builtin_loss,
        )
        dtype = torch.bfloat16 if config.use_mixed_precision else torch.float32
        loop = choose_loop(rnn_kernel, list(recurrent_cores(networks).values()), self._minibatches.size, dtype)
        self._unroller = Unroller(loop, compile)
        self._compute_loss: Callable[[Minibatch], tuple[Tensor, Statistics]] = self.loss
        self._update = self._build_update()
        self._logged: Statistics = {}  # logged beside the loss's statistics, such as `prepare`'s single numbers
        self._warnings = DivergenceWarnings(list(networks_of(policy).values()) if model is None else [])

        self._driven_estimators: list[Driven] = []
        if model is None and self.advances_policy:
            for estimator in modules_with_own_optimizer(policy):
                learner = EstimatorLearner(estimator, policy, fake_batch, self.executor.mode, config)
                self._driven_estimators.append(Driven("estimator", learner, self._generator))
        self._set_extensions([])

    def _build_update(self) -> Update:
        config = self.config
        steps, passes = self._steps_and_passes()
        optimizer = FlatOptimizer(
            self._trained_module(), config.optimizer, config.learning_rate, config.max_grad_norm, config.joint_grad_norm
        )
        return Update(
            "minibatch",
            self.executor,
            optimizer,
            self._micro_batch_losses,
            steps=steps,
            passes=passes,
            schedule=self._schedule(),
            mixed_precision=config.use_mixed_precision,
            after_step=self._keep_in_range,
        )

    def _set_extensions(self, extensions: list[Extension]) -> None:
        """Installs the extensions, and builds the graph that prepares an update. Call it before the capture."""
        self._extensions = extensions = [*extensions, *self._driven_estimators]
        self._measured = [*self.standardised, *(name for extension in extensions for name in extension.measured)]
        # The count, sum and sum of squares of each measured entry, which the graph below sums over the ranks
        self._moments = torch.zeros(len(self._measured), 3, 1, dtype=torch.float64, device=self.executor.device)
        self._preparation = AllReduceGraph(
            "prepare", self.executor, self._load_entries, self._moments, self._standardise
        )

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        """Runs once per update. Entries [N, T, ...] become minibatch attributes, and single numbers are logged.

        An entry `valid` replaces the batch's, and so says which steps count.
        """
        return {}

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, Statistics]:
        """Returns the loss, and statistics to log. `minibatch.mean` leaves out padding and invalid steps."""
        raise UsageError(f"{type(self).__name__} has no loss. Give it a method loss(minibatch).")

    def unroll(self, minibatch: Any) -> dict[str, Unrolled]:
        """Returns the outputs of the policy's networks, by role. A second call on a minibatch costs nothing."""
        if not self._networks():
            raise UsageError(
                f"{type(self).__name__} trains a model that is no part of the policy, so there is nothing to unroll. "
                "Call self.model on minibatch.obs, or use ic.unroll."
            )
        if minibatch.unrolled is None:
            is_init = minibatch.is_init if minibatch.recurrent else minibatch.ids  # An MLP needs only a shape.
            minibatch.unrolled = self._unroller(self._networks(), minibatch.obs, minibatch.memory, is_init)
        return minibatch.unrolled

    @explain_out_of_memory()
    @torch.no_grad()
    def update(self, batch: TensorDict) -> dict[str, float]:
        """Learns from one batch, which is left as it is. It costs one host read."""
        self._learn(batch)
        stats = self._warnings.read(self._statistics(), self._update.optimizer.learning_rate)
        for extension in self._extensions:
            extension.after_read(stats)
        return stats

    def _learn(self, batch: TensorDict) -> None:
        """Runs one update without a host read."""
        leaves = self._inputs.accept(batch)
        self.capture()
        self._inputs.load(leaves)
        for extension in self._extensions:
            extension.before_update(batch)
        if not self.executor.captures:
            self._update.optimizer.bind()

        self._minibatches.shuffle(self._generator)
        self._preparation.step()  # _load_entries, then _standardise
        for _ in range(self._update.steps):
            self._update.step()  # loss, backward, all-reduce, schedule, clip, optimizer

        for extension in self._extensions:
            extension.after_update(batch)
        self._after_update(batch)

    def _load_entries(self) -> None:
        self._fill_minibatches(self._prepare_entries())

    def _prepare_entries(self) -> Entries:
        """Returns what `prepare` and the extensions compute for the whole batch."""
        batch = self._inputs.batch()
        prepared = self.prepare(batch)
        if not isinstance(prepared, Mapping):
            raise UsageError(f"{type(self).__name__}.prepare must return a dict of tensors.")
        entries = {"valid": batch["steps", "valid"], **prepared}
        for extension in self._extensions:
            entries = extension.prepare(batch, entries)
        return entries

    def _fill_minibatches(self, entries: Entries) -> None:
        """Logs the single numbers, loads the other entries into the minibatches, and takes this rank's moments."""
        single_numbers = [name for name, x in entries.items() if isinstance(x, Tensor) and x.dim() == 0]
        for name in single_numbers:
            if name not in self._logged:
                self._logged[name] = torch.zeros((), device=self.executor.device)
            self._logged[name].copy_(entries.pop(name))
        valid = entries.pop("valid")
        self._minibatches.load(entries, valid, self._inputs.leaves)
        for name, moments in zip(self._measured, self._moments):
            moments.copy_(self._minibatches.moments(name).sum(1, keepdim=True))
        self._update.begin()

    def _standardise(self) -> None:
        """Runs once the moments are summed over all ranks."""
        start = len(self.standardised)
        for extension in self._extensions:
            end = start + len(extension.measured)
            extension.update_running_stats(self._moments[start:end, :, 0])
            start = end
        self._rescale()

    def _rescale(self) -> None:
        """Lets the extensions rescale, standardises the entries, and makes each minibatch's weights sum to one."""
        minibatches = self._minibatches
        for extension in self._extensions:
            extension.rescale(minibatches)
        for name, batch_moments in zip(self.standardised, self._moments):
            if self._learner_options.standardise_per_minibatch:
                minibatches.standardise(name, minibatches.moments(name))
            else:
                minibatches.standardise(name, batch_moments)
        minibatches.scale_weights()

    def _micro_batch_losses(self) -> Iterable[Loss]:
        """Yields the loss of each piece of the next minibatch. A piece is freed with its activations after its pass."""
        pieces = self._minibatches.passes_of(self._inputs.leaves, self._update.index)
        while pieces:
            yield partial(self._compute_loss, pieces.pop(0))

    def _keep_in_range(self) -> None:
        """Runs after each gradient step, to bring the actions' learned deviation back into its range."""
        if self._trains_the_policy:
            self.policy.actor.distribution.keep_in_range()

    def _after_update(self, batch: TensorDict) -> None:
        if self.model is self.policy and self.advances_policy:
            self.policy.version += 1
            if self._world_size > 1:
                self.policy.update_normalizer(batch, distributed=True)
            else:
                self.policy.update_normalizer(batch)

    def _statistics(self) -> Statistics:
        statistics = self._update.means() | self._logged
        for extension in self._extensions:
            statistics |= extension.statistics()
        return statistics

    @explain_out_of_memory()
    @torch.no_grad()
    def capture(self) -> None:
        """Captures the graphs on made-up data, unless they are current. It changes nothing."""
        borrowed: list[Tensor] = []  # the collector's buffers that hold made-up data during the capture

        def graphs() -> list[Graphable]:
            minibatch_graphs = self._update.graphs()
            if self.executor.captures:
                borrowed.extend(self._inputs.make_up(self.policy.actor.distribution))
                with undone(self.executor.device):  # `prepare` may keep running statistics.
                    entries = self._prepare_entries()
                self._fill_minibatches(entries)
                self._rescale()
            return [*self._preparation.graphs(), *minibatch_graphs]

        try:
            self.executor.ensure(graphs, self, self._inputs.leaves, self.flat_optimizer.by_parameter)
        finally:
            for buffer in borrowed:
                buffer.zero_()
        for learner in self._driven_learners():
            learner.capture()

    def executors(self) -> list[Executor]:
        return [self.executor, *(learner.executor for learner in self._driven_learners())]

    def _driven_learners(self) -> list["Learner"]:
        return [extension.learner for extension in self._extensions if isinstance(extension, Driven)]

    def _networks(self) -> dict[str, Network]:
        """Returns the networks that the loss runs, by role."""
        if not self._trains_the_policy:
            return {}
        skipped = self._learner_options.skipped_roles
        return {role: network for role, network in trained_networks_of(self.policy).items() if role not in skipped}

    def _trained_module(self) -> nn.Module:
        """Returns the module whose parameters the optimizer moves."""
        return self.model

    def _steps_and_passes(self) -> tuple[int, int]:
        """Returns how many gradient steps an update has, and how many passes add up to each gradient."""
        return self.config.num_learning_epochs * self._minibatches.count, self._minibatches.passes

    def _schedule(self) -> Schedule | None:
        return None

    @property
    def flat_optimizer(self) -> FlatOptimizer:
        return self._update.optimizer

    @property
    def learning_rate(self) -> float:
        return float(self._update.optimizer.learning_rate)

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        check_number("learning_rate", value)
        self._update.optimizer.learning_rate.fill_(value)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses to set a setting that would have no effect after construction."""
        settings = type(self).StockConfig.__dataclass_fields__
        if name in settings and not hasattr(type(self), name):
            adjustable = " and ".join(setting for setting in settings if hasattr(type(self), setting))
            raise UsageError(f"{name} is fixed when {type(self).__name__} is built. Only {adjustable} can be changed.")
        super().__setattr__(name, value)

    def state_dict(self) -> dict[str, Any]:
        """Returns all that the next update depends on, but for the policy."""
        state = {"optimizer": self._update.optimizer.state_dict(), "generator": self._generator.get_state()}
        if self.model is not self.policy:
            state["model"] = snapshot(self.model.state_dict())
        for extension in self._extensions:
            added = extension.state_dict()
            if "memory" in state and "memory" in added:  # All that differs between ranks is under that one name.
                added["memory"] |= state["memory"]
            state |= added
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads in place, so the graphs need no new capture."""
        check_state(type(self).__name__, state, "optimizer")
        if self.model is not self.policy and not load_if_shapes_match(self.model, state["model"]):
            raise UsageError(f"The saved {type(self).__name__} has another size. Keep the settings that shape it.")
        self._update.optimizer.load_state_dict(state["optimizer"])
        load_generator(self._generator, state["generator"])
        for extension in self._extensions:
            extension.load_state_dict(state)

    def take_over(self, state: Mapping[str, Any]) -> None:
        """Loads what another run's learner has trained, as far as it fits. Settings and counts are not loaded."""
        for extension in self._extensions:
            extension.take_over(state)
        if self.model is self.policy:
            return
        if load_if_shapes_match(self.model, state.get("model", {})):
            self.load_moments(state["optimizer"])
        else:
            log.info("The weights come without a model of this size for %s, so that starts anew.", type(self).__name__)

    def load_moments(self, optimizer_state: Mapping[str, Any]) -> bool:
        """Loads another run's optimizer, if it fits. Without its moments, the first steps are too large."""
        return self._update.optimizer.load_moments(optimizer_state)


def _allow_backward_through_rnns(model: nn.Module) -> None:
    """Puts RNNs into training mode. `load_policy` gives eval mode, in which cuDNN's RNNs have no backward pass."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and not module.dropout:
            module.train()


class Driven(Extension):
    """A second learner, which runs after each update of the learner that drives it.

    Its statistics stay on the device for the driver's one read. They and its state are kept under `name`.
    """

    _not_captured: tuple[str, ...] = ("learner",)

    def __init__(self, name: str, learner: Learner, generator: torch.Generator) -> None:
        self.learner: Any = learner
        self._name = name
        learner._generator = generator  # the driver's, so that a checkpoint holds one stream for each rank

    def after_update(self, batch: TensorDict) -> None:
        self.learner._learn(batch)

    def statistics(self) -> Statistics:
        statistics = self.learner._statistics()
        statistics["learning_rate"] = self.learner.flat_optimizer.learning_rate[0].float()
        return {f"{self._name}/{name}": x for name, x in statistics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {self._name: {key: x for key, x in self.learner.state_dict().items() if key != "generator"}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.learner.load_state_dict(state[self._name] | {"generator": state["generator"]})
        # Its rate never adapts, so the configured one is right, also if the user has changed it.
        self.learner.learning_rate = self.learner.config.learning_rate

    def take_over(self, state: Mapping[str, Any]) -> None:
        if self._name in state:
            self.learner.load_moments(state[self._name]["optimizer"])


class EstimatorLearner(Learner, stock=True):
    """Trains a policy's state estimator. Whichever learner advances the policy drives it, a user's too.

    It runs after the policy's update, which thus sees the estimates that acted.
    """

    advances_policy = False

    def __init__(
        self,
        estimator: StateEstimator,
        policy: ActorCritic,
        fake_batch: TensorDict,
        execution: str,
        driver_config: LearnerConfig,
    ) -> None:
        super().__init__(
            policy,
            fake_batch,
            execution,
            model=estimator,
            rnn_kernel="torch",
            learner_options=LearnerOptions(skipped_roles=("critic", "auxiliary_critic")),
            learning_rate=estimator.config.learning_rate,
            num_learning_epochs=driver_config.num_learning_epochs,
            num_mini_batches=min(driver_config.num_mini_batches, len(fake_batch)),
        )
        source_of(fake_batch).guard(estimator.keys)  # The collector then leaves out steps with NaN in the target.

    def _target(self, steps: TensorDict) -> tuple[Tensor, Tensor]:
        """Returns the target [N, T, width], and the mask [N, T] of the steps that are fit to learn from."""
        terms = [steps["obs"][x.key].reshape(*steps.shape, -1).narrow(-1, x.start, x.width) for x in self.model.targets]
        target = torch.cat([term.float() for term in terms], -1)
        valid = steps["valid"] & is_finite_and_not_outlier(target)
        return select(valid, target, 0.0), valid

    def _learn(self, batch: TensorDict) -> None:
        self.model.normalizer.update(*self._target(batch["steps"]), self._world_size > 1)
        super()._learn(batch)

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        target, valid = self._target(batch["steps"])
        return {"valid": valid, "target": self.model.normalizer(target)}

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
        errors = (estimate.detach() - minibatch.target).abs() * self.model.normalizer.spread()  # in the target's units
        terms = zip(self.model.targets, errors.split([target.width for target in self.model.targets], -1))
        return loss, {"loss": loss} | minibatch.means(**{f"error/{x.name}": error.mean(-1) for x, error in terms})
