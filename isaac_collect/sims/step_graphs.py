"""Step graphs: makes a simulator's step replay graphs.

`step_parts` names the parts of a step, `step_hooks` hooks them, and `graphs/step/` records and replays each.

Each part gets a `Region`, which holds its recordings (variants). A recording is replayed only while its guards pass:
checks that what the part's code read is still the same. A region that is not replayed has a `refusal`.
"""

from functools import partial
from typing import Any

from isaac_collect.graphs.cuda import CudaCapturer
from isaac_collect.graphs.executor import resolve_execution
from isaac_collect.graphs.step.region import Backend, Region
from isaac_collect.sims.step_hooks import PartHooks, call_with_terms
from isaac_collect.sims.step_parts import Part, obstacle_of, step_parts, term_names
from isaac_collect.sims.warp_calls import WarpCalls
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError, check_flag
from isaac_collect.utils.objects import innermost
from isaac_collect.utils.patching import ABSENT, put_back

_STEPS_BETWEEN_SEARCHES = 64  # So often the parts are looked up again, in case a manager has been replaced.


def graph_step(env: Any, execution: str = "auto", compile: bool = False) -> "StepGraphs":
    """Make the `step` of an env of Isaac Lab or mjlab replay graphs, in place and for any trainer.

    A term that cannot be proved safe to replay runs as it is. The handle has `report()` and `remove()`.
    execution: on a CPU it must be "emulated", which is a check and gains no time.
    compile: fuse the recorded ops with `torch.compile`, which rounds a little differently.
    """
    check_flag("compile", compile)
    env = innermost(env)
    obstacle = obstacle_of(env)
    if obstacle:
        raise UsageError(f"{obstacle.reason} {obstacle.advice}")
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
    return StepGraphs(env, Backend(device, capturer, compile, WarpCalls, drops_small_parts=True))


def graphs_of(env: Any) -> "StepGraphs | None":
    return getattr(innermost(env), "_step_graphs", None)


class StepGraphs:
    """The handle that `graph_step` returns."""

    def __init__(self, env: Any, backend: Backend) -> None:
        self.regions: dict[str, Region] = {}
        self._env = env
        self.backend = backend
        self._replaced_step = vars(env).get("step", ABSENT)  # an earlier patch of `step`, which `remove` puts back
        self._plain_step = env.step
        self._steps = 0
        self._is_removed = False
        self._place_hooks()
        self._hook = env.step = self._step
        vars(env)["_step_graphs"] = self

    def _place_hooks(self) -> None:
        self._parts = step_parts(self._env)
        self._hooks = PartHooks(self._parts, lambda *args, **kwargs: self.run(*args, **kwargs))  # `profile` wraps it

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_removed:  # Someone has put a wrapper around our step.
            return self._plain_step(*args, **kwargs)
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_SEARCHES == 0 and self._has_new_parts():
            self._hooks.remove_all()
            self._place_hooks()
        self._hooks.are_on = True
        try:
            return self._plain_step(*args, **kwargs)
        finally:
            self._hooks.are_on = False

    def _has_new_parts(self) -> bool:
        return [id(part.owner) for part in step_parts(self._env)] != [id(part.owner) for part in self._parts]

    def run(self, part: Part, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a part through its region. If that has been refused, the parts and terms within it are tried."""
        name = part.name_of_call(args, kwargs)
        region = self.regions.get(name)
        if region is None:
            region = self.regions[name] = Region(name, self.backend, partial(term_names, self._env))
        if region.refusal is None:
            if any(map(self._hooks.is_wrapped, part.inner)):  # The other hook's code runs between the inner parts.
                return function(*args, **kwargs)
            return region(function, *args, **kwargs)
        terms = self._terms_to_try(part, name) if region.refusal.is_obstacle else []
        if terms:
            return call_with_terms(terms, self.run, function, *args, **kwargs)
        if part.named_by is None and part.method != "func":
            self._hooks.remove(part)
        return function(*args, **kwargs)

    def _terms_to_try(self, part: Part, name: str) -> list[Part]:
        regions = self.regions
        return [term for term in part.terms(name) if term.name not in regions or not regions[term.name].refusal]

    def report(self) -> str:
        """What is replayed, why the rest is not, and the memory that the graphs keep."""
        # An inner part has been called once by itself, on the first step.
        regions = {name: x for name, x in sorted(self.regions.items()) if x.counts["recordings"]}
        width = max(map(len, regions), default=0)
        lines = [f"{name:<{width}}  {describe(region)}" for name, region in regions.items()]
        kept = sum(region.shared.homes.nbytes for region in regions.values())
        memory = f"The {self.backend.num_graphs} graphs keep {kept / 2**20:.1f} MiB of inputs and outputs."
        if self.backend.cuda:
            memory += f" Their pool has {self.backend.cuda.pool_bytes() / 2**20:.0f} MiB."
        return "\n".join([*lines, memory])

    def remove(self) -> None:
        """Leave the env as it was."""
        self._is_removed = True
        self.regions = {}
        self._hooks.remove_all()
        put_back(self._env, "step", self._hook, self._replaced_step)
        put_back(self._env, "_step_graphs", self, ABSENT)


def describe(region: Region) -> str:
    """Returns a region's line of the report."""
    if region.refusal:
        term, line = region.refusal.place
        location = f" ({line})" if line else ""
        return f"runs as it is: {term or 'it'} {region.refusal.reason}{location}"
    if not region.variants:
        return "not recorded yet"
    likeliest = region.variants[0]
    ops = sum(node.behaviour.launches for node in likeliest.graph.nodes)
    text = f"a graph of {ops} ops and {len(likeliest.guards)} guards"
    stretches = [piece.stretch for piece in likeliest.graph.pieces if piece.stretch]
    if len(stretches) > 1:
        text += f", cut into {len(stretches)} stretches"
    if len(region.variants) > 1:
        text += f", in {len(region.variants)} variants"
    if region.backend.compile:
        text += f", {sum(stretch.fused is not None for stretch in stretches)} of {len(stretches)} compiled"
    return f"{text}; {region.counts['replays']} of {region.counts['calls']} calls replayed"
