"""Reads what passes through a task's managers, for `sim2sim`: each raw observation term, and each action's targets."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isaac_collect.sims.description import action_terms, describe_action, observation_terms
from isaac_collect.sims.internals import internal
from isaac_collect.utils.imports import package_of
from isaac_collect.utils.patching import hooked, replaced
from isaac_collect.utils.tensors import Key


class Taps(NamedTuple):
    """The values of the last step."""

    raw: dict[Key, Tensor]  # by (group, term): before the clip, the scale and the history
    targets: dict[str, tuple[list[str] | None, Tensor]]  # by action term: its joints, and their targets [N, joints]


@contextmanager
def tapped(env: Any) -> Iterator[Taps]:
    """Yields the taps. Meanwhile the observations have no noise and no delay."""
    taps = Taps({}, {})
    manager = env.observation_manager
    with ExitStack() as stack:
        for group in manager.active_terms:
            for name, config in observation_terms(env, group).items():
                # The noise is applied to just the value that a controller is given, so a tap takes its place.
                tap = _as_noise(manager, partial(_keep, taps.raw, (group, name)))
                stack.enter_context(replaced(config, "noise", tap))
                if getattr(config, "delay_max_lag", 0):
                    stack.enter_context(replaced(config, "delay_max_lag", 0))
        no_delays: dict[str, dict] = {group: {} for group in manager.active_terms}
        stack.enter_context(replaced(manager, "_group_obs_term_delay_buffer", no_delays))
        for name, term in action_terms(env).items():
            described = describe_action(name, term)
            if described["kind"] != "undescribed":
                note = partial(_note_targets, taps, name, term, described)
                stack.enter_context(hooked(term, "process_actions", note))
        yield taps


def _keep(raw: dict[Key, Tensor], key: Key, value: Tensor, *_: Any) -> Tensor:
    raw[key] = value.clone()
    return value


def _as_noise(manager: Any, tap: Callable[..., Tensor]) -> Any:
    if any(package_of(cls.__module__) == "mjlab" for cls in type(manager).__mro__):
        base = importlib.import_module("mjlab.utils.noise").NoiseCfg
        return type("Tap", (base,), {"apply": staticmethod(tap)})()
    noise = importlib.import_module("isaaclab.utils.noise").NoiseCfg()
    noise.func = tap
    return noise


def _note_targets(taps: Taps, name: str, term: Any, described: dict, process_actions: Any, actions: Tensor) -> None:
    """Has the term process its actions with the nominal offset. A randomised one stands for a robot's calibration."""
    with replaced(term, "_offset", _nominal_offset(term, described)):
        process_actions(actions)
    taps.targets[name] = described["joint_names"], internal(term, "_processed_actions").clone()


def _nominal_offset(term: Any, described: dict) -> Any:
    offset = internal(term, "_offset")
    if isinstance(offset, Tensor) and not (offset == offset[:1]).all():
        return torch.tensor(described["offset"], device=offset.device)
    return offset
