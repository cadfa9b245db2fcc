"""Run an episode from each row of a dataset."""

import csv
import io
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.cli.settings import OVERRIDES_HELP, RUN_HELP, config_of, open_run, take_path
from isaac_collect.collect.episodes import evaluate
from isaac_collect.learn.algorithm import Settings
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.resets.fields import names_in, used_columns
from isaac_collect.resets.sources import load
from isaac_collect.run.assembly import open_dataset, open_task, read_rows, set_up
from isaac_collect.run.checkpoints import Checkpoint, env_state, policy_from
from isaac_collect.run.config.omega import literal
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.config.sections import ResetsConfig, ValidationConfig
from isaac_collect.run.folder import write_atomically
from isaac_collect.utils.errors import UsageError, check_count
from isaac_collect.utils.ranks import Ranks, join_ranks
from isaac_collect.utils.tensors import dotted, flatten

KEYS = f"""{RUN_HELP}\
  resets.path=<file>  # by default the run's own
  validation.path=<file>  # or validation.fraction=. Only those rows are played then
  repeats=1  # episodes from each row
  out=<run>/evaluation.csv
{OVERRIDES_HELP}"""
# Every table starts with these, which is how `_check_out` knows one.
_COLUMNS = ("reset_row", "episode_return", "episode_length", "terminated")
_FORMULA_STARTS = ("=", "+", "-", "@")

log = logging.getLogger("isaac_collect")


def run(overrides: Overrides) -> None:
    folder, checkpoint = open_run(overrides)
    out = take_path(overrides, "out", _unused_table_path(folder.path))
    repeats = overrides.take("repeats", 1)
    stored = TrainConfig().to_dict() | folder.read_config()  # the settings that the run was trained with
    typed = overrides.merged()  # the user's settings for this command
    defaults: Settings = {}
    if "path" in typed.get("resets", {}):  # Another file may lack the run's column of sampling weights.
        defaults["resets"] = {"order": "shuffle", "weights": None, "success": None}
    has_other_rows = overrides.get("resets", {}).get("path", stored["resets"]["path"]) != stored["resets"]["path"]
    run_validation = ValidationConfig(**stored["validation"] | {"num_envs": None})
    # The run's own held-out rows apply only if the user names neither others nor another file of start states.
    if "validation" in typed:
        defaults["validation"] = {"by": run_validation.by}
    elif not has_other_rows:
        defaults["validation"] = literal(vars(run_validation))
    config = config_of("evaluate", folder, overrides, defaults)
    trained_on = replace(
        config, resets=ResetsConfig(**stored["resets"]), validation=run_validation, num_envs=stored["num_envs"]
    )
    evaluate_run(config, checkpoint, out, repeats, trained_on, only_held_out="validation" in typed)


def _unused_table_path(folder: Path) -> Path:
    names = chain(["evaluation.csv"], (f"evaluation_{number}.csv" for number in count(2)))
    return next(folder / name for name in names if not (folder / name).exists())


def evaluate_run(
    config: TrainConfig, checkpoint: Checkpoint, out: Path, repeats: int, trained_on: TrainConfig, only_held_out: bool
) -> None:
    """Plays `repeats` episodes from each row, and writes the results to `out`.

    `trained_on` has the datasets of the run itself, by which each row is labelled as training or validation.
    """
    check_count("repeats", repeats)
    paths = [config.resets.path, config.validation.path]
    if only_held_out and config.validation.is_on:
        paths = [config.validation.path or config.resets.path]
    paths = [path for path in paths if path is not None]
    if not paths:
        raise UsageError(
            "evaluate runs each row of a dataset. Add resets.path=<file>, or use play for the task's own starts."
        )
    for path in chain.from_iterable(path if isinstance(path, list) else [path] for path in paths):
        _check_out(out, Path(path))
    with join_ranks(config.env_device) as ranks:
        datasets = [read_rows(path, config, ranks, held_out=True) for path in paths]
        if only_held_out and config.validation.fraction is not None:
            datasets = [datasets[0].split(1 - config.validation.fraction, by=config.validation.by)[1]]
        # The task opens without start states, since `evaluate` is given the rows itself.
        without_rows = replace(config, resets=ResetsConfig(), validation=ValidationConfig())
        with open_task(without_rows, ranks) as (env, _):
            set_up(env, None, config)
            env.load_curriculum(env_state(checkpoint))
            policy = policy_from(checkpoint, env.device)
            results = [evaluate(env, policy, rows, nonfinite=config.nonfinite, repeats=repeats) for rows in datasets]
            records = [_gather_records(result, ranks) for result in results]
    if not ranks.is_main:
        return
    tables = []
    for path, dataset, episodes in zip(paths, datasets, records):
        episodes["is_held_out"] = _is_held_out(episodes["reset_row"], path, trained_on, ranks)
        tables.append(label_columns(replace(config.resets, path=path), dataset, episodes["reset_row"]))
    labels = _join_labels(tables, [len(episodes) for episodes in records])
    all_records: TensorDict = torch.cat(records)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_table(out, _result_columns(all_records), labels)
    print(f"{_summary_by_split(all_records)}\nEach row's result is in {out}")


def _join_labels(tables: list[dict[str, Any]], lengths: list[int]) -> dict[str, list]:
    """Returns the label columns of several files, one below the other. A file that lacks a column gets empty cells."""
    labels: dict[str, list] = {name: [] for name in chain(*tables)}
    for table, length in zip(tables, lengths):
        for name, column in labels.items():
            column.extend(table.get(name, [""] * length))
    return labels


