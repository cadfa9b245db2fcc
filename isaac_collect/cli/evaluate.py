"""Run an episode from each row of a dataset."""

import csv
import io
import logging
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.cli.overrides import Overrides
from isaac_collect.cli.settings import OVERRIDES, RUN_KEYS, config_of, open_run, take_path
from isaac_collect.collect.episodes import evaluate
from isaac_collect.devices import join_ranks
from isaac_collect.errors import UsageError, check_count
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.resets.sources import load
from isaac_collect.resets.table import names_in, used_columns
from isaac_collect.run.assembly import open_task
from isaac_collect.run.checkpoints import Checkpoint, env_state, policy_from
from isaac_collect.run.config import ResetsConfig, TrainConfig
from isaac_collect.run.folder import write_atomically
from isaac_collect.tensors import dotted, flatten

KEYS = f"""{RUN_KEYS}\
  resets.path=<file>  # by default the run's own
  repeats=1  # episodes from each row
  out=<run>/evaluation.csv
{OVERRIDES}"""
_COLUMNS = ("reset_row", "episode_return", "episode_length", "terminated")
_FORMULA_STARTS = ("=", "+", "-", "@")

log = logging.getLogger("isaac_collect")


def run(given: Overrides) -> None:
    folder, checkpoint = open_run(given)
    names = chain(["evaluation.csv"], (f"evaluation_{number}.csv" for number in count(2)))
    out = take_path(given, "out", next(folder.path / name for name in names if not (folder.path / name).exists()))
    repeats = given.take("repeats", 1)
    has_own_file = "path" in given.merged().get("resets", {})
    defaults = {"resets": {"order": "shuffle", "weights": None, "success": None}} if has_own_file else {}
    evaluate_run(config_of(folder, given, defaults), checkpoint, out, repeats)


def evaluate_run(config: TrainConfig, checkpoint: Checkpoint, out: Path, repeats: int) -> None:
    check_count("repeats", repeats)
    if config.resets.path is None:
        raise UsageError(
            "evaluate runs each row of a dataset. Add resets.path=<file>, or use play for the task's own starts."
        )
    paths = config.resets.path
    for path in paths if isinstance(paths, list) else [paths]:
        _check_out(out, Path(path))
    with join_ranks(config.env_device) as ranks, open_task(config, ranks) as (env, dataset):
        env.load_curriculum(env_state(checkpoint))
        own = evaluate(env, policy_from(checkpoint, env.device), dataset, nonfinite=config.nonfinite, repeats=repeats)
        shards = ranks.gather(own.to_dict())
    if ranks.is_main and dataset is not None:
        records: TensorDict = torch.cat([TensorDict(shard, [len(shard["env"])]) for shard in shards])
        records = records[records["reset_row"].argsort(stable=True)]
        out.parent.mkdir(parents=True, exist_ok=True)
        write_table(out, _results(records), label_columns(config.resets, dataset, records["reset_row"]))
        print(f"{summary(records)}\nEach row's result is in {out}")


def _check_out(out: Path, dataset: Path) -> None:
    """Only an earlier evaluation is overwritten."""
    if not out.exists():
        return
    if dataset.exists() and out.samefile(dataset):
        raise UsageError(f"out={out} is the dataset itself. Pick another out=.")
    header = ",".join(_COLUMNS).encode()
    with open(out, "rb") as file:
        if not header.startswith(file.read(len(header))):
            raise UsageError(f"{out} exists, and is not an evaluation. Remove it, or pick another out=.")


def summary(records: TensorDict) -> str:
    count = int(records["nonfinite"].sum())
    if count:
        blown_up = f"{count} of {len(records)} episodes blew up with NaN or infinity, and have no return."
        if count == len(records):
            return blown_up
        return f"{blown_up} The other {summary(records[~records['nonfinite']])}"
    returns = records["episode_return"]
    return (
        f"{len(records)} episodes: mean return {returns.mean():.3f} (std {returns.std(correction=0):.3f}, "
        f"min {returns.min():.3f}, max {returns.max():.3f}), "
        f"mean length {records['episode_length'].float().mean():.1f}, "
        f"{records['terminated'].float().mean():.1%} terminated"
    )


def _results(records: TensorDict) -> dict[str, Any]:
    """Images are left out. New columns go last, so that those of a released table keep their places."""
    columns = {name: records[name] for name in _COLUMNS}
    for key, x in flatten(records["obs"]).items():
        if x.dim() <= 2:
            columns |= {f"obs.{dotted(key)}.{i}": column for i, column in enumerate(x.reshape(len(x), -1).T)}
    terms = {name: fired.tolist() for name, fired in records.get("termination", {}).items()}
    terms["nonfinite"] = records["nonfinite"].tolist()
    names = [
        " and ".join(name for name, fired in terms.items() if fired[row])
        or ("terminated" if terminated else "time_out")
        for row, terminated in enumerate(records["terminated"].tolist())
    ]
    return columns | {"repeat": records["repeat"], "termination": names}


def label_columns(resets: ResetsConfig, dataset: ResetDataset, rows: Tensor) -> dict[str, Any]:
    """What the file says about these rows beside their start states: text, and single numbers that `fields` omits."""
    table = dataset.table
    used = set(dataset.table.numbers)
    has_header = table.positions[:1] != [("0",)]
    if resets.fields is not None and has_header:
        try:
            table = load(resets.path, resets.states, resets.decimal, None)[0]
            used = set(used_columns(table, list(table.columns), names_in(resets.fields, None)))
        except UsageError as error:
            log.warning("The columns outside resets.fields cannot be read, so they are left out. %s", error)
    numbers = {key: x[rows].numpy() for key, x in table.numbers.items() if key not in used and x.dim() == 1}
    texts = {
        key: [column[row] for row in rows.tolist()]
        for key, column in table.objects.items()
        if all(isinstance(cell, str | int | float | None) for cell in column)
    }
    return {dotted(key): column for key, column in (texts | numbers).items()}


def write_table(path: Path, results: Mapping[str, Any], labels: Mapping[str, Sequence]) -> None:
    columns = {name: x.numpy() if isinstance(x, Tensor) else x for name, x in results.items()}
    columns |= {f"label.{name}" if name in results else name: column for name, column in labels.items()}
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in (list(columns), *zip(*columns.values())))
    write_atomically(path, lambda file: file.write(text.getvalue().encode()))


def _as_text(cell: Any) -> Any:
    """A spreadsheet takes a leading apostrophe to mean text."""
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def write_failure_rates(path: Path, resets: ResetsConfig, dataset: ResetDataset, checkpoint: Checkpoint) -> None:
    """Of the rows that are in the file."""
    rates = torch.ones(len(dataset) - len(dataset.added or ()))
    for own in checkpoint["ranks"]:
        sampler = own["collector"]["sampler"]
        of_the_rank = rates[sampler["shard"][0] :: sampler["shard"][1]]
        of_the_rank.copy_(sampler["order"]["failure_rate"][: len(of_the_rank)])
    rows = dataset.numbers_at(torch.arange(len(rates)))
    results = {"reset_row": rows, "failure_rate": rates.round(decimals=6)}
    write_table(path, results, label_columns(resets, dataset, rows))
