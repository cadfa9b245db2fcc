"""Makes a simulator's own step replay graphs."""

from functools import partial
from typing import Any

from isaac_collect.devices import resolve_device
from isaac_collect.envs.sims.step_hooks import ABSENT, call_with, put_back
from isaac_collect.envs.sims.step_parts import Part, check_has_managers, parts_of, terms_of
from isaac_collect.errors import UsageError, check_flag
from isaac_collect.graphs.cuda import CudaCapturer
from isaac_collect.graphs.executor import resolve_execution
from isaac_collect.graphs.regions.region import Backend, Region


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
    return StepGraphs(env, Backend(device, CudaCapturer(device) if mode == "cuda_graph" else None, compile))


def innermost(env: Any) -> Any:
    """Our adapter may be around an rsl_rl wrapper, and that around the env."""
    inner = getattr(env, "unwrapped", env)
    return env if inner is env else innermost(inner)


def graphs_of(env: Any) -> "StepGraphs | None":
    return getattr(innermost(env), "_step_graphs", None)


class StepGraphs:
    """The handle that `graph_step` returns."""

    def __init__(self, env: Any, backend: Backend) -> None:
        self.regions: dict[str, Region] = {}
        self._env = env
        self._backend = backend
        self._own_step = vars(env).get("step", ABSENT)
        self._plain_step = env.step
        self._is_removed = False
        self._hook = env.step = self._step
        vars(env)["_step_graphs"] = self

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        parts = [] if self._is_removed else parts_of(self._env)
        return call_with(parts, self.run, self._plain_step, *args, **kwargs)

    def run(self, part: Part, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if part.name not in self.regions:
            self.regions[part.name] = Region(part.name, self._backend, partial(self._names_of_terms, part))
        region = self.regions[part.name]
        if region.refusal is None or part.manager is None:
            return region(function, *args, **kwargs)
        return call_with(terms_of(self._env, part), self.run, function, *args, **kwargs)

    def replays(self, part: Part) -> int:
        return self.regions[part.name].counts["replays"] if part.name in self.regions else 0

    def _names_of_terms(self, part: Part) -> dict[int, str]:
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
        put_back(self._env, "step", self._hook, self._own_step)
        put_back(self._env, "_step_graphs", self, ABSENT)


def describe(region: Region) -> str:
    if region.refusal:
        reason, (term, line) = region.refusal
        return f"runs as it is: {term or 'it'} {reason}" + f" ({line})" * bool(line)
    if region.has_little_to_gain:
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