def _gather_records(records: TensorDict, ranks: Ranks) -> Any:
    """Returns all ranks' records in row order on the first rank, and None on the others."""
    shards = ranks.gather(records.to_dict())
    if not ranks.is_main:
        return None
    joined: TensorDict = torch.cat([TensorDict(shard, [len(shard["env"])]) for shard in shards])
    return joined[joined["reset_row"].argsort(stable=True)].cpu()


def _is_held_out(rows: Tensor, path: Any, trained_on: TrainConfig, ranks: Ranks) -> Tensor:
    """Returns a mask over `rows` of the file at `path`, true where the run has not trained on the row."""
    if path != trained_on.resets.path:
        return torch.ones_like(rows, dtype=torch.bool)
    if trained_on.validation.fraction is None:
        return torch.zeros_like(rows, dtype=torch.bool)
    training = open_dataset(trained_on, ranks)
    assert training is not None
    return ~torch.isin(rows, training.numbers_at(torch.arange(len(training))))


def _summary_by_split(records: TensorDict) -> str:
    is_held_out = records["is_held_out"]
    if is_held_out.all() or not is_held_out.any():
        return summary(records)
    return f"Training rows, {summary(records[~is_held_out])}\nValidation rows, {summary(records[is_held_out])}"


def _check_out(out: Path, dataset: Path) -> None:
    """Refuses to overwrite any file but an earlier evaluation."""
    if not out.exists():
        return
    if dataset.exists() and out.samefile(dataset):
        raise UsageError(f"out={out} is the dataset itself. Pick another out=.")
    header = ",".join(_COLUMNS).encode()
    with open(out, "rb") as file:
        if not header.startswith(file.read(len(header))):
            raise UsageError(f"{out} exists, and is not an evaluation. Remove it, or pick another out=.")


def summary(records: TensorDict) -> str:
    """Returns a line of statistics for the episodes. Those that blew up are counted apart."""
    num_nonfinite = int(records["nonfinite"].sum())
    if num_nonfinite:
        blown_up = f"{num_nonfinite} of {len(records)} episodes blew up with NaN or infinity, and have no return."
        if num_nonfinite == len(records):
            return blown_up
        return f"{blown_up} The other {summary(records[~records['nonfinite']])}"
    returns = records["episode_return"]
    return (
        f"{len(records)} episodes: mean return {returns.mean():.3f} (std {returns.std(correction=0):.3f}, "
        f"min {returns.min():.3f}, max {returns.max():.3f}), "
        f"mean length {records['episode_length'].float().mean():.1f}, "
        f"{records['terminated'].float().mean():.1%} terminated"
    )


def _result_columns(records: TensorDict) -> dict[str, Any]:
    """Returns the table's columns of results, without images.

    New columns go last, so that those of a released table keep their places.
    """
    columns = {name: records[name] for name in _COLUMNS}
    for key, x in flatten(records["obs"]).items():
        if x.dim() <= 2:
            columns |= {f"obs.{dotted(key)}.{i}": column for i, column in enumerate(x.reshape(len(x), -1).T)}
    terms = {name: fired.tolist() for name, fired in records.get("termination", {}).items()}
    terms["nonfinite"] = records["nonfinite"].tolist()
    causes = []
    for row, terminated in enumerate(records["terminated"].tolist()):
        cause = " and ".join(name for name, fired in terms.items() if fired[row])
        if not cause:
            cause = "terminated" if terminated else "time_out"
        causes.append(cause)
    split = ["validation" if is_held_out else "training" for is_held_out in records["is_held_out"].tolist()]
    return columns | {"repeat": records["repeat"], "termination": causes, "split": split}


def label_columns(resets: ResetsConfig, dataset: ResetDataset, rows: Tensor) -> dict[str, Any]:
    """Returns the rows' columns that are no part of a start state: text, and single numbers that `fields` omits."""
    table = dataset.table
    used = set(dataset.table.numbers)
    has_header = table.positions[:1] != [("0",)]  # Without a header, a CSV file's columns are named by number.
    # The dataset may have read only the columns in `fields`, so the file is read again for the others.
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
    """Writes the columns as CSV. A label that has a result's name gets `label.` in front."""
    columns = {name: x.numpy() if isinstance(x, Tensor) else x for name, x in results.items()}
    columns |= {f"label.{name}" if name in results else name: column for name, column in labels.items()}
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in (list(columns), *zip(*columns.values())))
    write_atomically(path, lambda file: file.write(text.getvalue().encode()))


def _as_text(cell: Any) -> Any:
    """Returns the cell, with an apostrophe in front if a spreadsheet would take it for a formula."""
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def write_failure_rates(path: Path, resets: ResetsConfig, dataset: ResetDataset, checkpoint: Checkpoint) -> None:
    """Writes each row's failure rate as CSV. Rows that were added to the file's are left out."""
    rates = torch.ones(len(dataset) - len(dataset.added or ()))  # A row's rate starts at 1.
    for rank_state in checkpoint["ranks"]:
        sampler = rank_state["collector"]["sampler"]
        shard = rates[sampler["shard"][0] :: sampler["shard"][1]]  # A shard is (rank, world_size).
        shard.copy_(sampler["order"]["failure_rate"][: len(shard)])
    rows = dataset.numbers_at(torch.arange(len(rates)))
    results = {"reset_row": rows, "failure_rate": rates.round(decimals=6)}
    write_table(path, results, label_columns(resets, dataset, rows))
