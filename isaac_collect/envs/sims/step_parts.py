"""The calls that the step of a manager-based env is made of, in Isaac Lab 3.0 and mjlab."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from isaac_collect.envs.sims.internals import internal, series_of
from isaac_collect.errors import UsageError

_TESTED = {"isaaclab": "3.0", "mjlab": "1.6"}


class Part(NamedTuple):
    """The step calls `getattr(owner, method)`."""

    name: str
    owner: Any
    method: str
    manager: str | None = None  # Its terms are parts of their own, within this one.

    @property
    def is_term(self) -> bool:
        return self.method == "func"


def check_has_managers(env: Any) -> None:
    classes = {(cls.__module__.partition(".")[0], cls.__name__.lower()) for cls in type(env).__mro__}
    if any("warp" in name for _, name in classes):
        raise UsageError(f"{type(env).__name__} is a Warp env, which has graphs of its own. Drop step_graphs.")
    package = next((package for package in _TESTED if (package, "managerbasedrlenv") in classes), None)
    if package is None:
        raise UsageError(
            f"Step graphs need a manager-based env of Isaac Lab or mjlab, and {type(env).__name__} is none. Drop "
            "step_graphs."
        )
    version, series = series_of(package)
    if series != _TESTED[package]:
        raise UsageError(
            f"Step graphs have been tested with {package} {_TESTED[package]}, and this is {version}. Install that "
            "version, or drop step_graphs."
        )


def parts_of(env: Any) -> Iterator[Part]:
    """Those that do the same on every step. Resets and events pick envs, and so stay plain code."""
    yield Part("actions/process", env.action_manager, "process_action")
    yield Part("actions/apply", env.action_manager, "apply_action")
    yield Part("scene/write", env.scene, "write_data_to_sim")
    yield Part("scene/update", env.scene, "update")
    yield Part("terminations", env.termination_manager, "compute", "termination_manager")
    yield Part("rewards", env.reward_manager, "compute", "reward_manager")
    if hasattr(getattr(env, "metrics_manager", None), "_term_cfgs"):
        yield Part("metrics/substep", env.metrics_manager, "compute_substep")
        yield Part("metrics", env.metrics_manager, "compute", "metrics_manager")
    for name in env.command_manager.active_terms:
        term = env.command_manager.get_term(name)
        yield Part(f"commands/{name}/metrics", term, "_update_metrics")
        yield Part(f"commands/{name}/update", term, "_update_command")
        if hasattr(term, "update_relative_body_poses"):
            yield Part(f"commands/{name}/poses", term, "update_relative_body_poses")
    if sensors := getattr(env.sim, "_sensor_context", None):
        yield Part("sensors/prepare", sensors, "prepare")
        yield Part("sensors/finalize", sensors, "finalize")
    yield Part("observations", env.observation_manager, "compute", "observation_manager")


def plain_parts_of(env: Any) -> Iterator[Part]:
    """The rest of a step, for the profiler."""
    for method in ("step", "forward", "sense"):
        if hasattr(env.sim, method):
            yield Part("physics", env.sim, method)
    yield Part("resets", env, "_reset_idx")
    yield Part("events", env.event_manager, "apply")
    yield Part("commands", env.command_manager, "compute")


def terms_of(env: Any, part: Part) -> list[Part]:
    if part.manager is None:
        return []
    manager = getattr(env, part.manager)
    if part.manager != "observation_manager":
        terms = zip(internal(manager, "_term_names"), internal(manager, "_term_cfgs"))
        return [Part(f"{part.name}/{name}", config, "func") for name, config in terms]
    configs = internal(manager, "_group_obs_term_cfgs")
    return [
        Part(f"{part.name}/{group}/{name}", config, "func")
        for group, names in internal(manager, "_group_obs_term_names").items()
        for name, config in zip(names, configs[group])
    ]
