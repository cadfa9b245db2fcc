"""Step graphs: makes a simulator's step replay graphs.

This module names the parts of a step and hooks them, and `graphs/step/` records and replays each. Resets pick envs by
index, so replaying those would take tasks that reset by masks.

Each part gets a `Region`, which holds its recordings (variants). A recording is replayed only while its guards pass:
checks that what the part's code read is still the same. A region that cannot be replayed has a `refusal`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from isaac_collect.graphs.cuda import CudaCapturer
from isaac_collect.graphs.executor import resolve_execution
from isaac_collect.graphs.step.region import Backend, Region
from isaac_collect.sims.internals import internal, release_series
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError, check_flag
from isaac_collect.utils.imports import package_of
from isaac_collect.utils.objects import innermost
from isaac_collect.utils.patching import ABSENT, put_back

_TESTED = {"isaaclab": "3.0", "mjlab": "1.6"}


class Part(NamedTuple):
    """A part of a step, which the step calls as `getattr(owner, method)`."""

    name: str
    owner: Any
    method: str
    manager: str | None = None  # the env's attribute for a manager whose terms are parts within this one

    @property
    def is_term(self) -> bool:
        """True for one term of a manager. Its owner is then the term's config, which holds the callable as `func`."""
        return self.method == "func"


def check_has_managers(env: Any) -> None:
    """Raises unless `env` is a manager-based env of a simulator version that step graphs were tested with."""
    classes = {(package_of(cls.__module__), cls.__name__.lower()) for cls in type(env).__mro__}
    if any("warp" in name for _, name in classes):
        raise UsageError(f"{type(env).__name__} is a Warp env, which has graphs of its own. Drop step_graphs.")
    package = next((package for package in _TESTED if (package, "managerbasedrlenv") in classes), None)
    if package is None:
        raise UsageError(
            f"Step graphs need a manager-based env of Isaac Lab or mjlab, and {type(env).__name__} is none. Drop "
            "step_graphs."
        )
    version, series = release_series(package)
    if series != _TESTED[package]:
        raise UsageError(
            f"Step graphs have been tested with {package} {_TESTED[package]}, and this is {version}. Install that "
            "version, or drop step_graphs."
        )


def step_parts(env: Any) -> Iterator[Part]:
    """Yields the parts that do the same on every step. Resets and events pick envs, and so stay plain code."""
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
    sensors = getattr(env.sim, "_sensor_context", None)
    if sensors:
        yield Part("sensors/prepare", sensors, "prepare")
        yield Part("sensors/finalize", sensors, "finalize")
    yield Part("observations", env.observation_manager, "compute", "observation_manager")


def unreplayed_parts(env: Any) -> Iterator[Part]:
    """Yields the parts of a step that are never replayed, for the profiler."""
    for method in ("step", "forward", "sense"):
        if hasattr(env.sim, method):
            yield Part("physics", env.sim, method)
    yield Part("resets", env, "_reset_idx")
    yield Part("events", env.event_manager, "apply")
    yield Part("commands", env.command_manager, "compute")


def terms_of(env: Any, part: Part) -> list[Part]:
    """Returns the terms of a manager's part, each as a part. Other parts have none."""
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


def graph_step(env: Any, execution: str = "auto", compile: bool = False) -> "StepGraphs":
    """Make the `step` of a manager-based env of Isaac Lab or mjlab replay graphs, in place and for any trainer.

    A term that cannot be proved safe to replay runs as it is. The handle has `report()` and `remove()`.
    execution: on a CPU it must be "emulated", which is a check and gains no time.
    compile: fuse the recorded ops with `torch.compile`, which rounds a little differently.
    """
    check_flag("compile", compile)
    env = innermost(env)
    check_has_managers(env)
    if graphs_of(env):
        raise UsageError("This env has step graphs already. Call remove() on their handle first.")
    device = resolve_device(env.device)
    mode = resolve_execution(execution, device)
    if mode == "eager":
        raise UsageError(
            f"Step graphs need a GPU and execution=auto, and this is execution={execution} on {device}. To check them "
            "on a CPU, use execution=emulated."
        )
    capturer = CudaCapturer(device) if mode == "cuda_graph" else None
    return StepGraphs(env, Backend(device, capturer, compile))


