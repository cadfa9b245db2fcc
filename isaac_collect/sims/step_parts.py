"""The parts of a simulator's step that can be replayed, as one table for each kind of env.

A part within another is replayed by itself only if the outer one is not, or if something else calls it. That confines
a refusal, and serves final observations and start states.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from isaac_collect.sims.internals import internal, release_series
from isaac_collect.sims.scene_state import command_terms
from isaac_collect.utils.imports import package_of

_TESTED = {"isaaclab": "3.0", "mjlab": "1.6"}
_RESET_MANAGERS = ("observation", "action", "reward", "metrics", "curriculum", "command", "event", "termination")


def _no_terms(name: str) -> list["Part"]:
    return []


class Part(NamedTuple):
    """A part of a step, which the step calls as `getattr(owner, method)`.

    inner: the parts that it calls.
    terms: gives the manager's terms as parts, for the name of a call.
    named_by: its first parameter, if each value of that makes a part of its own, as an event's mode does.
    """

    name: str
    owner: Any
    method: str
    inner: tuple["Part", ...] = ()
    terms: Callable[[str], list["Part"]] = _no_terms
    named_by: str | None = None

    def name_of_call(self, args: tuple, kwargs: dict[str, Any]) -> str:
        if self.named_by is None:
            return self.name
        return f"{self.name}/{args[0] if args else kwargs.get(self.named_by)}"


class Obstacle(NamedTuple):
    """Why an env cannot have step graphs, and what its user can do."""

    reason: str
    advice: str = "Drop step_graphs."


def _kind_of(env: Any) -> tuple[str, str] | None:
    """Returns the package and the name of the env's base class, if there is a table for that."""
    classes = ((package_of(cls.__module__), cls.__name__.lower()) for cls in type(env).__mro__)
    return next((kind for kind in classes if kind in _TABLES), None)


def obstacle_of(env: Any) -> Obstacle | None:
    """Returns None for an env of a kind and a version that step graphs were tested with."""
    name = type(env).__name__
    if any("warp" in cls.__name__.lower() for cls in type(env).__mro__):
        return Obstacle(f"{name} is a Warp env, which has graphs of its own.")
    kind = _kind_of(env)
    if kind is None:
        return Obstacle(f"Step graphs need a manager-based or direct env of Isaac Lab or mjlab, and {name} is none.")
    package, _ = kind
    version, series = release_series(package)
    if series != _TESTED[package]:
        reason = f"Step graphs have been tested with {package} {_TESTED[package]}, and this is {version}."
        return Obstacle(reason, "Install that version, or drop step_graphs.")
    return None


def step_parts(env: Any) -> list[Part]:
    """Returns all parts of the env's step, the inner ones too."""
    kind = _kind_of(env)
    assert kind is not None
    parts: dict[tuple[int, str], Part] = {}
    for part in _TABLES[kind](env):
        parts |= {(id(x.owner), x.method): x for x in (part, *part.inner)}
    return list(parts.values())


def physics_parts(env: Any) -> list[Part]:
    """Returns the calls of the physics engine, for the profiler."""
    methods = [method for method in ("step", "forward", "_sense_kernel") if hasattr(env.sim, method)]
    return [Part("physics", env.sim, method) for method in methods]


def timers_of(env: Any) -> list[torch.Tensor]:
    """Returns the seconds that each env has left until its next command, and until each of its interval events."""
    timers = [term.time_left for term in command_terms(env).values()]
    if hasattr(env, "event_manager"):
        timers += internal(env.event_manager, "_interval_term_time_left")
    return timers


def spread_timers(env: Any) -> None:
    """Shortens the timers at random. Then some run out on every step, as in a long run."""
    for seconds_left in timers_of(env):
        seconds_left *= torch.rand_like(seconds_left)


