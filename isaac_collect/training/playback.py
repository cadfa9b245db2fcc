"""`play` and `evaluate`: a trained policy's deterministic episodes."""

import csv
import io
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from isaac_collect.collect.evaluate import evaluate, run_episodes
from isaac_collect.errors import UsageError, check_count
from isaac_collect.resets.sampler import for_env
from isaac_collect.tasks.display import check_video, filming, viewing
from isaac_collect.tensors import dotted, flatten
from isaac_collect.training.assembly import open_task
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.ranks import join_ranks
from isaac_collect.training.run_folder import env_state, policy_from, write_atomically

_COLUMNS = ("reset_row", "episode_return", "episode_length", "terminated")


def play(config: TrainConfig, checkpoint: dict[str, Any], episodes: int, video: Path | None, viewer: bool) -> None:
    check_count("episodes", episodes)
    if video:
        check_video(video, viewer)
    with (
        join_ranks(config.device) as ranks,
        open_task(config, ranks, play=True, video=bool(video), viewer=viewer) as (env, dataset),
    ):
        env.load_wrappers(env_state(checkpoint))
        table = None if dataset is None else for_env(dataset, env)
        inputs_of = None if table is None else lambda numbers: table.rows(numbers % len(table))
        with filming(env, video) if video else viewing(env, viewer) as after_step:
            policy = policy_from(checkpoint, env.device)
            records = run_episodes(env, policy, episodes, inputs_of, nonfinite=config.nonfinite, after_step=after_step)
    print(_summary(records))


def evaluate_run(config: TrainConfig, checkpoint: dict[str, Any], out: Path) -> None:
    if config.resets.path is None:
        raise UsageError(
            "evaluate runs each row of a dataset. Add resets.path=<file>, or use play for the task's own starts."
        )
    _check_out(out, Path(config.resets.path))
    with join_ranks(config.device) as ranks, open_task(config, ranks) as (env, dataset):
        env.load_wrappers(env_state(checkpoint))
        own = evaluate(env, policy_from(checkpoint, env.device), dataset, nonfinite=config.nonfinite)
        records: TensorDict = torch.cat(ranks.gather(own.cpu()))
    if ranks.is_main:
        records = records[records["reset_row"].argsort()]
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, lambda file: file.write(_as_csv(records).encode()))
        print(f"{_summary(records)}\nEach row's result is in {out}")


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


def _summary(records: TensorDict) -> str:
    returns = records["episode_return"]
    return (
        f"{len(records)} episodes: mean return {returns.mean():.3f} (std {returns.std(correction=0):.3f}, "
        f"min {returns.min():.3f}, max {returns.max():.3f}), "
        f"mean length {records['episode_length'].float().mean():.1f}, "
        f"{records['terminated'].float().mean():.1%} terminated"
    )


def _as_csv(records: TensorDict) -> str:
    """Headers of groups start with "obs.", so no name can become a spreadsheet formula. Images are left out."""
    columns = {name: records[name] for name in _COLUMNS}
    for key, x in flatten(records["obs"]).items():
        if x.dim() <= 2:
            columns |= {f"obs.{dotted(key)}.{i}": column for i, column in enumerate(x.reshape(len(x), -1).T)}
    text = io.StringIO()
    csv.writer(text).writerows([list(columns), *zip(*(column.numpy() for column in columns.values()))])
    return text.getvalue()
