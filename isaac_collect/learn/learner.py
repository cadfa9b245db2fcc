"""Epochs of minibatch gradient descent on a batch, as graphs. An algorithm adds `prepare` and `loss`."""

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn

from isaac_collect.batch import check_batch
from isaac_collect.devices import explaining_memory, joined_ranks, load_generator, make_generator, share_rank_zeros
from isaac_collect.errors import UsageError, check_number, check_state
from isaac_collect.graphs.executor import Executor
from isaac_collect.graphs.journal import undone
from isaac_collect.guards import DivergenceWarnings
from isaac_collect.learn.minibatches import BatchInputs, Minibatch, Minibatches
from isaac_collect.learn.update import FlatOptimizer, GradientStep, Loss, Schedule, Statistics
from isaac_collect.policy.actor_critic import ROLES, networks_of, with_auxiliary
from isaac_collect.policy.network import Network
from isaac_collect.policy.rnn.recurrent import choose_loop
from isaac_collect.policy.unroll import Unrolled, Unroller, cores_of
from isaac_collect.settings import LearnerConfig
from isaac_collect.tensors import load_if_it_fits, snapshot

log = logging.getLogger("isaac_collect")


class Learner:
    """Trains `policy` on batches like `fake_batch`. Derive from it, and write `loss` and, if needed, `prepare`.

    Both run inside graphs, which are captured by `capture` or the first `update`.

    model: a module to train in place of the policy, such as a reward model. `state_dict` then holds its weights.
    rnn_kernel: "triton" or "torch", for the LSTM and GRU layers. "auto" is Triton on a GPU.
    settings: the fields of `LearnerConfig`, such as num_learning_epochs, num_mini_batches and learning_rate.
    Once torch.distributed is initialised, all ranks start from rank 0's weights and stay in step.
    """

    standardised: tuple[str, ...] = ()  # entries of `prepare` that get mean 0 and deviation 1, over all ranks

    _measured: tuple[str, ...] = ()  # further entries whose moments, over all ranks, reach `_take_in`
    _config_class: type[LearnerConfig] = LearnerConfig
    _stream = "learner"  # names the random stream that shuffles
    _not_captured: tuple[str, ...] = (
        "executor",
        "_inputs",
        "_minibatches",
        "_gradient",
        "_unroller",
        "_warnings",
        "_prepared",
        "_compute_loss",
    )

    @explaining_memory()
    def __init__(
        self,
        policy: Any,
        fake_batch: TensorDict,
        execution: str = "auto",
        compile: bool = False,
        seed: int = 0,
        *,
        model: nn.Module | None = None,
        rnn_kernel: str = "auto",
        **settings: Any,
    ) -> None:
        check_batch(fake_batch)
        self.config: Any = self._config_class.from_settings(settings)
        config, device = self.config, policy.version.device
        if model is not None and config.sequence_length:
            raise UsageError(f"{type(self).__name__} learns from single steps. Drop its sequence_length.")
        self.policy = policy
        self.model: Any = policy if model is None else model.to(device)
        self._trains_the_policy = not {*self.model.parameters()}.isdisjoint(policy.parameters()) or model is None
        self.executor = Executor(execution, device, compile, made_up_data=True)
        self._generator = make_generator(self._stream, seed, device)
        self._world_size = joined_ranks()
        share_rank_zeros(self.model)
        for module in self.model.modules():  # `load_policy` gives eval mode, in which cuDNN's RNNs have no backward.
            if isinstance(module, nn.RNNBase) and not module.dropout:
                module.train()

        networks = {role: network for role, network in self._networks().items() if role in ROLES}
        is_known, shape = self._loss_is_ours(), fake_batch["steps"].shape
        self._inputs = BatchInputs(fake_batch, networks, device, self.executor.captures, keep_all=not is_known)
        self._minibatches = minibatches = Minibatches(
            networks, shape, device, config.num_mini_batches, config.sequence_length, not is_known
        )
        dtype = torch.bfloat16 if config.use_mixed_precision else torch.float32
        loop = choose_loop(rnn_kernel, list(cores_of(networks).values()), minibatches.size, dtype)
        self._unroller = Unroller(loop, compile)
        self._gradient = GradientStep(
            FlatOptimizer(
                self._trained(), config.optimizer, config.learning_rate, config.max_grad_norm, config.joint_grad_norm
            ),
            *self._steps_and_passes(),
            self._schedule(),
            config.use_mixed_precision,
            self._world_size,
            compile,
        )
        self._compute_loss: Callable[[Minibatch], tuple[Tensor, Statistics]] = self.loss
        self._moments = torch.zeros(
            len(self.standardised) + len(self._measured), 3, 1, dtype=torch.float64, device=device
        )
        self._prepared: Statistics = {}
        self._warnings = DivergenceWarnings(list(networks_of(policy).values()) if model is None else [])

    def prepare(self, batch: TensorDict) -> dict[str, Tensor]:
        """Once per update. Entries [N, T, ...] become attributes of the minibatches, and single numbers are logged.

        An entry `valid` replaces the batch's, and so says which steps count.
        """
        return {}

    def loss(self, minibatch: Minibatch) -> tuple[Tensor, Statistics]:
        """The loss, and named statistics to log. `minibatch.mean` leaves out padding and invalid steps."""
        raise UsageError(f"{type(self).__name__} has no loss. Give it a method loss(minibatch).")

    def unroll(self, minibatch: Any) -> dict[str, Unrolled]:
        """The outputs of the policy's networks, by role. A second call on a minibatch costs nothing."""
        if not self._networks():
            raise UsageError(
                f"{type(self).__name__} trains a model that is no part of the policy, so there is nothing to unroll. "
                "Call self.model on minibatch.obs, or use ic.unroll."
            )
        if minibatch.unrolled is None:
            is_init = minibatch.is_init if minibatch.recurrent else minibatch.ids  # Then only its shape counts.
            minibatch.unrolled = self._unroller(self._networks(), minibatch.obs, minibatch.memory, is_init)
        return minibatch.unrolled

    @explaining_memory()
    @torch.no_grad()
    def update(self, batch: TensorDict) -> dict[str, float]:
        """Learn from one batch, which is left as it is. It costs one host read."""
        self._learn(batch)
        return self._warnings.read(self._statistics(), self._gradient.optimizer.learning_rate)

    def _learn(self, batch: TensorDict) -> None:
        given = self._inputs.accept(batch)
        self.capture()
        self._inputs.load(given)
        self._before_graphs(batch)
        if not self.executor.captures:
            self._gradient.optimizer.bind()
        self._minibatches.shuffle(self._generator)
        run = self.executor.run
        if self._world_size == 1:
            run(self._prepare)
            for _ in range(self._gradient.steps):
                run(self._minibatch)
        else:  # A graph cannot hold an all-reduce, so each is cut in two.
            run(self._load_entries)
            dist.all_reduce(self._moments)
            run(self._standardise)
            for _ in range(self._gradient.steps):
                run(self._backward)
                dist.all_reduce(self._gradient.shared)
                run(self._step)
        self._after_graphs(batch)

    @explaining_memory()
    @torch.no_grad()
    def capture(self) -> None:
        """Capture the graphs on made-up data, unless they are current. It changes nothing."""
        lent: list[Tensor] = []

        def functions() -> list[Callable[[], None]]:
            self._gradient.optimizer.bind()
            if self.executor.captures:
                lent.extend(self._inputs.make_up(self.policy.actor.distribution))
                with undone(self.executor.device):  # `prepare` may keep running statistics.
                    entries = self.prepare(self._inputs.batch())
                self._load(entries)
                self._scale_entries()
            if self._world_size == 1:
                return [self._prepare, self._minibatch]
            return [self._load_entries, self._standardise, self._backward, self._step]

        try:
            self.executor.ensure(functions, self, self._inputs.leaves)
        finally:
            for buffer in lent:
                buffer.zero_()

    def executors(self) -> list[Executor]:
        return [self.executor]

    def _prepare(self) -> None:
        self._load_entries()
        self._standardise()

    def _load_entries(self) -> None:
        self._load(self.prepare(self._inputs.batch()))

    def _load(self, prepared: Mapping[str, Tensor]) -> None:
        if not isinstance(prepared, Mapping):
            raise UsageError(f"{type(self).__name__}.prepare must return a dict of tensors.")
        entries = dict(prepared)
        for name in [name for name, x in entries.items() if isinstance(x, Tensor) and x.dim() == 0]:
            if name not in self._prepared:
                self._prepared[name] = torch.zeros((), device=self.executor.device)
            self._prepared[name].copy_(entries.pop(name))
        batch = self._inputs.leaves
        self._minibatches.load(entries, entries.pop("valid", batch["steps", "valid"]), batch)
        for name, moments in zip((*self.standardised, *self._measured), self._moments):
            moments.copy_(self._minibatches.moments(name).sum(1, keepdim=True))
        self._gradient.begin()

    def _standardise(self) -> None:
        if self._measured:
            self._take_in(*self._moments[len(self.standardised) :, :, 0])
        self._scale_entries()

    def _scale_entries(self) -> None:
        minibatches = self._minibatches
        for name, moments in zip(self.standardised, self._moments):
            minibatches.standardise(name, minibatches.moments(name) if self._standardises_each_minibatch() else moments)
        minibatches.scale_weights()

    def _minibatch(self) -> None:
        self._backward()
        self._step()

    def _backward(self) -> None:
        self._gradient.backward(self._passes())

    def _step(self) -> None:
        self._gradient.apply()
        if self._trains_the_policy:
            self.policy.actor.distribution.keep_in_range()

    def _networks(self) -> dict[str, Network]:
        return with_auxiliary(self.policy) if self._trains_the_policy else {}

    def _trained(self) -> nn.Module:
        return self.model

    def _take_in(self, *moments: Tensor) -> None:
        """For each of `_measured`: its count, its sum and its sum of squares."""

    def _before_graphs(self, batch: TensorDict) -> None:
        """For work on the batch that a graph cannot hold."""

    def _after_graphs(self, batch: TensorDict) -> None:
        if self.model is self.policy:
            self.policy.version += 1
            self.policy.update_normalizer(batch, **{"distributed": True} if self._world_size > 1 else {})

    def _steps_and_passes(self) -> tuple[int, int]:
        """The gradient steps of an update, and the passes whose gradients add up to one of them."""
        return self.config.num_learning_epochs * self._minibatches.count, self._minibatches.passes

    def _passes(self) -> Iterable[Loss]:
        passes = self._minibatches.passes_of(self._inputs.leaves, self._gradient.index)
        return (partial(self._compute_loss, passes.pop(0)) for _ in range(len(passes)))

    def _loss_is_ours(self) -> bool:
        """Ours reads only what the networks read, and can be split into passes. Another loss may not."""
        return False

    def _schedule(self) -> Schedule | None:
        return None

    def _standardises_each_minibatch(self) -> bool:
        return False

    def _statistics(self) -> Statistics:
        return self._gradient.means() | self._prepared

    @property
    def learning_rate(self) -> float:
        return float(self._gradient.optimizer.learning_rate)

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        check_number("learning_rate", value)
        self._gradient.optimizer.learning_rate.fill_(value)

    def __setattr__(self, name: str, value: Any) -> None:
        settings = self._config_class.__dataclass_fields__
        is_the_users = name in self._config_class.OPTIONS and not type(self).__module__.startswith("isaac_collect.")
        if name in settings and not hasattr(type(self), name) and not is_the_users:
            free = " and ".join(setting for setting in settings if hasattr(type(self), setting))
            raise UsageError(f"{name} is fixed when {type(self).__name__} is built. Only {free} can be changed.")
        super().__setattr__(name, value)

    def state_dict(self) -> dict[str, Any]:
        """All that the next update depends on, but for the policy."""
        state = {"optimizer": self._gradient.optimizer.state_dict(), "generator": self._generator.get_state()}
        return state if self.model is self.policy else state | {"model": snapshot(self.model.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """It writes in place, so the graphs need no new capture."""
        check_state(type(self).__name__, state, "optimizer")
        if self.model is not self.policy and not load_if_it_fits(self.model, state["model"]):
            raise UsageError(f"The saved {type(self).__name__} has another size. Keep the settings that shape it.")
        self._gradient.optimizer.load_state_dict(state["optimizer"])
        load_generator(self._generator, state["generator"])

    def take_over(self, state: Mapping[str, Any]) -> None:
        """For fine-tuning: what another run's learner has trained, as far as it fits. Settings and counts stay ours."""
        if self.model is not self.policy and not load_if_it_fits(self.model, state.get("model", {})):
            log.info("The weights come without a model of this size for %s, so that starts anew.", type(self).__name__)
        elif self.model is not self.policy:
            self.load_moments(state["optimizer"])

    def load_moments(self, optimizer_state: Mapping[str, Any]) -> bool:
        """Take over another run's optimizer, if it fits. Without its moments, the first steps are too large."""
        return self._gradient.optimizer.load_moments(optimizer_state)
