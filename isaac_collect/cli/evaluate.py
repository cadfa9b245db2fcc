"""Score a checkpoint, episode by episode, from the task's own starts or from each row of a dataset."""

import filecmp
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.cli.scoring import EPISODES_HELP, SEED, Job, Source, open_sources, starts_note
from isaac_collect.cli.settings import OVERRIDES_HELP, RUN_HELP, config_of, open_run, take_path
from isaac_collect.cli.state_files import STEPS_BEFORE, FailureFile
from isaac_collect.collect.episodes import joined
from isaac_collect.collect.record import success_terms
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.learn.algorithm import Settings
from isaac_collect.run.assembly import open_dataset
from isaac_collect.run.checkpoints import env_state, policy_from
from isaac_collect.run.config.omega import literal
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.config.sections import ResetsConfig, ValidationConfig
from isaac_collect.run.folder import RunFolder, unused_path
from isaac_collect.score import table
from isaac_collect.score.figures import save_variation
from isaac_collect.score.statistics import interval_over_episodes
from isaac_collect.score.summary import details, summary, tells_groups_apart
from isaac_collect.score.trial import Condition, columns_of, open_trial
from isaac_collect.utils.errors import UsageError, check_choice
from isaac_collect.utils.ranks import Ranks, join_ranks

KEYS = f"""{RUN_HELP}\
  resets.path=<file>  # by default the run's own. With null, the task's own starts
{EPISODES_HELP}\
  by=<label>  # or a list: summarise by these columns of the dataset. By default, by each that has few values
  observations=false  # true adds each episode's final observation
  out=<run>/evaluation.csv
  failures=<file.npz>  # also write the states from shortly before each failure, as a file for resets.path=
  steps_before=[{STEPS_BEFORE[0]},{STEPS_BEFORE[1]}]  # the nearest and the farthest of those states, or one number
{OVERRIDES_HELP}"""
_SPLITS = ("training", "validation", "")  # The last is for rows of which that is not known.


class _Part(NamedTuple):
    """The episodes from one source of starts, under one condition."""

    condition: Condition
    source: Source
    records: TensorDict


def run(overrides: Overrides) -> None:
    folder, checkpoint = open_run(overrides)
    out = take_path(overrides, "out", unused_path(folder.path, "evaluation", ".csv"))
    job = Job.taken_from(overrides)
    by = overrides.take("by", [])
    keeps_obs = overrides.take("observations", False)
    check_choice("observations", keeps_obs, (False, True))
    failures = FailureFile.taken_from(overrides)
    steps_before = failures.steps_before if failures else range(0)
    config, trained_on = _configs(folder, overrides)
    _check_out(out, config, job)
    with join_ranks(config.env_device) as ranks:
        sources = open_sources(config, ranks, job, only_held_out="validation" in overrides.merged())
        groupings = _groupings(by, config, sources)
        parts = []
        for condition in job.conditions:
            with open_trial(config, ranks, env_state(checkpoint), overrides.get("env", {}), condition) as trial:
                policy = policy_from(checkpoint, trial.env.device)
                note = starts_note(config, trial.env)
                if failures:
                    failures.check_size(trial.env, len(job.conditions) * sum(source.count for source in sources))
                    success = success_terms(trial.env, config.resets.success or trained_on.resets.success)
                for source in sources:
                    played = trial.play(
                        policy, env_state(checkpoint), source.rows, source.count, job.repeats, keeps_obs, steps_before
                    )
                    parts.append(_Part(condition, source, _gather_records(played.records, ranks)))
    if not ranks.is_main:
        return
    for _, source, records in parts:
        if source.rows is not None:
            records["split"] = _splits(records["reset_row"], source.path, trained_on, ranks)
    print(f"Iteration {checkpoint['iteration']} of {folder.path}\n{note}")
    _report(parts, trial.env.spec, config, groupings, out)
    if failures:
        print(failures.write(joined([part.records for part in parts]), success))


def _configs(folder: RunFolder, overrides: Overrides) -> tuple[TrainConfig, TrainConfig]:
    """Returns the config to score with, and that config with the datasets that the run was trained on."""
    stored = TrainConfig().to_dict() | folder.read_config()  # the settings that the run was trained with
    typed = overrides.merged()  # the user's settings for this command
    defaults: Settings = {"seed": SEED}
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
    return config, trained_on


