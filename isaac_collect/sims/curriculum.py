"""The part of a simulator's state that outlives episodes, for checkpoints."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from isaac_collect.sims.internals import internal
from isaac_collect.sims.scene_state import command_terms, is_mjlabs_motion

_COUNTERS = ("common_step_counter", "_sim_step_counter")
_SAMPLER_STATE = ("bin_failed_count",)  # mjlab's motion command learns which parts of a clip are hard


def _terms(env: Any) -> Iterator[tuple[str, Any, list[str]]]:
    """Objects with a state of their own, and the attributes that hold it."""
    names = _curriculum_names(env)
    for name, cfg in zip(names, internal(env.curriculum_manager, "_term_cfgs") if names else ()):
        if hasattr(cfg.func, "__dict__"):
            plain = [k for k, v in vars(cfg.func).items() if isinstance(v, Tensor) or type(v) in (bool, int, float)]
            yield f"curriculum/{name}", cfg.func, plain
    for name, term in command_terms(env).items():
        yield f"command/{name}", term, [k for k in _SAMPLER_STATE if hasattr(term, k) or is_mjlabs_motion(term)]
    terrain = getattr(env.scene, "terrain", None)
    if getattr(terrain, "terrain_origins", None) is not None:
        yield "terrain", terrain, ["terrain_levels"]
    yield "env", env, list(_COUNTERS)


def configs_of(env: Any) -> dict[str, Any]:
    """What a curriculum may edit: the env, its config, and the config of each manager's terms."""
    found = {"env": env, "cfg": env.cfg}
    for name in ("action", "command", "curriculum", "event", "observation", "reward", "termination"):
        manager = getattr(env, f"{name}_manager", None)
        if manager:
            tables = {k: v for k, v in vars(manager).items() if k.endswith("_term_cfgs")}
            found[name] = tables | {"terms": {k: term.cfg for k, term in vars(manager).get("_terms", {}).items()}}
    return found | {name: owner for name, owner, _ in _terms(env) if name.startswith("curriculum/")}


def _curriculum_names(env: Any) -> list[str]:
    manager = getattr(env, "curriculum_manager", None)  # A direct env has none.
    return list(manager.active_terms) if manager else []


def not_saved(env: Any) -> str | None:
    names = _curriculum_names(env)
    if names:
        return (
            f"what the curriculum ({', '.join(names)}) keeps in globals, closures or tensors of the scene, if anything"
        )
    if hasattr(env, "observation_manager"):
        return None
    return "a curriculum in the env's own tensors, if it has one"


def step_counter_state(env: Any, steps: int | None) -> dict[str, Any]:
    names = _curriculum_names(env)
    if names:
        has = "no step counter" if steps is None else "the step counter, and nothing else"
        warnings.warn(
            f"For the curriculum ({', '.join(names)}), the checkpoint has {has}. The rest starts anew.", stacklevel=2
        )
    return {} if steps is None else {"env": {"common_step_counter": steps}}


def save_curriculum(env: Any) -> dict[str, Any]:
    state: dict[str, Any] = {"num_envs": env.num_envs}
    for name, owner, attributes in _terms(env):
        values = {k: internal(owner, k) for k in attributes}
        state[name] = {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in values.items()}
    return state


@torch.no_grad()
def load_curriculum(env: Any, state: dict[str, Any]) -> None:
    for name, owner, _ in _terms(env):
        for attribute, saved in state.get(name, {}).items():
            live = getattr(owner, attribute, None)
            if not isinstance(saved, Tensor) or not isinstance(live, Tensor):
                setattr(owner, attribute, saved.to(env.device) if isinstance(saved, Tensor) else saved)
                continue
            if saved.shape[:1] == (state["num_envs"],) and live.shape[:1] == (env.num_envs,):
                # With another env count, each env takes the value of the saved env at the same relative place.
                saved = saved[torch.arange(env.num_envs, device=saved.device) * len(saved) // env.num_envs]
            if saved.shape == live.shape:
                live.copy_(saved)
            else:
                warnings.warn(f"{name}/{attribute} has another shape now, so it is not restored.", stacklevel=2)
        if name == "terrain" and name in state:
            owner.terrain_levels.clamp_(max=len(owner.terrain_origins) - 1)
            owner.env_origins[:] = owner.terrain_origins[owner.terrain_levels, owner.terrain_types]
