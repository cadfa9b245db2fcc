"""Makes a simulator draw the same commands, pushes and noise for an episode, whatever the policy does.

A simulator draws for all envs that are due at once, from one stream. So an env that falls would change the others'
draws, both by those of its reset and by its new timers. Here, a reset has a stream of its own and keeps the timers.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from isaac_collect.sims.episode_logs import as_indices
from isaac_collect.sims.internals import internal
from isaac_collect.sims.scene_state import command_terms
from isaac_collect.utils.patching import hooked
from isaac_collect.utils.rng import global_streams, load_global_streams
from isaac_collect.utils.tensors import Key

_MANAGERS = {"events": "event_manager", "rewards": "reward_manager", "terminations": "termination_manager"}


def _event_timers(env: Any) -> list[tuple[Any, Tensor]]:
    """Returns each interval event's config, and the time until it is due."""
    manager = getattr(env, "event_manager", None)
    if manager is None:
        return []
    configs = internal(manager, "_mode_term_cfgs").get("interval", [])
    return list(zip(configs, internal(manager, "_interval_term_time_left")))


def redraw_event_timers(env: Any) -> None:
    """Some timers run on through a reset, and would carry over what happened before."""
    for config, timer in _event_timers(env):
        timer.uniform_(*config.interval_range_s)


@contextmanager
def resets_apart(env: Any, pauses_commands: bool) -> Iterator[None]:
    """With `pauses_commands`, the simulator does not count down a command's timer on the step of its reset."""
    device = torch.device(env.device)

    def reset(original: Callable[..., Any], env_ids: Any = None, **options: Any) -> None:
        streams = global_streams(device)
        commands = [term.time_left.clone() for term in command_terms(env).values()]
        events = [timer.clone() for _, timer in _event_timers(env)]
        original(env_ids, **options)
        for term, time_left in zip(command_terms(env).values(), commands):
            if pauses_commands:
                time_left[as_indices(env, env_ids)] -= env.step_dt
            term.time_left.copy_(time_left)
        for (_, timer), time_left in zip(_event_timers(env), events):
            timer.copy_(time_left)
        load_global_streams(streams, device)

    with hooked(env, "_reset_idx", reset):
        yield


def keeping_settings(env: Any, keys: list[Key]) -> Callable[[], None]:
    """Notes these settings of the terms as they are now, and returns what puts them back after a curriculum."""
    kept = [(key, copy.deepcopy(_entries(owner)[key[-1]])) for key in keys if (owner := _owner(env, key))]

    def put_back() -> None:
        for key, value in kept:
            _entries(_owner(env, key))[key[-1]] = copy.deepcopy(value)

    return put_back


def _entries(config: Any) -> dict[str, Any]:
    return config if isinstance(config, dict) else vars(config)


def _owner(env: Any, key: Key) -> Any:
    """Returns the part of a live term's config that holds a setting, or None if the key names no such setting."""
    if len(key) < 3:
        return None
    kind, name, *path, _ = key
    if kind == "commands" and name in command_terms(env):
        config = command_terms(env)[name].cfg
    elif kind in _MANAGERS and hasattr(env, _MANAGERS[kind]):
        config = getattr(env, _MANAGERS[kind]).get_term_cfg(name)
    else:
        return None
    return reduce(lambda node, part: _entries(node)[part], path, config)
