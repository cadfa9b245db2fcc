"""Show where a step and an iteration go, term by term, and what step_graphs gains."""

import linecache
import math
import re
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch.utils._python_dispatch import _disable_current_modes

from isaac_collect.cli import train
from isaac_collect.cli.meter import Cost, Meter
from isaac_collect.run.assembly import executors_of, open_task
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.trainer import Trainer
from isaac_collect.sims.step_graphs import (
    Part,
    StepGraphs,
    call_with_hooks,
    check_has_managers,
    describe,
    graph_step,
    innermost,
    step_parts,
    terms_of,
    unreplayed_parts,
)
from isaac_collect.utils.devices import synchronize
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.patching import replaced
from isaac_collect.utils.ranks import join_ranks

KEYS = train.KEYS
configure = train.configure
# Names under which the meter books costs, beside the simulator's own parts. They are also the report's labels.
OTHER = "the rest of the step"
COLLECTOR = "the collector"
UPDATE = "the update"
_MAX_WAITING_LINES = 12  # how many of the source lines that wait for the GPU are listed
_MIN_GAIN = 1.05  # A smaller speed-up is reported as none.
Rows = list[tuple[str, list[Cost | None]]]  # a label, and its cost in each measured run
_WARM_UP_STEPS = 24  # By then step graphs are recorded, and past their first checks against the real step.


def run(overrides: Overrides) -> None:
    profile(train.config_to_try("profile", overrides))


class Measured(NamedTuple):
    """The costs of one iteration."""

    meter: Meter
    steps: int
    seconds: float | None  # only on a GPU

    def cost(self, name: str) -> Cost | None:
        """Returns the cost of a part with the parts within it, or None if it was never entered by itself."""
        costs = [cost for part, cost in self.meter.costs.items() if f"{part}/".startswith(f"{name}/")]
        return sum(costs, Cost()) if costs else None

    @property
    def simulator_cost(self) -> Cost:
        return sum((x for part, x in self.meter.costs.items() if part not in (COLLECTOR, UPDATE)), Cost())


def profile(config: TrainConfig) -> None:
    """Measures an iteration without step graphs and one with them, and prints the two side by side."""
    with join_ranks(config.env_device) as ranks:
        if ranks.world_size > 1:
            raise UsageError("profile measures one process. Start it without torchrun.")
        with open_task(replace(config, step_graphs=False), ranks) as (env, dataset):
            trainer = Trainer(config, ranks, env, dataset)
            try:
                check_has_managers(innermost(env))
            except UsageError as error:
                obstacle = str(error).partition(". Drop")[0].partition(". Install")[0]  # without the advice
                print(profile_text(_Probe(trainer, has_parts=False).measure(), None, {}, f"{obstacle}."))
                return
            plain = _Probe(trainer).measure()
            graphs = graph_step(env, "auto" if env.device.type == "cuda" else "emulated", config.compile)
            try:
                replayed = _Probe(trainer, graphs).measure()
                # A region is one part of the step. It has no variants if no graph of it was recorded.
                notes = {name: describe(region) for name, region in graphs.regions.items() if not region.variants}
            finally:
                graphs.remove()
            print(profile_text(plain, replayed, notes))


