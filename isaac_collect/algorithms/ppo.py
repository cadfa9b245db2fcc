"""Proximal policy optimisation, with each minibatch as one graph."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.batch import below, check_batch
from isaac_collect.devices import load_generator, make_generator
from isaac_collect.errors import UsageError, check_number, check_state, explaining_memory
from isaac_collect.graphs.compiler import compiled
from isaac_collect.graphs.executor import Executor, in_turn
from isaac_collect.learn.alarms import Alarms
from isaac_collect.learn.config import PPOConfig
from isaac_collect.learn.gae import gae
from isaac_collect.learn.inputs import BatchInputs
from isaac_collect.learn.loss import TERMS, ExtraLoss, Loss
from isaac_collect.learn.minibatches import Minibatches
from isaac_collect.learn.optimizer import FlatOptimizer
from isaac_collect.policy.actor_critic import ROLES, ActorCritic
from isaac_collect.tensors import Leaves, dotted, flatten, snapshot


class PPO:
    """Learns from batches like `fake_batch`. The hyperparameters have rsl_rl's names and defaults.

    extra_loss: `(policy, minibatch) -> scalar`, added to each minibatch's loss inside the graph.
    rnn_kernel: "triton" or "torch", for the LSTM and GRU layers. "auto" is Triton on a GPU.
    Once torch.distributed is initialised, all ranks start from rank 0's weights and stay in step.
    """

    @explaining_memory()
    def __init__(
        self,
        policy: ActorCritic,
        fake_batch: TensorDict,
        extra_loss: ExtraLoss | None = None,
        execution: str = "auto",
        compile: bool = False,
        seed: int = 0,
        *,
        rnn_kernel: str = "auto",
        **hyperparameters: Any,
    ) -> None:
        check_batch(fake_batch)
        self.config = config = PPOConfig.from_settings(hyperparameters)
        self.policy, self._extra_loss = policy, extra_loss
        self._device = device = policy.version.device
        self._executor = Executor(execution, device, compile, made_up_data=True)
        self._generator = make_generator("ppo", seed, device)
        self._world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        if self._world_size > 1:
            for tensor in policy.state_dict().values():
                dist.broadcast(tensor, src=0)

        fake = {key: x for key, x in flatten(fake_batch).items() if isinstance(x, Tensor) and key[0] != "last_obs"}
        unread = [
            ("steps", "obs", *key) for key in policy.spec.obs if key not in policy.actor.inputs | policy.critic.inputs
        ]
        if extra_loss is None:
            fake = {key: x for key, x in fake.items() if key not in unread and key[:2] != ("steps", "next_obs")}
        self._inputs = BatchInputs(fake, device, fixed=self._executor.captures)

        for role in ROLES:
            memories = getattr(policy, role).fresh_memory(1), below(fake, "memory", role)
            ours, theirs = ({dotted(key): list(x.shape[1:]) for key, x in memory.items()} for memory in memories)
            if ours != theirs:
                raise UsageError(
                    f"The {role}'s memory is {ours}, and the batch's {theirs}. Use the collector's policy."
                )
        self._alarms = Alarms(policy)
        for module in policy.modules():  # `load_policy` gives eval mode, in which cuDNN's RNNs have no backward pass.
            if isinstance(module, torch.nn.RNNBase) and not module.dropout:
                module.train()

        num_envs, num_steps = fake_batch["steps"].shape
        self._minibatches = Minibatches(policy, num_envs, num_steps, config.num_mini_batches, extra_loss is not None)
        recurrent = self._minibatches.recurrent
        self._loss = Loss(policy, config, self._minibatches, extra_loss, compile, rnn_kernel)
        self._optimizer = FlatOptimizer(policy, config)
        self._compute_change = compiled(self._optimizer.compute_change, compile)
        count, passes, size = self._minibatches.ids.shape
        self._targets = torch.zeros(count, passes, 5, *([num_steps] if recurrent else []), size, device=device)
        self._moments = torch.zeros(3, dtype=torch.float64, device=device)  # of advantages: count, sum, sum of squares
        self._turn = torch.zeros(1, dtype=torch.int64, device=device)
        self._stats = torch.zeros(config.num_learning_epochs * count, len(TERMS) + 2, device=device)
        self._skipped = torch.zeros((), device=device)
        if self._executor.captures:
            self._capture()

    @property
    def learning_rate(self) -> float:
        return float(self._optimizer.state["learning_rate"])

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        check_number("learning_rate", value)
        self._optimizer.state["learning_rate"].fill_(value)

    @property
    def entropy_coef(self) -> float:
        return float(self._loss.entropy_coef)

    @entropy_coef.setter
    def entropy_coef(self, value: float) -> None:
        check_number("entropy_coef", value)
        self._loss.entropy_coef.fill_(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in PPOConfig.__dataclass_fields__ and not hasattr(PPO, name):
            raise UsageError(f"{name} is fixed when PPO is built. Only learning_rate and entropy_coef can be changed.")
        super().__setattr__(name, value)

    @explaining_memory()
    @torch.no_grad()
    def update(self, batch: TensorDict) -> dict[str, float]:
        """Learn from one batch, which is left as it is. It costs one host read."""
        given = self._inputs.accept(batch)
        self._capture()
        self._inputs.load(given)
        if not self._executor.captures:
            self._optimizer.bind(self.policy)
        self._minibatches.shuffle(self._generator)
        self._run("advantages", self._moments, "normalize")
        for _ in range(len(self._stats)):
            self._run("minibatch", self._optimizer.message, "step")
        self.policy.version += 1
        if self._world_size > 1:
            self.policy.update_normalizer(batch, distributed=True)
        else:
            self.policy.update_normalizer(batch)
        return self._report()

    def state_dict(self) -> dict[str, Any]:
        """All that the next update depends on, but for the policy."""
        return {
            "optimizer": snapshot(self._optimizer.state),
            "entropy_coef": self._loss.entropy_coef.clone(),
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state("PPO", state, "optimizer")
        self._optimizer.load_state_dict(state["optimizer"])
        self._loss.entropy_coef.copy_(state["entropy_coef"])
        load_generator(self._generator, state["generator"])

    def _run(self, before: str, shared: Tensor, after: str) -> None:
        """One graph; or with several ranks two, with an all-reduce between them."""
        self._executor.graphs[before]()
        if self._world_size > 1:
            dist.all_reduce(shared)
            self._executor.graphs[after]()

    def _estimate_advantages(self) -> None:
        steps, minibatches = below(self._inputs.leaves, "steps"), self._minibatches
        advantage, value_target = gae(steps, self.config.gamma, self.config.lam)
        valid = steps["valid",] & advantage.isfinite()  # A postproc can bring NaN that the collector never saw.
        columns = [torch.ones_like(advantage), advantage, value_target, steps["value",], steps["log_prob",]]
        table = torch.where(valid[..., None], torch.stack(columns, -1), 0.0)
        rows = minibatches.units(table)[minibatches.ids]  # [count, passes, size, (T,) 5]
        self._targets.copy_(rows.transpose(2, -1))
        self._targets[:, :, 0] *= minibatches.is_real.unsqueeze(2) if minibatches.recurrent else minibatches.is_real
        wide = table[..., 1].double()
        self._moments.copy_(torch.stack([valid.sum(), wide.sum(), wide.square().sum()]))
        self._turn.zero_()
        self._skipped.zero_()

    def _normalize_advantages(self) -> None:
        weight, advantage = self._targets[:, :, 0], self._targets[:, :, 1]
        within = list(range(1, weight.dim()))
        size = weight.sum(within, keepdim=True)
        count, total, squares = self._moments.unbind()
        if self.config.normalize_advantage_per_mini_batch:
            wide = (advantage * weight).double()
            count, total, squares = size, wide.sum(within, keepdim=True), wide.square().sum(within, keepdim=True)
        mean = total / count.clamp(min=1)
        std = ((squares - total * mean).clamp(min=0) / (count - 1).clamp(min=1)).sqrt()
        advantage.copy_(torch.where(weight > 0, (advantage - mean.float()) / (std.float() + 1e-8), 0.0))
        weight /= size.clamp(min=1)

    def _compute_gradient(self) -> None:
        optimizer, turn = self._optimizer, self._turn % self._minibatches.count
        pieces = zip(self._minibatches.ids.index_select(0, turn)[0], self._targets.index_select(0, turn)[0])
        collected: list[Tensor] = []
        for ids, targets in pieces:
            with torch.enable_grad(), self._precision():
                loss, stats = self._loss(self._inputs.leaves, ids, targets)
            gradients = torch.autograd.grad(loss, optimizer.parameters, allow_unused=True, materialize_grads=True)
            optimizer.add_gradient(gradients, stats[TERMS.index("kl")], first=not collected)
            collected.append(stats)
        if len(collected) > 1:
            stacked = torch.stack(collected)
            stats = stacked.sum(0)
            stats[len(TERMS)] = stacked[:, len(TERMS)].max()
        self._stats.index_copy_(0, self._turn % len(self._stats), stats.unsqueeze(0))

    def _precision(self) -> Any:
        if not self.config.use_mixed_precision:
            return nullcontext()
        # Cached casts of the weights would outlive a capture, and go stale with the first step.
        return torch.autocast(self._device.type, torch.bfloat16, cache_enabled=False)

    def _step(self) -> None:
        if self._world_size > 1:
            self._optimizer.message /= self._world_size
        self._skipped += self._compute_change(self._turn)
        self._optimizer.apply_change()
        self.policy.actor.distribution.keep_in_range()
        self._turn += 1

    @torch.no_grad()
    def _capture(self) -> None:
        lent: list[Tensor] = []

        def functions() -> dict[str, Callable[[], None]]:
            self._optimizer.bind(self.policy)
            if self._executor.captures:
                lent.extend(self._inputs.scramble(make_generator("warm-up", 0, self._device)))
                _make_consistent(self._inputs.leaves, self.policy)
                self._estimate_advantages()
                self._normalize_advantages()
            if self._world_size > 1:
                return {
                    "advantages": self._estimate_advantages,
                    "normalize": self._normalize_advantages,
                    "minibatch": self._compute_gradient,
                    "step": self._step,
                }
            return {
                "advantages": in_turn(self._estimate_advantages, self._normalize_advantages),
                "minibatch": in_turn(self._compute_gradient, self._step),
            }

        try:
            self._executor.ensure(functions, self.policy, self._extra_loss, self._inputs.leaves)
        finally:
            for buffer in lent:
                buffer.zero_()

    def _report(self) -> dict[str, float]:
        means, rate = self._stats.mean(0), self._optimizer.state["learning_rate"]
        singles = torch.stack([self._stats[0, len(TERMS)], rate, self._skipped, means[-1]])
        names = (*TERMS, "first_ratio_error", "learning_rate", "skipped_updates", "extra_loss")
        values = torch.cat([means[: len(TERMS)], singles, *self._alarms.outliers()]).tolist()
        report = dict(zip(names, values))
        self._alarms.review(report, values[len(names) :])
        if self._extra_loss is None:
            del report["extra_loss"]
        return report


def _make_consistent(batch: Leaves, policy: ActorCritic) -> None:
    """Mend made-up data so that every part of the loss has a gradient, and a faulty replay shows."""
    distribution, params = policy.actor.distribution, batch["steps", "action_params"]
    batch["steps", "valid"].fill_(True)
    batch["steps", "action"].copy_(distribution.mode(params))
    batch["steps", "log_prob"].copy_(distribution.log_prob(params, batch["steps", "action"]))
