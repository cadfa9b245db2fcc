"""Reads the metrics that a simulator logs at a reset, for each episode apart.

A simulator logs one mean over all envs that reset together. So here, it is made to reset them one at a time. That is
exact for any term, a user's too.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from isaac_collect.utils.patching import hooked

_PREFIXES = ("Episode_Metrics/", "Metrics/")


def as_indices(env: Any, env_ids: Any) -> Tensor:
    if isinstance(env_ids, Tensor):
        return env_ids
    return torch.arange(env.num_envs, device=env.device)[slice(None) if env_ids is None else env_ids]


@contextmanager
def logging_each_episode(env: Any, wanted: Tensor) -> Iterator[dict[str, Tensor]]:
    """Yields the metrics [N] by name. They are set for the `wanted` envs that are reset within the block."""
    metrics: dict[str, Tensor] = {}

    def note(index: Tensor, log: dict[str, Any]) -> None:
        for name, value in log.items():
            is_a_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
            if is_a_number and not name.startswith("Episode_Termination/"):  # `Env.terminations` has those.
                for prefix in _PREFIXES:
                    name = name.removeprefix(prefix)
                name = name.replace("/", ".")
                if name not in metrics:
                    metrics[name] = torch.full((env.num_envs,), torch.nan, device=env.device)
                metrics[name][index] = torch.as_tensor(value).to(metrics[name]).reshape(())

    def one_at_a_time(reset: Callable[..., Any], env_ids: Any = None, **options: Any) -> Any:
        ids = as_indices(env, env_ids)
        others = ids[~wanted[ids]]
        result = reset(others, **options) if len(others) else None
        for index in ids[wanted[ids]].unsqueeze(1):
            result = _noting_its_log(env, partial(reset, index, **options), partial(note, index))
        return result

    with ExitStack() as hooks:
        for owner, method in _loggers(env):
            hooks.enter_context(hooked(owner, method, one_at_a_time))
        yield metrics


def _loggers(env: Any) -> list[tuple[Any, str]]:
    """Returns the methods that log an episode's metrics. A direct env has no managers, and logs in its own reset."""
    if not hasattr(env, "reward_manager"):
        return [(env, "_reset_idx")]
    managers = (getattr(env, name, None) for name in ("command_manager", "metrics_manager"))
    return [(manager, "reset") for manager in managers if manager and manager.active_terms]


def _noting_its_log(env: Any, reset: Callable[[], Any], note: Callable[[dict[str, Any]], None]) -> Any:
    """Calls a reset, and notes what it returns and what it writes into the env's log."""
    earlier = env.extras.get("log", {})
    env.extras["log"] = {}
    result = reset()
    written = env.extras["log"]
    note(written | (result or {}))
    earlier.update(written)
    env.extras["log"] = earlier
    return result
