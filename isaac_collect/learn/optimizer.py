"""An optimizer on one flat buffer, and its learning-rate schedule. Neither reads the device.

Unlike torch.optim, it is the same on every device, and can skip a gradient that is not finite without a host read.
Tests compare the two.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from isaac_collect.policy.estimator import StateEstimator
from isaac_collect.utils.errors import UsageError

_HIGHEST_RATE = 1e-2  # rsl_rl's and rl_games' cap on an adaptive rate
_FACTOR = 1.5  # by which a schedule lowers or raises the rate


@dataclass(frozen=True)
class Schedule:
    """Steers the rate so that a statistic, which measures how far the update has come, stays near `target`.

    The hooks get the statistic of a gradient step, and that step's number within the update.
    """

    statistic: str
    target: float

    def before_step(self, rate: Tensor, kl: Tensor, index: Tensor) -> None:
        pass

    def after_step(self, rate: Tensor, kl: Tensor, index: Tensor) -> None:
        pass

    def _steer(self, rate: Tensor, lowest: float, too_large: Tensor, too_small: Tensor) -> None:
        """Lowers or raises `rate` in place, by rsl_rl's and rl_games' factor. The flags judge the statistic."""
        lower = (rate / _FACTOR).clamp(min=lowest)
        higher = (rate * _FACTOR).clamp(max=_HIGHEST_RATE)
        torch.where(too_large, lower, torch.where(too_small, higher, rate), out=rate)


OPTIMIZERS = ("adam", "adamw", "sgd", "rmsprop")
# torch.optim's defaults
_BETAS = (0.9, 0.999)
_EPSILON = 1e-8
_WEIGHT_DECAY = 0.01
_RMSPROP_ALPHA = 0.99


def modules_with_own_optimizer(model: nn.Module) -> list[StateEstimator]:
    """Returns the submodules that a learner of their own trains. The optimizer of `model` leaves them alone."""
    return [part for part in model.modules() if part is not model and isinstance(part, StateEstimator)]


def _clipping_groups(model: nn.Module) -> list[dict[str, nn.Parameter]]:
    """Returns the actor's parameters, the critic's, and any others. A shared one is in the first group only."""
    excluded = {id(p) for part in modules_with_own_optimizer(model) for p in part.parameters()}
    names = {id(p): name for name, p in model.named_parameters() if p.requires_grad and id(p) not in excluded}
    modules = [m for m in (getattr(model, "actor", None), getattr(model, "critic", None), model) if m is not None]
    groups = [{names.pop(id(p)): p for p in module.parameters() if id(p) in names} for module in modules]
    return [group for group in groups if group]


class FlatOptimizer:
    """Gradient clipping and the optimizer, on one flat buffer and without a host read.

    torch.optim takes a call per parameter or a fused CUDA kernel. These few ops are the same on every device, compile
    into one pass, and can skip a step whose gradient is not finite.
    """

    def __init__(
        self,
        model: nn.Module,
        kind: str,  # one of OPTIMIZERS
        learning_rate: float,
        max_grad_norm: float | None,
        joint_norm: bool = False,
        weight_decay: float | None = None,
    ) -> None:
        self._model = model
        self._kind = kind
        self._max_grad_norm = max_grad_norm
        if weight_decay is None:
            weight_decay = _WEIGHT_DECAY if kind == "adamw" else 0.0
        self._weight_decay = weight_decay
        groups = _clipping_groups(model)
        if not groups:
            raise UsageError(f"{type(model).__name__} has no parameter to train. Unfreeze some.")
        self._shapes = {name: p.shape for group in groups for name, p in group.items()}
        self._group_sizes = [sum(p.numel() for p in group.values()) for group in groups]
        self.size = sum(self._group_sizes)
        self.device = next(iter(groups[0].values())).device
        if joint_norm:
            self._group_sizes = [self.size]
        self._exp_avg, self._exp_avg_sq, self._delta = (torch.zeros(self.size, device=self.device) for _ in range(3))
        self._deltas = list(self._by_name(self._delta).values())
        # Of shape [1], since Dynamo takes a 0-d float64 tensor on a CPU for a Python number, and drops writes to it.
        self._step = torch.zeros(1, dtype=torch.float64, device=self.device)
        self.learning_rate = torch.full((1,), learning_rate, dtype=torch.float64, device=self.device)
        self._betas = torch.tensor(_BETAS, dtype=torch.float64, device=self.device)
        self._one_minus_betas = (1 - self._betas).float()  # the weights of a new gradient in the two moments
        self._zero = torch.zeros((), device=self.device)
        self.by_parameter: dict[str, Tensor] = {}  # flat, for the options that `vary` has changed
        self._varied: dict[str, Mapping[str, float]] = {}
        self.bind()

    def vary(self, option: str, values: Mapping[str, float]) -> None:
        """Gives each parameter, by name, its own rate_factor, weight_decay or extra_steps. No state_dict holds them.

        `rate_factor` multiplies the learning rate. `extra_steps` adds to the step count of Adam's bias correction.
        """
        default = {"rate_factor": 1.0, "weight_decay": self._weight_decay, "extra_steps": 0.0}[option]
        values = {name: values[name] for name in self._shapes}
        if values == self._varied.get(option, dict.fromkeys(values, default)):
            return
        self._varied[option] = values
        flat = self.by_parameter.setdefault(option, torch.empty_like(self._delta))
        for name, part in self._by_name(flat).items():
            part.fill_(values[name])

    def named_parameters(self) -> Iterable[tuple[str, Tensor]]:
        return zip(self._shapes, self.parameters)

    def varied(self, option: str) -> Mapping[str, float]:
        return self._varied.get(option, {})

    def bind(self) -> None:
        """Finds the parameters again, since a user may have replaced some."""
        self.parameters = [p for group in _clipping_groups(self._model) for p in group.values()]
        same_shapes = [p.shape for p in self.parameters] == list(self._shapes.values())
        same_types = all(p.device == self.device and p.dtype == torch.float32 for p in self.parameters)
        if not (same_shapes and same_types):
            raise UsageError(
                "The policy's trainable parameters have changed in shape, dtype or device. Build a new learner."
            )

    def compute_delta(self, grad: Tensor) -> Tensor:
        """Works out the step. Returns the gradient's norm: if that is not finite, the step is skipped."""
        grad, norm = self._clipped(grad)
        is_taken = norm < torch.inf
        if self._kind != "adamw" and (self._weight_decay or "weight_decay" in self.by_parameter):
            grad = grad + self._weight_decay_term()
        grad = torch.where(is_taken, grad, self._zero)
        self._step.add_(is_taken)
        rate = self.learning_rate[0] * is_taken
        direction = self._direction(grad, is_taken)
        if self._kind == "adamw":
            direction = direction + self._weight_decay_term()
        if "rate_factor" in self.by_parameter:
            direction = direction * self.by_parameter["rate_factor"]
        torch.mul(direction, rate, out=self._delta)
        return norm

    def _clipped(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradient with each group clipped by its own norm, and the norm of all before clipping."""
        parts = grad.split(self._group_sizes)
        norms = torch.stack([torch.linalg.vector_norm(part) for part in parts])
        if self._max_grad_norm is not None:
            excess = ((norms + 1e-6) / self._max_grad_norm).clamp(min=1.0)
            grad = torch.empty_like(grad)
            for part, factor, clipped in zip(parts, excess.unbind(), grad.split(self._group_sizes)):
                torch.div(part, factor, out=clipped)
        return grad, torch.linalg.vector_norm(norms)

    def _direction(self, grad: Tensor, is_taken: Tensor) -> Tensor:
        """Returns the step for a rate of 1. It updates the moments, unless the step is skipped."""
        if self._kind == "sgd":
            return grad
        if self._kind == "rmsprop":
            self._exp_avg_sq.lerp_(grad.square(), is_taken * (1 - _RMSPROP_ALPHA))
            return grad / (self._exp_avg_sq.sqrt() + _EPSILON)
        first_weight, second_weight = self._one_minus_betas * is_taken
        self._exp_avg.lerp_(grad, first_weight)
        self._exp_avg_sq.lerp_(grad.square(), second_weight)
        first_bias, second_bias = self._bias_corrections()
        return self._exp_avg / first_bias / ((self._exp_avg_sq / second_bias).sqrt() + _EPSILON)

    def _bias_corrections(self) -> Tensor:
        if "extra_steps" not in self.by_parameter:
            return 1 - self._betas ** self._step.clamp(min=1)
        steps = self._step + self.by_parameter["extra_steps"]  # Counts differ if a parameter was frozen for a time.
        return (1 - self._betas[:, None] ** steps.clamp(min=1)).float()

    def _weight_decay_term(self) -> Tensor:
        decay = self.by_parameter.get("weight_decay", self._weight_decay)
        return decay * torch.cat([p.reshape(-1) for p in self.parameters])

    def apply_delta(self) -> None:
        torch._foreach_sub_(list(self.parameters), self._deltas)

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Returns a view of `flat` for each parameter, in its shape."""
        parts = flat.split([shape.numel() for shape in self._shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": self._kind,
            "exp_avg": self._by_name(self._exp_avg.clone()),
            "exp_avg_sq": self._by_name(self._exp_avg_sq.clone()),
            "step": self._step[0].clone(),
            "learning_rate": self.learning_rate[0].clone(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self.load_moments(state):
            raise UsageError("The saved optimizer belongs to a policy of another size. Use the same policy settings.")
        self.learning_rate.copy_(state["learning_rate"])

    def load_moments(self, state: Mapping[str, Any]) -> bool:
        """Loads the moments, and returns True, if `state` covers every parameter. Otherwise it changes nothing.

        The moments of another kind of optimizer become zero.
        """
        if "exp_avg" not in state:  # Old checkpoints have only flat vectors, in the order of the parameters.
            if state["first_moment"].shape != (self.size,):
                return False
            named = {
                "exp_avg": self._by_name(state["first_moment"]),
                "exp_avg_sq": self._by_name(state["second_moment"]),
            }
            state = {**state, **named}
        if any(getattr(state["exp_avg"].get(name), "shape", None) != shape for name, shape in self._shapes.items()):
            return False
        # Adam and AdamW have the same moments.
        is_same_kind = state.get("kind", self._kind).removesuffix("w") == self._kind.removesuffix("w")
        for moment, flat in (("exp_avg", self._exp_avg), ("exp_avg_sq", self._exp_avg_sq)):
            for name, part in self._by_name(flat).items():
                if is_same_kind:
                    part.copy_(state[moment][name])
                else:
                    part.zero_()
        self._step.fill_(float(state["step"]) if is_same_kind else 0.0)
        return True
