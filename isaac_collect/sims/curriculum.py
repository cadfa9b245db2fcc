"""Saves and loads the part of a simulator's state that outlives episodes, for checkpoints.

A manager-based env has a manager for each kind of work, such as rewards. Its terms are the functions or objects that
it calls, each with a config. A direct env does that work in its own methods.
"""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from isaac_collect.envs.attributes import EnvAttributes, is_library, wrappers_of
from isaac_collect.sims.internals import internal
from isaac_collect.utils.objects import CODE

_COUNTERS = ("common_step_counter", "_sim_step_counter")  # the env's counts of steps and of physics steps
_MANAGERS = ("action", "command", "curriculum", "event", "observation", "reward", "termination", "metrics")
# The env's attributes that each step or reset sets anew, and the methods that the adapter hooks
SET_BY_EACH_STEP = (
    *("obs_buf", "reward_buf", "reset_buf", "reset_terminated", "reset_time_outs", "episode_length_buf", "extras"),
    *("_manual_reset_pending", "_command_dt", "step", "reset", "_reset_idx", "close"),
)


def attributes_of(outer: Any) -> EnvAttributes:
    """Returns all that a curriculum may edit: the wrappers, the env, its config, and each term and its config."""
    env = outer.unwrapped
    return EnvAttributes(
        lambda: wrappers_of(outer) | _configs(env) | _term_objects(env),
        skip={f"env/{name}" for name in (*SET_BY_EACH_STEP, *_COUNTERS)},
        names=lambda: {id(config): name.rpartition("/")[2] for name, config in term_configs(env)},
        has_limit=True,
    )


def _managers(env: Any) -> dict[str, Any]:
    """Returns the env's managers by kind. A direct env has none, or only one for events."""
    return {kind: manager for kind in _MANAGERS if (manager := getattr(env, f"{kind}_manager", None))}


def _configs(env: Any) -> dict[str, Any]:
    """Returns the env, its config and each manager's term configs, by the name that begins their saved paths."""
    found = {"env": env, "cfg": env.cfg}
    for kind, manager in _managers(env).items():
        tables = {name: table for name, table in vars(manager).items() if name.endswith("_term_cfgs")}
        found[kind] = tables | {"terms": {name: term.cfg for name, term in vars(manager).get("_terms", {}).items()}}
    return found


def term_configs(env: Any) -> Iterator[tuple[str, Any]]:
    """Yields the name and config of each term that has a `func`. A name is <kind>/<name> or <kind>/<group>/<name>."""
    for kind, manager in _managers(env).items():
        # The event manager groups its terms by mode, and the observation manager by group. Others have a list.
        for prefix in ("_term", "_mode_term", "_group_obs_term"):
            names = vars(manager).get(f"{prefix}_names")
            configs = vars(manager).get(f"{prefix}_cfgs")
            if isinstance(names, dict) and configs:
                for group in names:
                    yield from zip((f"{kind}/{group}/{name}" for name in names[group]), configs[group])
            elif names and configs:
                yield from zip((f"{kind}/{name}" for name in names), configs)


def _term_objects(env: Any) -> dict[str, Any]:
    """Returns the terms that are objects, and so may have state."""
    found = {name: config.func for name, config in term_configs(env)}
    for kind, manager in _managers(env).items():
        found |= {f"{kind}/{name}": term for name, term in vars(manager).get("_terms", {}).items()}
    return {name: term for name, term in found.items() if not isinstance(term, CODE) and hasattr(term, "__dict__")}


def globals_of_terms(env: Any) -> EnvAttributes:
    """Returns the globals, closures and class attributes of the user's terms. They are never saved.

    They are watched only to tell the user that a checkpoint misses their changes.
    """

    def roots() -> dict[str, Any]:
        terms = {name: config.func for name, config in term_configs(env)} | _term_objects(env)
        return {name: _variables_of(term) for name, term in terms.items()}

    return EnvAttributes(roots, has_limit=True)


def _variables_of(term: Any) -> dict[str, Any]:
    """Returns a term's class attributes, and the globals and closure variables of its code. A library's has none."""
    owner = term if inspect.isfunction(term) else type(term)
    if is_library(owner.__module__):
        return {}
    found = {} if owner is term else dict(vars(owner))
    for function in filter(inspect.isfunction, [term, *found.values()]):
        variables = inspect.getclosurevars(function)
        found |= {**variables.globals, **variables.nonlocals}
    return {name: value for name, value in found.items() if not name.startswith("_abc_")}


def _curriculum_names(env: Any) -> list[str]:
    manager = getattr(env, "curriculum_manager", None)
    return list(manager.active_terms) if manager else []


def not_saved(env: Any) -> str | None:
    """Describes what a checkpoint may miss of the curriculum. None if the task has no curriculum."""
    names = _curriculum_names(env)
    if names:
        return (
            f"values in the physics, such as masses. That matters only if the curriculum ({', '.join(names)}) sets any"
        )
    return None


def step_counter_state(env: Any, steps: int | None) -> dict[str, Any]:
    """Returns a state for `load_counters` from another library's checkpoint, which has at most the step counter."""
    names = _curriculum_names(env)
    if names:
        has = "no step counter" if steps is None else "the step counter, and nothing else"
        warnings.warn(
            f"For the curriculum ({', '.join(names)}), the checkpoint has {has}. The rest starts anew.", stacklevel=2
        )
    return {} if steps is None else {"env": {"common_step_counter": steps}}


def _terrain(env: Any) -> Any:
    """Returns the scene's terrain if it has levels, which are rows of rising difficulty, and None otherwise."""
    terrain = getattr(env.scene, "terrain", None)
    return None if getattr(terrain, "terrain_origins", None) is None else terrain


def save_counters(env: Any) -> dict[str, Any]:
    """Returns the step counters and the terrain levels."""
    state = {"env": {name: internal(env, name) for name in _COUNTERS}}
    terrain = _terrain(env)
    if terrain:
        state["terrain"] = {"terrain_levels": internal(terrain, "terrain_levels").clone()}
    return state


@torch.no_grad()
def load_counters(env: Any, state: dict[str, Any]) -> None:
    vars(env).update(state.get("env", {}))
    terrain = _terrain(env)
    if terrain and "terrain" in state:
        levels = state["terrain"]["terrain_levels"]
        # With another env count, each env takes the level of the saved env at the same relative place.
        terrain.terrain_levels.copy_(levels[torch.arange(env.num_envs) * len(levels) // env.num_envs])
        terrain.terrain_levels.clamp_(max=len(terrain.terrain_origins) - 1)
        terrain.env_origins[:] = terrain.terrain_origins[terrain.terrain_levels, terrain.terrain_types]


def with_terms_as_attributes(state: dict[str, Any]) -> dict[str, Any]:
    """Returns `state` with the attributes of curriculum and command terms under "outside".

    That is where `Env.state_dict` keeps the env's changed attributes, by path.
    Checkpoints of older releases keep them at the top level, by the term's name.
    """
    attributes = dict(state.get("outside", {}))
    terms = [name for name in state if name.startswith(("curriculum/", "command/"))]
    for term in terms:
        for name, value in state[term].items():
            if isinstance(value, Tensor):
                value = {"home": "cuda", "values": value}  # as `plain_data` stores a tensor of the env's device
            attributes[f"{term}/{name}"] = value
    return state | {"outside": attributes}
