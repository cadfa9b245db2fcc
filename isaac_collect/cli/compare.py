"""Score several runs in the same episodes of one env, and say which differences are beyond the noise."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDict

from isaac_collect.cli.scoring import EPISODES_HELP, SEED, Job, open_sources
from isaac_collect.cli.settings import OVERRIDES_HELP, check_read_by, config_of, take_path
from isaac_collect.run.checkpoints import env_state
from isaac_collect.run.config.layers import for_new_run
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.config.sections import ResetsConfig, ValidationConfig
from isaac_collect.run.folder import unused_path
from isaac_collect.score import statistics, table
from isaac_collect.score.contenders import Contender, check_same_meaning, find_contenders, group_by_settings
from isaac_collect.score.figures import Shown, save_comparison
from isaac_collect.score.summary import mean_of, text_table
from isaac_collect.score.trial import Condition, columns_of, open_trial
from isaac_collect.score.waves import Played, are_paired
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.ranks import join_ranks, world_size
from isaac_collect.utils.settings import defaults_of
from isaac_collect.utils.tensors import Key, flatten

KEYS = f"""\
  runs=[a,b]  # folders, globs, a sweep's folder, or checkpoints, also rsl_rl's. The first gives the env
  checkpoint=latest  # best, or an iteration
  resets.path=<file>  # by default the task's own starts
{EPISODES_HELP}\
  out=comparison  # a folder
{OVERRIDES_HELP}"""
_EPISODE_COLUMNS = ("run", "group")
_SUMMARY_COLUMNS = ("group", "seeds")
Groups = dict[str, list[Contender]]
Results = dict[str, Played]  # by the run's name


def run(overrides: Overrides) -> None:
    contenders = find_contenders(overrides.take("runs"))
    which = overrides.take("checkpoint", "latest")
    out = take_path(overrides, "out", unused_path(Path(), "comparison", ""))
    job = Job.taken_from(overrides)
    imports = overrides.get("imports") or ()
    _check_out(out)
    host = next((contender for contender in contenders if contender.folder), None)
    config = _config(host, overrides)
    state = env_state(host.checkpoint(which, imports)) if host else None
    results: list[Results] = []
    with join_ranks(config.env_device) as ranks:
        [source, *others] = open_sources(config, ranks, job, only_held_out="validation" in overrides.merged())
        assert not others  # With validation.* typed, only those rows are played.
        for condition in job.conditions:
            with open_trial(config, ranks, state, overrides.get("env", {}), condition) as trial:
                env = trial.env
                for contender in contenders if not results else ():  # A misfit is refused before any run plays.
                    policy = contender.load(env, config, which, imports).policy
                    check_same_meaning(contender, policy, env, [*flatten(overrides.get("env", {})), *condition])
                results.append({})
                for contender in contenders:
                    print(f"Playing {source.count} episodes of {contender.name}", flush=True)
                    loaded = contender.load(env, config, which, imports)
                    env.clip_actions = (
                        config.clip_actions if "clip_actions" in overrides.merged() else loaded.clip_actions
                    )
                    played = trial.play(loaded.policy, loaded.env_state, source.rows, source.count, job.repeats)
                    results[-1][contender.name] = played
    groups = group_by_settings(contenders)
    labels = source.labels(config, played.records.get("reset_row", None))
    table.write_table(out / "episodes.csv", _episode_columns(groups, job.conditions, results, env.spec, labels))
    print(f"\nAll were scored with the env and the reward of {host.name if host else config.task}.")
    _report(groups, job.conditions, results, out)


def _check_out(out: Path) -> None:
    if world_size() > 1:
        raise UsageError("compare runs in one process. Start it without torchrun.")
    if out.is_file():
        raise UsageError(f"out={out} is a file. Name a folder.")
    table.refuse_other_files(out / "episodes.csv", _EPISODE_COLUMNS, "a comparison")
    table.refuse_other_files(out / "summary.csv", _SUMMARY_COLUMNS, "a comparison")


def _config(host: Contender | None, overrides: Overrides) -> TrainConfig:
    """Returns the first run's config, without its own start states: it has trained on those, and the others not."""
    if host is None or host.folder is None:
        if not overrides.get("task"):
            raise UsageError("rsl_rl's checkpoints do not name their task. Add task=<its id>.")
        check_read_by("compare", overrides)
        return for_new_run(overrides)
    typed = overrides.merged()
    resets: dict[str, Any] = {"order": "shuffle", "weights": None, "success": None}
    if "path" not in typed.get("resets", {}) and "fraction" not in typed.get("validation", {}):
        resets = resets | {"path": None} if "validation" in typed else defaults_of(ResetsConfig)
    validation = defaults_of(ValidationConfig)
    if "validation" in typed:
        validation["by"] = host.settings["validation"]["by"]
    return config_of("compare", host.folder, overrides, {"resets": resets, "validation": validation, "seed": SEED})


def _episode_columns(
    groups: Groups, conditions: list[Condition], results: list[Results], spec: Any, labels: table.Columns
) -> table.Columns:
    tables = []
    for condition, played in zip(conditions, results):
        for label, contender in ((label, contender) for label, group in groups.items() for contender in group):
            records = played[contender.name].records
            names = {"run": [contender.name] * len(records), "group": [label] * len(records)}
            own = names | columns_of(condition, len(records)) | table.result_columns(records, spec)
            tables.append(table.with_labels(own, labels))
    return table.join_columns(tables, [len(x["run"]) for x in tables])


