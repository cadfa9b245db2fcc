"""The profiler's findings, as text."""

import linecache
import re
from typing import NamedTuple

from isaac_collect.graphs.meter import Cost, Meter

OTHER, COLLECTOR, UPDATE = "the rest of the step", "the collector", "the update"
_MOST_LINES = 12
_LEAST_GAIN = 1.05

Rows = list[tuple[str, list[Cost | None]]]


class Measured(NamedTuple):
    """Of one iteration."""

    meter: Meter
    steps: int
    seconds: float | None  # only on a GPU

    def cost(self, name: str) -> Cost | None:
        """With the parts within it. None if it was never entered by itself."""
        costs = [cost for part, cost in self.meter.costs.items() if f"{part}/".startswith(f"{name}/")]
        return sum(costs, Cost()) if costs else None

    @property
    def of_the_steps(self) -> Cost:
        return sum((x for part, x in self.meter.costs.items() if part not in (COLLECTOR, UPDATE)), Cost())


def profile_text(plain: Measured, graphs: Measured | None, notes: dict[str, str], obstacle: str = "") -> str:
    """`notes` say why a part is not replayed, and `obstacle` why none is."""
    runs = [plain, graphs] if graphs else [plain]
    names = _names(plain)
    step: Rows = [
        (f"  {name.partition('/')[2]}" if "/" in name else name, [run.cost(name) for run in runs]) for name in names
    ]
    step.append(("in all", [run.of_the_steps for run in runs]))
    iteration: Rows = [(f"the simulator's {plain.steps} steps", [run.of_the_steps for run in runs])]
    iteration += [(name, [run.cost(name) for run in runs]) for name in (COLLECTOR, UPDATE)]
    sections = [
        _table("One step, on average", step, runs, plain.steps) if names else [],
        _table("One iteration", iteration, runs, 1),
        _waiting_lines(runs[-1]),
        _plain_parts(notes),
        [obstacle or _gain(plain, runs[-1])],
    ]
    if plain.seconds is None:
        sections[-1].append("There is no GPU, so nothing is timed, and the collector and the update are not graphs.")
    return _with_short_paths("\n" + "\n\n".join("\n".join(lines) for lines in sections if lines))


def _names(run: Measured) -> list[str]:
    """The costliest group first, each followed by its parts."""
    parts = [name for name, x in run.meter.costs.items() if name not in ("", COLLECTOR, UPDATE) and x.launches]

    def by_cost(names: set[str]) -> list[str]:
        return sorted(names, key=lambda name: (-(run.cost(name) or Cost()).launches, name))

    groups = by_cost({name.partition("/")[0] for name in parts})
    return [name for group in groups for name in (group, *by_cost({x for x in parts if x.startswith(f"{group}/")}))]


def _table(title: str, rows: Rows, runs: list[Measured], count: int) -> list[str]:
    columns = ["launches", "waits", *["ms"] * (runs[0].seconds is not None)]
    digits = 1 if count > 1 else 0
    width = max(len(title), *(len(label) for label, _ in rows))

    def line(label: str, groups: list[list[str]]) -> str:
        cells = ("".join(f"{cell:>10}" for cell in group).ljust(10 * len(columns)) for group in groups)
        return (label.ljust(width) + "    ".join(cells)).rstrip()

    def cells_of(cost: Cost | None) -> list[str]:
        values = [] if cost is None else [cost.launches, cost.waits, 1e3 * cost.seconds]
        return [f"{x / count:,.{places}f}" for x, places, _ in zip(values, (digits, digits, 2), columns)]

    headings = [line("", [[name.rjust(10 * len(columns))] for name in ("plain", "with step_graphs")])]
    lines = [line(label, [cells_of(cost) for cost in costs]) for label, costs in rows]
    return [*(headings if len(runs) > 1 else ()), line(title, [columns] * len(runs)), *lines]


def _waiting_lines(run: Measured) -> list[str]:
    lines = []
    for (where, cause), count in run.meter.waiting_lines.most_common(_MOST_LINES):
        file, _, number = where.rpartition(":")
        source = linecache.getline(file, int(number)).strip()
        lines.append(f"{count / run.steps:8.2f}  {where} {cause}\n{'':14}{source}")
    return ["The lines that most often make the host wait, per step", *lines] if lines else []


def _plain_parts(notes: dict[str, str]) -> list[str]:
    lines = [f"  {name} {note}" for name, note in notes.items() if not note.endswith("fewer than two ops")]
    return ["What step_graphs cannot replay", *lines] if lines else []


def _gain(plain: Measured, graphs: Measured) -> str:
    before, after = (run.of_the_steps.launches / run.steps for run in (plain, graphs))
    change = f"A step takes {after:,.0f} launches in place of {before:,.0f}"
    gain = before / max(after, 1)
    if plain.seconds and graphs.seconds:
        change += f", and an iteration {1e3 * graphs.seconds:,.0f} ms in place of {1e3 * plain.seconds:,.0f}"
        gain = plain.seconds / graphs.seconds
    return f"{'With step_graphs=true:' if gain >= _LEAST_GAIN else 'step_graphs gains nothing here.'} {change}."


def _with_short_paths(text: str) -> str:
    return re.sub(r"/\S*/site-packages/", "", text)