class _Probe:
    """Measures a trainer's iteration, part by part.

    It counts launches and waits in one iteration. On a GPU it times the parts of a second one, and a third as a whole.
    A part is a piece of the simulator's step, such as the physics or a reward term. `has_parts` is false for an env
    that step graphs do not support, whose step is then measured as one.
    """

    def __init__(self, trainer: Trainer, graphs: StepGraphs | None = None, has_parts: bool = True) -> None:
        self._trainer = trainer
        self._graphs = graphs
        self._has_parts = has_parts
        self._simulator = innermost(trainer.env)
        self._meter = Meter(trainer.env.device)

    def measure(self) -> Measured:
        trainer = self._trainer
        steps = trainer.config.num_steps_per_env
        for _ in range(math.ceil(_WARM_UP_STEPS / steps)):
            trainer.learn_from(trainer.collector.collect())
        with self._meter:
            self._iteration_in_parts()
        seconds = None
        if trainer.env.device.type == "cuda":
            self._meter.is_timing = True
            self._iteration_in_parts()
            started = time.perf_counter()
            trainer.learn_from(trainer.collector.collect())
            synchronize(trainer.env.device)
            seconds = time.perf_counter() - started
        return Measured(self._meter, steps, seconds)

    def _iteration_in_parts(self) -> None:
        trainer = self._trainer
        with self._hooks(), self._counting_graphs(COLLECTOR, [trainer.collector.executor]):
            batch = self._meter.within(COLLECTOR, trainer.collector.collect)
        executors = [x for learner in trainer.learners.values() for x in executors_of(learner)]
        with self._counting_graphs(UPDATE, executors):
            self._meter.within(UPDATE, trainer.learn_from, batch)

    @contextmanager
    def _counting_graphs(self, part: str, executors: list[Any]) -> Iterator[None]:
        """Counts the replays of the executors' CUDA graphs as launches of `part`, since the meter cannot see them."""
        graphs = [graph for x in executors if x.mode == "cuda_graph" for graph in x.graphs.values()]
        before = sum(graph.launches for graph in graphs)
        yield
        self._meter.within(part, self._meter.launch, sum(graph.launches for graph in graphs) - before)

    def _hooks(self) -> AbstractContextManager[Any]:
        """Patches the simulator's step, Warp and the step graphs, so that the meter knows which part runs."""
        if self._trainer.env.capturable:  # Its step is a part of the collector's graph.
            return nullcontext()
        hooks = ExitStack()
        hooks.enter_context(replaced(self._simulator, "step", partial(self._step, self._simulator.step)))
        warp = sys.modules.get("warp")
        if warp:
            hooks.enter_context(replaced(warp, "launch", partial(self._launch_in_warp, warp.launch)))
            hooks.enter_context(replaced(warp, "to_torch", _disable_current_modes()(warp.to_torch)))  # It is a view.
        if self._graphs:
            hooks.enter_context(replaced(self._graphs, "run", partial(self._run_in_graphs, self._graphs.run)))
        return hooks

    def _step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        parts: list[Part] = []
        if self._has_parts:
            parts += unreplayed_parts(self._simulator)
            if not self._graphs:
                parts += step_parts(self._simulator)
        return self._meter.within(OTHER, call_with_hooks, parts, self._run, step, *args, **kwargs)

    def _run(self, part: Part, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs one part of the step, and books its cost, and that of each of its terms, under their names."""
        if part.name == "physics":  # On a GPU, each call is one graph.
            self._meter.within(part.name, self._meter.launch)
        terms = terms_of(self._simulator, part)
        return self._meter.within(self._label(part), call_with_hooks, terms, self._run, function, *args, **kwargs)

    def _run_in_graphs(self, run: Any, part: Part, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a part through the step graphs, and counts each replay as one launch."""
        assert self._graphs is not None
        before = self._graphs.replays(part)
        result = self._meter.within(self._label(part), run, part, *args, **kwargs)
        self._meter.within(self._label(part), self._meter.launch, self._graphs.replays(part) - before)
        return result

    def _label(self, part: Part) -> str:
        """Returns the name to book a part under. All that runs within a reset counts as the reset."""
        return "resets" if self._meter.part == "resets" else part.name

    def _launch_in_warp(self, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Counts a Warp kernel, unless it is in the physics, which `_run` counts as one launch."""
        self._meter.launch(self._meter.part != "physics")
        return launch(*args, **kwargs)


def profile_text(plain: Measured, graphs: Measured | None, notes: dict[str, str], obstacle: str = "") -> str:
    """Returns the report. `notes` say why a part is not replayed, and `obstacle` why none is."""
    runs = [plain, graphs] if graphs else [plain]
    names = _part_names(runs)
    step: Rows = [(_row_label(name), [run.cost(name) for run in runs]) for name in names]
    step.append(("in all", [run.simulator_cost for run in runs]))
    iteration: Rows = [(f"the simulator's {plain.steps} steps", [run.simulator_cost for run in runs])]
    iteration += [(name, [run.cost(name) for run in runs]) for name in (COLLECTOR, UPDATE)]
    sections = [
        _table("One step, on average", step, runs, plain.steps) if names else [],
        _table("One iteration", iteration, runs, 1),
        _waiting_lines(runs[-1]),
        _not_replayed_lines(notes),
        [obstacle or _gain(plain, runs[-1])],
    ]
    if plain.seconds is None:
        sections[-1].append("There is no GPU, so nothing is timed, and the collector and the update are not graphs.")
    return _with_short_paths("\n" + "\n\n".join("\n".join(lines) for lines in sections if lines))


def _row_label(name: str) -> str:
    """Returns a group's name as it is, and `group/term` as the term, indented."""
    _, slash, term = name.partition("/")
    return f"  {term}" if slash else name


def _part_names(runs: list[Measured]) -> list[str]:
    """Returns the names of the step's parts: the costliest group first, each followed by its terms.

    They come from all runs, since with few envs only one of them may see a reset.
    """
    costs = [cost for run in runs for cost in run.meter.costs.items()]
    parts = [name for name, x in costs if name not in ("", COLLECTOR, UPDATE) and x.launches]

    def by_cost(names: set[str]) -> list[str]:
        return sorted(names, key=lambda name: (-(runs[0].cost(name) or Cost()).launches, name))

    groups = by_cost({name.partition("/")[0] for name in parts})
    names = []
    for group in groups:
        names += [group, *by_cost({name for name in parts if name.startswith(f"{group}/")})]
    return names


def _table(title: str, rows: Rows, runs: list[Measured], count: int) -> list[str]:
    """Returns a table's lines, with a group of columns for each run. Every cost is divided by `count`."""
    columns = ["launches", "waits"]
    if runs[0].seconds is not None:
        columns.append("ms")
    digits = 1 if count > 1 else 0
    width = max(len(title), *(len(label) for label, _ in rows))

    def line(label: str, groups: list[list[str]]) -> str:
        cells = ("".join(f"{cell:>10}" for cell in group).ljust(10 * len(columns)) for group in groups)
        return (label.ljust(width) + "    ".join(cells)).rstrip()

    def cells_of(cost: Cost | None) -> list[str]:
        if cost is None:
            return []
        values = [cost.launches, cost.waits, 1e3 * cost.seconds]
        return [f"{x / count:,.{places}f}" for x, places, _ in zip(values, (digits, digits, 2), columns)]

    lines = []
    if len(runs) > 1:
        lines.append(line("", [[name.rjust(10 * len(columns))] for name in ("plain", "with step_graphs")]))
    lines.append(line(title, [columns] * len(runs)))
    return lines + [line(label, [cells_of(cost) for cost in costs]) for label, costs in rows]


def _waiting_lines(run: Measured) -> list[str]:
    lines = []
    for (where, cause), count in run.meter.waiting_lines.most_common(_MAX_WAITING_LINES):
        file, _, number = where.rpartition(":")
        source = linecache.getline(file, int(number)).strip()
        lines.append(f"{count / run.steps:8.2f}  {where} {cause}\n{'':14}{source}")
    if lines:
        return ["The lines that most often make the host wait, per step", *lines]
    return []


def _not_replayed_lines(notes: dict[str, str]) -> list[str]:
    lines = [f"  {name} {note}" for name, note in notes.items() if not note.endswith("fewer than two ops")]
    return ["What step_graphs cannot replay", *lines] if lines else []


def _gain(plain: Measured, graphs: Measured) -> str:
    before, after = (run.simulator_cost.launches / run.steps for run in (plain, graphs))
    change = f"A step takes {after:,.0f} launches in place of {before:,.0f}"
    gain = before / max(after, 1)
    if plain.seconds and graphs.seconds:
        change += f", and an iteration {1e3 * graphs.seconds:,.0f} ms in place of {1e3 * plain.seconds:,.0f}"
        gain = plain.seconds / graphs.seconds
    if gain >= _MIN_GAIN:
        return f"With step_graphs=true: {change}."
    return f"step_graphs gains nothing here. {change}."


def _with_short_paths(text: str) -> str:
    return re.sub(r"/\S*/site-packages/", "", text)
