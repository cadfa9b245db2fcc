"""`extra_loss`: a user's function, whose result is added to each minibatch's loss."""

from typing import Any

from tensordict import TensorDict

from isaac_collect.algorithms.ppo.config import ExtraLoss
from isaac_collect.learn.minibatches import Minibatch
from isaac_collect.learn.update import Statistics, is_scalar
from isaac_collect.policy.actor_critic import Policy
from isaac_collect.policy.distributions import Distribution
from isaac_collect.policy.unroll import Unrolled
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import flatten, nest


def extra_terms(function: ExtraLoss, policy: Policy, minibatch: Minibatch, unrolled: dict[str, Unrolled]) -> Statistics:
    """Returns the function's sum as `extra_loss`, and each named term as `extra_loss/<name>`."""
    result: Any = function(policy, _as_tensordict(policy.actor.distribution, minibatch, unrolled))
    terms: Statistics = {}
    if hasattr(result, "items"):
        terms = {f"extra_loss/{name}": x for name, x in result.items()}
    parts = list(terms.values()) or [result]
    if not all(map(is_scalar, parts)):
        raise UsageError("extra_loss must return a tensor with one element, or a dict of them. End each with .mean().")
    first, *rest = (x.reshape(()) for x in parts)
    return {"extra_loss": sum(rest, first)} | terms


def _as_tensordict(distribution: Distribution, minibatch: Minibatch, unrolled: dict[str, Unrolled]) -> TensorDict:
    """Returns the minibatch with the networks' new outputs. Entries share one shape, so memory repeats over time."""
    params = unrolled["actor"].output
    memory = flatten(minibatch.memory)
    shape = minibatch.weight.shape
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
