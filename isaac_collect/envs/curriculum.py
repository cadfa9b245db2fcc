"""The part of a simulator's state that outlives episodes, for checkpoints."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from isaac_collect.envs.internals import internal
from isaac_collect.envs.motion import command_terms, is_mjlabs_motion

_COUNTERS = ("common_step_counter", "_sim_step_counter")
_SAMPLER_STATE = ("bin_failed_count",)  # mjlab's motion command learns which parts of a clip are hard


def _terms(env: Any) -> Iterator[tuple[str, Any, list[str]]]:
    """Objects with a state of their own, and the attributes that hold it."""
    manager = getattr(env, "curriculum_manager", None)  # A direct env has none.
    names = manager.active_terms if manager else []
    for name, cfg in zip(names, internal(manager, "_term_cfgs") if names else ()):
        if hasattr(cfg.func, "__dict__"):
            plain = [k for k, v in vars(cfg.func).items() if isinstance(v, Tensor) or type(v) in (bool, int, float)]
            yield f"curriculum/{name}", cfg.func, plain
    for name, term in command_terms(env).items():
        yield f"command/{name}", term, [k for k in _SAMPLER_STATE if hasattr(term, k) or is_mjlabs_motion(term)]
    terrain = getattr(env.scene, "terrain", None)
    if getattr(terrain, "terrain_origins", None) is not None:
        yield "terrain", terrain, ["terrain_levels"]
    yield "env", env, list(_COUNTERS)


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
        if name == "terrain" and name in state:
            owner.terrain_levels.clamp_(max=len(owner.terrain_origins) - 1)
            owner.env_origins[:] = owner.terrain_origins[owner.terrain_levels, owner.terrain_types]
