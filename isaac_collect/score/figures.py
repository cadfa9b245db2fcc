"""The figures of `compare` and of `vary.*`."""

import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from isaac_collect.run.folder import write_atomically
from isaac_collect.score.statistics import Interval, interval
from isaac_collect.score.trial import Condition, as_label
from isaac_collect.utils.tensors import dotted

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
_LINES = ("-", "--", ":")
_POINTS = 200  # of a learning curve
_SCORE = "Episode return"


class Curve(NamedTuple):
    steps: np.ndarray
    returns: np.ndarray


class Shown(NamedTuple):
    """One group of runs."""

    curves: list[Curve]  # one for each seed that has logged any
    scores: list[Interval]  # one for each condition
    seed_scores: list[float]  # under the first condition


def _style(number: int) -> dict[str, str]:
    return {"color": _COLOURS[number % len(_COLOURS)], "linestyle": _LINES[number // len(_COLOURS) % len(_LINES)]}


def _as_text(label: str, width: int = 44) -> str:
    """Returns a label in lines. Matplotlib would read dollars as a formula, and hide one that begins with `_`."""
    text = textwrap.fill(label, width).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _figure(panels: int, legend_lines: int) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(4.8 * panels, 3.4 + 0.2 * legend_lines), layout="constrained")
    all_axes = list(figure.subplots(1, panels, squeeze=False)[0])
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    return figure, all_axes


def _save(figure: Any, path: Path) -> None:
    write_atomically(path, lambda file: figure.savefig(file, format="png", dpi=200))


def save_variation(path: Path, conditions: list[Condition], scores: dict[str, list[Interval]]) -> None:
    figure, [axes] = _figure(1, 0)
    _draw_variation(axes, conditions, scores)
    _save(figure, path)


def save_comparison(path: Path, conditions: list[Condition], groups: dict[str, Shown]) -> None:
    has_curves = any(group.curves for group in groups.values())
    figure, panels = _figure(1 + has_curves, sum(_as_text(label, 80).count("\n") + 1 for label in groups))
    if has_curves:
        _draw_curves(panels[0], groups)
    if conditions == [{}]:
        _draw_scores(panels[-1], groups)
    else:
        _draw_variation(panels[-1], conditions, {label: group.scores for label, group in groups.items()})
    handles = [panels[-1].plot([], [], **_style(number))[0] for number in range(len(groups))]
    labels = [f"{number}: {_as_text(label, 80)}" for number, label in enumerate(groups, 1)]
    figure.legend(handles, labels, loc="outside lower center", frameon=False)
    _save(figure, path)


def _draw_curves(axes: Any, groups: dict[str, Shown]) -> None:
    axes.set(xlabel="Env steps", ylabel=_SCORE, title="In training, by each run's own reward")
    for number, group in enumerate(groups.values()):
        if not group.curves:
            continue
        start = max(curve.steps[0] for curve in group.curves)
        steps = np.linspace(start, max(start, min(curve.steps[-1] for curve in group.curves)), _POINTS)
        seeds = np.stack([np.interp(steps, *curve) for curve in group.curves])
        mean, low, high = np.array([interval(values) for values in seeds.T]).T
        axes.plot(steps, mean, marker="o" if steps[0] == steps[-1] else None, **_style(number))
        axes.fill_between(steps, low, high, color=_style(number)["color"], alpha=0.18, linewidth=0)
    returns = np.concatenate([curve.returns for group in groups.values() for curve in group.curves])
    margin = 0.15 * np.ptp(returns) or 1.0  # The band of two seeds is so wide that it would flatten the curves.
    axes.set_ylim(returns.min() - margin, returns.max() + margin)


def _draw_scores(axes: Any, groups: dict[str, Shown]) -> None:
    axes.set(xlabel="Group", ylabel=_SCORE, title="In the same episodes, with 95% intervals")
    axes.set(xticks=range(1, len(groups) + 1), xlim=(0.5, len(groups) + 0.5))
    for number, group in enumerate(groups.values()):
        colour = _style(number)["color"]
        _draw_intervals(axes, [number + 1], group.scores[:1], color=colour, linestyle="none")
        if len(group.seed_scores) > 1:
            axes.plot([number + 1.12] * len(group.seed_scores), group.seed_scores, ".", color=colour, alpha=0.6)


def _draw_variation(axes: Any, conditions: list[Condition], scores: dict[str, list[Interval]]) -> None:
    keys = ", ".join(map(dotted, conditions[0]))
    axes.set(xlabel=_as_text(keys), ylabel=_SCORE, title="In the same episodes, with 95% intervals")
    values = [[as_label(x) for x in condition.values()] for condition in conditions]
    places = list(range(len(values)))
    if all(len(x) == 1 and type(x[0]) in (int, float) for x in values):
        places = [x[0] for x in values]
    else:
        axes.set_xticks(places, [_as_text(", ".join(map(str, x)), 14) for x in values])
    order = np.argsort(places)
    for number, own in enumerate(scores.values()):
        _draw_intervals(axes, [places[i] for i in order], [own[i] for i in order], **_style(number))


def _draw_intervals(axes: Any, places: list, scores: list[Interval], **style: str) -> None:
    mean, low, high = np.array(scores).T
    axes.errorbar(places, mean, np.abs([mean - low, high - mean]), marker="o", capsize=4, **style)
