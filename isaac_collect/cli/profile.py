"""Show where a step and an iteration go, term by term, and what step_graphs gains."""

import linecache
import re
from dataclasses import replace

from isaac_collect.cli import train
from isaac_collect.cli.meter import Cost
from isaac_collect.cli.probe import COLLECTOR, UPDATE, Measured, Probe
from isaac_collect.run.assembly import open_task
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.trainer import Trainer
from isaac_collect.sims.step_graphs import describe, graph_step
from isaac_collect.sims.step_parts import obstacle_of
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.objects import innermost
from isaac_collect.utils.ranks import join_ranks

KEYS = train.KEYS
configure = train.configure
_MAX_WAITING_LINES = 12  # how many of the source lines that wait for the GPU are listed
_MIN_GAIN = 1.05  # A smaller speed-up is reported as none.
Rows = list[tuple[str, list[Cost | None]]]  # a label, and its cost in each measured run


def run(overrides: Overrides) -> None:
    profile(train.config_to_try("profile", overrides))


def profile(config: TrainConfig) -> None:
    """Measures the same steps without step graphs and with them, and prints the two side by side."""
    with join_ranks(config.env_device) as ranks:
        if ranks.world_size > 1:
            raise UsageError("profile measures one process. Start it without torchrun.")
        with open_task(replace(config, step_graphs=False), ranks) as (env, dataset):
            obstacle = obstacle_of(innermost(env))
            probe = Probe(Trainer(config, ranks, env, dataset), has_parts=obstacle is None)
            plain = probe.measure()
            if obstacle:
                print(profile_text(plain, None, {}, obstacle.reason))
                return
            graphs = graph_step(env, "auto" if env.device.type == "cuda" else "emulated", config.compile)
            try:
                replayed = probe.measure(graphs)
                notes = {name: describe(x) for name, x in graphs.regions.items() if x.refusal and x.refusal.is_obstacle}
            finally:
                graphs.remove()
            print(profile_text(plain, replayed, notes))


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
        sections[-1].append(
            "There is no GPU, so the parts are not timed, and the collector and the update are not graphs."
        )
    return _with_short_paths("\n" + "\n\n".join("\n".join(lines) for lines in sections if lines))


def _row_label(name: str) -> str:
    """Returns a group's name as it is, and `group/term` as the term, indented."""
    _, slash, term = name.partition("/")
    return f"  {term}" if slash else name


def _part_names(runs: list[Measured]) -> list[str]:
    """Returns the names of the step's parts: the costliest group first, each followed by its terms.

    They come from all runs, since a manager that is replayed whole has no rows for its terms.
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
    lines = [f"  {name} {note}" for name, note in notes.items()]
    return ["What step_graphs cannot replay", *lines] if lines else []


def _gain(plain: Measured, graphs: Measured) -> str:
    before, after = (run.simulator_cost.launches / run.steps for run in (plain, graphs))
    change = f"A step takes {after:,.0f} launches in place of {before:,.0f}"
    gain = before / max(after, 1)
    if plain.seconds and graphs.seconds:
        change += f", and an iteration {1e3 * graphs.seconds:,.0f} ms in place of {1e3 * plain.seconds:,.0f}"
        gain = plain.seconds / graphs.seconds
    before, after = (1e3 * run.host_seconds / run.steps for run in (plain, graphs))
    change += f". Its Python takes {after:,.1f} ms in place of {before:,.1f}"
    if gain >= _MIN_GAIN and after <= before:
        return f"With step_graphs=true: {change}."
    return f"step_graphs gains nothing here. {change}."


def _with_short_paths(text: str) -> str:
    return re.sub(r"/\S*/site-packages/", "", text)