def _report(groups: Groups, conditions: list[Condition], results: list[Results], out: Path) -> None:
    is_paired = all(are_paired(a, b) for played in results for a in played.values() for b in played.values())
    lines = [_summary_lines(groups, played, is_paired) for played in results]
    for condition, own in zip(conditions, lines):
        title = " ".join(f"{name}={x}" for name, [x] in columns_of(condition, 1).items())
        print(f"\n{title}".rstrip(), _as_text(own, groups), sep="\n")
    print("", *_notes(groups, results, is_paired), sep="\n")

    rows = [x | columns_of(condition, 1) for condition, own in zip(conditions, lines) for x in map(_as_columns, own)]
    table.write_table(out / "summary.csv", table.join_columns(rows, [1] * len(rows)))
    shown = {}
    for number, (label, group) in enumerate(groups.items()):
        curves = [curve for contender in group if (curve := contender.curve())]
        seeds = [mean_of(results[0][contender.name].records["episode_return"]) for contender in group]
        shown[label] = Shown(curves, [own[number]["episode_return"] for own in lines], seeds)
    save_comparison(out / "compare.png", conditions, shown)
    print(f"episodes.csv, summary.csv and compare.png are in {out}")


def _summary_lines(groups: Groups, played: Results, is_paired: bool) -> list[dict[str, Any]]:
    """Returns each group's line of the summary. Its difference is from the first group."""
    lines = []
    baseline = None
    for label, group in groups.items():
        records = [played[contender.name].records for contender in group]
        returns = np.stack(list(map(statistics.independent, records)))
        line = {"group": label, "seeds": len(group), "episode_return": statistics.score(returns)}
        if baseline is None:
            baseline = returns
        else:
            gap = statistics.difference(returns, baseline, is_paired)
            line |= {"difference": gap, "verdict": statistics.verdict(gap)}
        line["terminated"] = statistics.share(np.stack([statistics.independent(x, "terminated") for x in records]))
        names = {"iterations": " ".join(str(x.iteration) for x in group), "runs": " ".join(x.name for x in group)}
        lines.append(line | _means(records) | {"interval_over": "seeds" if len(group) > 1 else "episodes"} | names)
    return lines


def _means(records: list[TensorDict]) -> dict[str, float]:
    keys: list[Key] = [("episode_length",)]
    keys += [(kind, name) for kind in ("metric", "reward") for name in records[0].get(kind, {}).keys()]  # noqa: SIM118
    return {".".join(key): mean_of([mean_of(x.get(key, np.nan)) for x in records]) for key in keys}


def _as_columns(line: dict[str, Any]) -> table.Columns:
    columns: table.Columns = {}
    for name, value in line.items():
        if isinstance(value, statistics.Interval):
            columns |= {name: [value.mean], f"{name}_low": [value.low], f"{name}_high": [value.high]}
        else:
            columns[name] = [value]
    return columns


def _as_text(lines: list[dict[str, Any]], groups: Groups) -> str:
    """Returns a table with a line for each group, one with a column for each, and then the groups' settings."""
    names = [f"{number}: {_short_name(group)}" for number, group in enumerate(groups.values(), 1)]
    keys = ["seeds", "iterations", "episode_return", *(["difference", "verdict"] if len(groups) > 1 else [])]
    scores = text_table(["", *keys], [[name, *(x.get(key, "") for key in keys)] for name, x in zip(names, lines)])
    terms = ["episode_length", "terminated", *(key for key in lines[0] if key.startswith("metric."))]
    means = text_table(["mean of", *names], [[key, *(x.get(key, np.nan) for x in lines)] for key in terms])
    settings = "\n".join(f"  {number}: {label}" for number, label in enumerate(groups, 1))
    return f"{scores}\n\n{means}\n\n{settings}"


def _short_name(group: list[Contender]) -> str:
    """Returns a run's name, or for several a glob."""
    names = [contender.name for contender in group]
    return names[0] if len(names) == 1 else f"{os.path.commonprefix(names)}*"  # noqa: RUF071


def _notes(groups: Groups, results: list[Results], is_paired: bool) -> list[str]:
    notes = ["The brackets are 95% intervals over seeds, and each difference is that of the return from group 1."]
    if any(len(group) == 1 for group in groups.values()):
        notes.append("A group of one run has its interval over episodes, so another seed may well give another result.")
    if any(label == group[0].name for label, group in groups.items()):
        notes.append("Some runs share their settings and their seed. So the runs of those settings each stand alone.")
    if is_paired:
        notes.append("Each episode had the same start and the same random draws in every run.")
    else:
        notes.append("In this task the random draws depend on the policy, so the episodes are not taken as paired.")
    for name in results[0]:
        broken = sum(int(played[name].records["nonfinite"].sum()) for played in results)
        if broken:
            notes.append(f"{broken} episodes of {name} blew up with NaN or infinity, and are left out of its return.")
    return notes
