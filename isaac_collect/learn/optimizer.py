"""Clipping, the adaptive learning rate and the optimizer, on one flat buffer and without a host read.

torch.optim takes a call per parameter or a fused CUDA kernel. These few ops are the same on every device, compile into
one pass, and can skip a step whose gradient is not finite.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from isaac_collect.errors import UsageError
from isaac_collect.learn.config import PPOConfig
from isaac_collect.policy.actor_critic import ActorCritic

_BETAS, _EPSILON, _WEIGHT_DECAY, _RMSPROP_ALPHA = (0.9, 0.999), 1e-8, 0.01, 0.99  # torch.optim's defaults
LOWEST_RATE, _HIGHEST_RATE, _RATE_FACTOR = 1e-5, 1e-2, 1.5  # rsl_rl's schedule


def clipping_groups(policy: ActorCritic) -> list[list[nn.Parameter]]:
    """The actor's parameters, the critic's, and any others. One that is shared counts as the first one's."""
    seen: set[int] = set()
    groups = []
    for module in (policy.actor, policy.critic, policy):
        groups.append([p for p in module.parameters() if p.requires_grad and id(p) not in seen])
        seen.update(map(id, groups[-1]))
    return [group for group in groups if group]


class FlatOptimizer:
    def __init__(self, policy: ActorCritic, config: PPOConfig) -> None:
        self._config = config
        groups = clipping_groups(policy)
        self._shapes = [p.shape for group in groups for p in group]
        self._group_sizes = [sum(p.numel() for p in group) for group in groups]
        device, size = policy.version.device, sum(self._group_sizes)
        self.message = torch.zeros(size + 1, device=device)  # the gradient, then the KL: one all-reduce carries both
        self._first, self._second = torch.zeros(size, device=device), torch.zeros(size, device=device)
        # Of shape [1], since Dynamo takes a 0-d float64 tensor on a CPU for a Python number, and drops writes to it.
        self._step = torch.zeros(1, dtype=torch.float64, device=device)
        self._rate = torch.full((1,), config.learning_rate, dtype=torch.float64, device=device)
        self.state = {
            "first_moment": self._first,
            "second_moment": self._second,
            "step": self._step[0],
            "learning_rate": self._rate[0],
        }
        self._change = torch.zeros(size, device=device)
        self._changes = [x.view(s) for x, s in zip(self._change.split([s.numel() for s in self._shapes]), self._shapes)]
        self.bind(policy)

    def bind(self, policy: ActorCritic) -> None:
        """Find the parameters again, since a user may have replaced some."""
        self.parameters = [p for group in clipping_groups(policy) for p in group]
        if [p.shape for p in self.parameters] != self._shapes or any(
            p.device != self.message.device or p.dtype != torch.float32 for p in self.parameters
        ):
            raise UsageError(
                "The policy's trainable parameters have changed in shape, dtype or device. Build a new PPO."
            )

    def add_gradient(self, gradients: Sequence[Tensor], kl: Tensor, first: bool) -> None:
        parts = [*(g.reshape(-1) for g in gradients), kl.reshape(1)]
        if first:
            torch.cat(parts, out=self.message)
        else:
            self.message += torch.cat(parts)

    def compute_change(self, turn: Tensor) -> Tensor:
        """Work out the step from the gradient in `message`. Returns whether it is skipped."""
        config, rate = self._config, self._rate
        parts, kl = self.message[:-1].split(self._group_sizes), self.message[-1]
        norms = torch.stack([torch.linalg.vector_norm(part) for part in parts])
        sound = norms.sum() < torch.inf
        scales = (config.max_grad_norm / (norms + 1e-6)).clamp(max=1.0)
        gradient = torch.cat([part * scale for part, scale in zip(parts, scales.unbind())]).nan_to_num(0.0, 0.0, 0.0)

        if config.schedule == "adaptive" and config.desired_kl is not None:
            lower, higher = (
                (rate / _RATE_FACTOR).clamp(min=LOWEST_RATE),
                (rate * _RATE_FACTOR).clamp(max=_HIGHEST_RATE),
            )
            # On an update's first turn the policy has not moved, and any KL is rounding.
            too_small = (kl < config.desired_kl / 2) & (kl > 0) & (turn[0] > 0)
            rate.copy_(torch.where(kl > 2 * config.desired_kl, lower, torch.where(too_small, higher, rate)))

        taken = sound.float()  # A skipped step leaves the moments as they are.
        self._step.add_(taken)
        first, second, step = self._first, self._second, self._step[0].clamp(min=1)
        if config.optimizer == "sgd":
            direction = gradient
        elif config.optimizer == "rmsprop":
            second.lerp_(gradient.square(), taken * (1 - _RMSPROP_ALPHA))
            direction = gradient / (second.sqrt() + _EPSILON)
        else:
            first.lerp_(gradient, taken * (1 - _BETAS[0]))
            second.lerp_(gradient.square(), taken * (1 - _BETAS[1]))
            spread = (second / (1 - _BETAS[1] ** step)).sqrt() + _EPSILON
            direction = first / spread / (1 - _BETAS[0] ** step)
        if config.optimizer == "adamw":
            direction = direction + _WEIGHT_DECAY * torch.cat([p.reshape(-1) for p in self.parameters])
        self._change.copy_(direction * (rate[0] * taken))
        return ~sound

    def apply_change(self) -> None:
        torch._foreach_sub_(list(self.parameters), self._changes)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if state["first_moment"].shape != self._change.shape:
            raise UsageError("The saved optimizer belongs to a policy of another size. Use the same policy settings.")
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    def forget(self) -> None:
        for tensor in (self._first, self._second, self._step):
            tensor.zero_()

    def adopt(self, adam: Mapping[str, Mapping[str, Tensor]], policy: ActorCritic) -> None:
        """Take over the state of a torch.optim.Adam, by parameter name. Without it, the first steps are too large."""
        names = {id(parameter): name for name, parameter in policy.named_parameters()}
        entries = [adam[names[id(p)]] for p in self.parameters if names[id(p)] in adam]
        if len(entries) == len(self.parameters):
            self._first.copy_(torch.cat([entry["exp_avg"].flatten() for entry in entries]))
            self._second.copy_(torch.cat([entry["exp_avg_sq"].flatten() for entry in entries]))
            self._step.fill_(float(entries[0]["step"]))
