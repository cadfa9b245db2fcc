"""`collect`: a trained policy's rollouts on disk, one memory-mapped TensorDict per rollout."""

import json
import os
import re
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensordict import TensorDict
from tqdm import trange

from isaac_collect.errors import UsageError
from isaac_collect.training.assembly import build_collector, open_task
from isaac_collect.training.checkpoints import env_state, policy_from
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.ranks import join_ranks
from isaac_collect.training.run_folder import write_atomically
from isaac_collect.training.scene_states import check_states_path, recording_states

FORMAT = 1


def record(config: TrainConfig, checkpoint: dict[str, Any], out: Path, states: Path | None) -> None:
    """Write `config.iterations` rollouts. Only one is ever in memory, and the manifest counts only whole ones."""
    with join_ranks(config.device) as ranks:
        out = out / f"rank_{ranks.rank}" if ranks.world_size > 1 else out
        command = json.dumps([config.to_dict(), checkpoint["iteration"]]).encode()
        unfinished = out / ".unfinished"
        _make_room(out, unfinished, command)
        if states:
            check_states_path(
                states := states.with_stem(f"{states.stem}_rank_{ranks.rank}") if ranks.world_size > 1 else states
            )
        with open_task(config, ranks) as (env, dataset), ExitStack() as stack:
            env.load_curriculum(env_state(checkpoint))
            policy = policy_from(checkpoint, env.device)
            collector = build_collector(
                replace(config, final_obs="all", stagger=False), ranks, env, policy, dataset, traj_ids=True
            )
            if states:
                stack.enter_context(recording_states(env, states, config.iterations * config.num_steps_per_env))
            out.mkdir(parents=True, exist_ok=True)
            write_atomically(unfinished, lambda file: file.write(command))
            needed, free = collector.outline().bytes() * config.iterations, shutil.disk_usage(out).free
            if needed > free:
                raise UsageError(
                    f"This needs {needed / 2**30:.1f} GiB, and {out} has {free / 2**30:.1f}. Lower iterations=."
                )
            for rollout in trange(config.iterations, disable=not ranks.is_main):
                _write_rollout(collector.collect().cpu(), out / f"window_{rollout:06d}")
                manifest = {
                    "format": FORMAT,
                    "windows": rollout + 1,
                    "task": config.task,
                    "iteration": checkpoint["iteration"],
                }
                write_atomically(out / "manifest.json", lambda file, m=manifest: file.write(json.dumps(m).encode()))  # type: ignore[misc]
        ranks.any(False)  # Until all ranks have finished, the command must be able to run again on each.
        unfinished.unlink()
    print(f"Wrote {config.iterations} rollouts of {config.num_envs} envs and {config.num_steps_per_env} steps to {out}")


def _make_room(out: Path, unfinished: Path, command: bytes) -> None:
    """Only what an unfinished try of the same command has left is written anew."""
    if unfinished.is_file() and unfinished.read_bytes() == command:
        (out / "manifest.json").unlink(missing_ok=True)
        for folder in (*out.glob("window_*"), *out.glob(".partial")):
            shutil.rmtree(folder)
    elif out.exists() and (not out.is_dir() or any(not path.name.endswith(".partial") for path in out.iterdir())):
        raise UsageError(f"{out} is not empty. Pick another out=.")


def _write_rollout(batch: TensorDict, folder: Path) -> None:
    partial = folder.with_name(".partial")
    try:
        batch.memmap(str(partial))
        partial.rename(folder)
    except RuntimeError as error:  # torch ends its message with the system's error number.
        if not (number := re.search(r"\((\d+)\)$", str(error))):
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(folder)) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
