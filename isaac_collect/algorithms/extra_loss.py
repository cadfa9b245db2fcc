"""PPO's `extra_loss`: what the user's function sees, and what becomes of its result."""

from collections.abc import Callable, Mapping
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from isaac_collect.errors import UsageError
from isaac_collect.learn.gradient_step import Statistics, is_scalar
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.policy.unroll import Unrolled
from isaac_collect.tensors import flatten, nest

ExtraLoss = Callable[[Any, TensorDict], Tensor | Mapping[str, Tensor]]


def extra_terms(function: ExtraLoss, policy: Any, minibatch: Minibatch, unrolled: dict[str, Unrolled]) -> Statistics:
    """The sum, as `extra_loss`, and each named term below that."""
    result: Any = function(policy, _as_tensordict(policy.actor.distribution, minibatch, unrolled))
    terms = {f"extra_loss/{name}": x for name, x in result.items()} if hasattr(result, "items") else {}
    parts = list(terms.values()) or [result]
    if not all(map(is_scalar, parts)):
        raise UsageError("extra_loss must return a tensor with one element, or a dict of them. End each with .mean().")
    return {"extra_loss": sum((x.reshape(()) for x in parts[1:]), parts[0].reshape(()))} | terms


def _as_tensordict(distribution: Any, minibatch: Minibatch, unrolled: dict[str, Unrolled]) -> TensorDict:
    """With the networks' new outputs. Its entries share one shape, so memory repeats over time."""
    params, memory, shape = unrolled["actor"].output, flatten(minibatch.memory), minibatch.weight.shape
    entries = {name: getattr(minibatch, name) for name in (*minibatch.entries(), "advantage", "value_target")}
    entries |= {
        "new_action": distribution.mode(params),
        "new_action_params": params,
        "new_value": unrolled["critic"].output.squeeze(-1),
        "new_log_prob": distribution.log_prob(params, entries["action"]),
        "extras": {role: result.extras for role, result in unrolled.items() if result.extras},
        "memory": nest({key: x.unsqueeze(1).expand(*shape, *x.shape[1:]) for key, x in memory.items()}),
    }
    return TensorDict(nest(flatten(entries)), shape, params.device)