def _check_out(out: Path, config: TrainConfig, job: Job) -> None:
    for path in (*_files(config.resets.path), *_files(config.validation.path)):
        if out.exists() and path.exists() and out.samefile(path):
            raise UsageError(f"out={out} is the dataset itself. Pick another out=.")
    table.refuse_other_files(out, table.FIRST_COLUMNS, "an evaluation")
    figure = out.with_suffix(".png")
    if job.conditions != [{}] and (figure == out or (figure.exists() and not out.exists())):
        raise UsageError(f"The plot of vary would replace {figure}. Pick another out=.")


def _groupings(by: Any, config: TrainConfig, sources: list[Source]) -> list[str]:
    """Returns the labels that the user has named, and refuses one that the datasets lack before anything is played."""
    names = list(map(str, by if isinstance(by, list) else [by]))
    if names:
        labels = [name for source in sources for name in source.labels(config, torch.zeros(1, dtype=torch.int64))]
        for name in names:
            check_choice("label in by:", name, ["termination", *(["split"] if sources[0].rows else []), *labels])
    return names


def _gather_records(records: TensorDict, ranks: Ranks) -> Any:
    """Returns all ranks' records in row order on the first rank, and None on the others."""
    shards = ranks.gather(records.to_dict())
    if not ranks.is_main:
        return None
    whole = joined([TensorDict(shard, [len(shard["env"])]) for shard in shards])
    return whole[whole.get("reset_row", whole["episode"]).argsort(stable=True)]


def _splits(rows: Tensor, path: Any, trained_on: TrainConfig, ranks: Ranks) -> Tensor:
    """Returns for `rows` of the file at `path` whether the run has trained on them, as places in `_SPLITS`."""
    files, own = _files(path), _files(trained_on.resets.path)
    if len(files) == len(own) and all(map(_is_the_same, files, own)):
        if trained_on.validation.fraction is None:
            return torch.full_like(rows, _SPLITS.index("training"))
        training = open_dataset(trained_on, ranks)
        assert training is not None
        is_training = torch.isin(rows, training.numbers_at(torch.arange(len(training))))
        return torch.where(is_training, _SPLITS.index("training"), _SPLITS.index("validation"))
    may_overlap = any(not x.exists() or any(_is_the_same(x, file) for file in files) for x in own)
    is_named_as_held_out = files == _files(trained_on.validation.path)
    return torch.full_like(rows, _SPLITS.index("" if may_overlap and not is_named_as_held_out else "validation"))


def _files(path: Any) -> list[Path]:
    return [Path(x) for x in (path if isinstance(path, list) else [path]) if x is not None]


def _is_the_same(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and (a.samefile(b) or filecmp.cmp(a, b, shallow=False))


def _report(parts: list[_Part], spec: EnvSpec, config: TrainConfig, groupings: list[str], out: Path) -> None:
    """Writes the table, and prints its summary."""
    lengths = [len(part.records) for part in parts]
    records = joined([part.records for part in parts])
    results = table.result_columns(records, spec)
    if "split" in records:
        results["split"] = [_SPLITS[x] for x in records["split"].tolist()]
    varied = table.join_columns([columns_of(part.condition, n) for part, n in zip(parts, lengths)], lengths)
    labels = table.join_columns([x.source.labels(config, x.records.get("reset_row", None)) for x in parts], lengths)
    columns = table.with_labels(results | varied, labels)
    table.write_table(out, columns)

    label_names = list(columns)[len(results | varied) :]
    groupings = [f"label.{name}" if f"label.{name}" in columns else name for name in groupings]
    groupings = groupings or [name for name in label_names if tells_groups_apart(columns[name])]
    print(_summary_by_split(records), *details(columns, [*varied, *groupings]), sep="\n\n")
    print(f"\nEach episode's result is in {out}")
    if varied:
        _plot(parts, out.with_suffix(".png"))


def _summary_by_split(records: TensorDict) -> str:
    splits = records["split"].unique().tolist() if "split" in records else []
    if len(splits) < 2:
        return summary(records)
    names = [(_SPLITS[split] or "other").capitalize() for split in splits]
    return "\n".join(f"{name} rows, {summary(records[records['split'] == x])}" for name, x in zip(names, splits))


def _plot(parts: list[_Part], path: Path) -> None:
    conditions = list({repr(part.condition): part.condition for part in parts}.values())
    records = [joined([part.records for part in parts if part.condition is condition]) for condition in conditions]
    save_variation(path, conditions, {"": list(map(interval_over_episodes, records))})
    print(f"The score against each value is in {path}")