def term_names(env: Any) -> dict[int, str]:
    """Returns the name of each of the task's terms by the id of its config, so that a refusal can name the term."""
    names = [part.name for part in step_parts(env) if not part.named_by]
    if hasattr(env, "observation_manager"):
        names += [f"observations/{group}" for group in env.observation_manager.active_terms]
    if hasattr(env, "event_manager"):
        names += [f"events/{mode}" for mode in env.event_manager.available_modes]
    calls = [(part, name) for part in step_parts(env) for name in names if name.startswith(part.name)]
    return {id(term.owner): term.name for part, name in calls for term in part.terms(name)}


def _manager_based(env: Any) -> Iterator[Part]:
    yield Part("actions/process", env.action_manager, "process_action")
    yield Part("actions/apply", env.action_manager, "apply_action")
    yield from _scene(env)
    yield _manager("terminations", env.termination_manager)
    yield _manager("rewards", env.reward_manager)
    if hasattr(getattr(env, "metrics_manager", None), "_term_cfgs"):
        yield Part("metrics/substep", env.metrics_manager, "compute_substep")
        yield _manager("metrics", env.metrics_manager)
    managers = {name: getattr(env, f"{name}_manager") for name in _RESET_MANAGERS if hasattr(env, f"{name}_manager")}
    resets = [Part(f"resets/{name}_manager", manager, "reset") for name, manager in managers.items()]
    yield _resets(env, Part("resets/curriculum", env.curriculum_manager, "compute"), *resets)
    commands = env.command_manager
    terms = tuple(Part(f"commands/{name}", commands.get_term(name), "compute") for name in commands.active_terms)
    yield Part("commands", commands, "compute", terms)
    sensors = getattr(env.sim, "_sensor_context", None)
    if sensors:
        yield Part("sensors/prepare", sensors, "prepare")
        yield Part("sensors/finalize", sensors, "finalize")
    manager = env.observation_manager
    group_terms = partial(_grouped_terms, manager, "_group_obs_term_names", "_group_obs_term_cfgs")
    groups = Part("observations", manager, "compute_group", terms=group_terms, named_by="group_name")
    yield Part("observations", manager, "compute", (groups,))


def _direct(env: Any) -> Iterator[Part]:
    yield Part("actions/process", env, "_pre_physics_step")
    yield Part("actions/apply", env, "_apply_action")
    yield from _scene(env)
    yield Part("terminations", env, "_get_dones")
    yield Part("rewards", env, "_get_rewards")
    yield _resets(env)
    yield Part("observations", env, "_compute_observations")


_TABLES = {
    ("mjlab", "managerbasedrlenv"): _manager_based,
    ("isaaclab", "managerbasedrlenv"): _manager_based,
    ("isaaclab", "directrlenv"): _direct,
}


def _scene(env: Any) -> Iterator[Part]:
    yield Part("scene/write", env.scene, "write_data_to_sim")
    yield Part("scene/update", env.scene, "update")


def _resets(env: Any, *managers: Part) -> Part:
    inner = [Part("resets/scene", env.scene, "reset"), *managers]
    if hasattr(env, "event_manager"):  # The step calls this too, for the interval events.
        terms = partial(_grouped_terms, env.event_manager, "_mode_term_names", "_mode_term_cfgs")
        inner.append(Part("events", env.event_manager, "apply", terms=terms, named_by="mode"))
    return Part("resets", env, "_reset_idx", tuple(inner))


def _manager(name: str, manager: Any) -> Part:
    def terms(_: str) -> list[Part]:
        return _as_parts(name, internal(manager, "_term_names"), internal(manager, "_term_cfgs"))

    return Part(name, manager, "compute", terms=terms)


def _grouped_terms(manager: Any, names: str, configs: str, name: str) -> list[Part]:
    """Returns the terms of one observation group, or of one mode of events. `name` ends in that group or mode."""
    group = name.partition("/")[2]
    return _as_parts(name, internal(manager, names).get(group, ()), internal(manager, configs).get(group, ()))


def _as_parts(prefix: str, names: list[str], configs: list[Any]) -> list[Part]:
    """Returns terms as parts. The owner of each is its config, which holds the callable as `func`."""
    return [Part(f"{prefix}/{name}", config, "func") for name, config in zip(names, configs)]