def graphs_of(env: Any) -> "StepGraphs | None":
    return getattr(innermost(env), "_step_graphs", None)


class StepGraphs:
    """The handle that `graph_step` returns."""

    def __init__(self, env: Any, backend: Backend) -> None:
        self.regions: dict[str, Region] = {}
        self._env = env
        self._backend = backend
        self._replaced_step = vars(env).get("step", ABSENT)  # an earlier patch of `step`, which `remove` puts back
        self._plain_step = env.step
        self._is_removed = False
        self._hook = env.step = self._step
        vars(env)["_step_graphs"] = self

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        parts = [] if self._is_removed else step_parts(self._env)
        return call_with_hooks(parts, self.run, self._plain_step, *args, **kwargs)

    def run(self, part: Part, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a part through its region. If a manager's part has been refused, each of its terms gets a region."""
        if part.name not in self.regions:
            self.regions[part.name] = Region(part.name, self._backend, partial(self._term_names, part))
        region = self.regions[part.name]
        if region.refusal is None or part.manager is None:
            return region(function, *args, **kwargs)
        return call_with_hooks(terms_of(self._env, part), self.run, function, *args, **kwargs)

    def replays(self, part: Part) -> int:
        if part.name not in self.regions:
            return 0
        return self.regions[part.name].counts["replays"]

    def _term_names(self, part: Part) -> dict[int, str]:
        """Returns the name of each of the part's terms by the id of its config, so that a refusal can name the term."""
        return {id(term.owner): term.name for term in terms_of(self._env, part)}

    def report(self) -> str:
        """What is replayed, and why the rest is not."""
        width = max(map(len, self.regions), default=0)
        lines = [f"{name:<{width}}  {describe(region)}" for name, region in sorted(self.regions.items())]
        kept = sum(variant.graph.nbytes for region in self.regions.values() for variant in region.variants)
        return "\n".join([*lines, f"The graphs keep {kept / 2**20:.1f} MiB of inputs and outputs."])

    def remove(self) -> None:
        """Leave the env as it was."""
        self._is_removed = True  # for a wrapper that someone has put around our step
        self.regions = {}
        put_back(self._env, "step", self._hook, self._replaced_step)
        put_back(self._env, "_step_graphs", self, ABSENT)


def describe(region: Region) -> str:
    """Returns a region's line of the report."""
    if region.refusal:
        reason, (term, line) = region.refusal
        location = f" ({line})" if line else ""
        return f"runs as it is: {term or 'it'} {reason}{location}"
    if region.has_too_few_kernels:
        return "runs as it is: it has fewer than two ops"
    if not region.variants:
        return "not recorded yet"
    newest = region.variants[0]
    text = f"a graph of {newest.kernels} ops and {len(newest.program.guards)} guards"
    if len(region.variants) > 1:
        text += f", in {len(region.variants)} variants"
    if region.backend.compile and not newest.graph.is_compiled:
        text += ", not compiled since it writes to memory that it also reads under another name"
    return f"{text}; {region.counts['replays']} of {region.counts['calls']} calls replayed"


def call_with_hooks(parts: Iterable[Part], run: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, and meanwhile turns each call of a part into `run(part, original, ...)`.

    The hooks last for that one call, so nothing else ever meets one on the env.
    """
    hooks = _Hooks(list(parts), run)
    hooks.install()
    try:
        return function(*args, **kwargs)
    finally:
        hooks.uninstall()


class _Hooks:
    """The hooks of one `call_with_hooks`."""

    def __init__(self, parts: list[Part], run: Callable[..., Any]) -> None:
        self._parts = parts
        self._run = run
        self._placed: list[tuple[Any, str, Any, Any]] = []  # the arguments of `put_back`, for each hook

    def install(self) -> None:
        for part in self._parts:
            attributes = vars(part.owner)
            run = self._run_term if part.is_term else self._run
            hook = partial(run, part, getattr(part.owner, part.method))
            self._placed.append((part.owner, part.method, hook, attributes.get(part.method, ABSENT)))
            attributes[part.method] = hook

    def uninstall(self) -> None:
        while self._placed:
            put_back(*self._placed.pop())

    def _run_term(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a term with the hooks off, since it may look up another term in that one's config."""
        self.uninstall()
        try:
            return self._run(*args, **kwargs)
        finally:
            self.install()
