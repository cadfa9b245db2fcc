"""Write rollouts to disk as memory-mapped TensorDicts, or whole episodes as HDF5."""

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

from isaac_collect.cli.settings import OVERRIDES_HELP, RUN_HELP, config_of, open_run, take_path
from isaac_collect.cli.state_files import check_new_states_file, recording_states
from isaac_collect.collect.episode_file import SUFFIXES, check_new_file
from isaac_collect.collect.record import as_request, record
from isaac_collect.run.assembly import build_collector, open_task
from isaac_collect.run.checkpoints import Checkpoint, env_state, policy_from
from isaac_collect.run.config.overrides import Overrides
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.folder import write_atomically
from isaac_collect.utils.errors import UsageError, check_count, check_flag
from isaac_collect.utils.ranks import join_ranks

KEYS = f"""{RUN_HELP}\
  iterations=10  # rollouts
  deterministic=false  # true acts without exploration noise
  out=<run>/data  # or a file.hdf5, for whole episodes
  episodes=100  # for that file
  only_successes=false
  success=[success]  # the termination terms that count as one
  states=<file.npz>  # also write the scene's states, as a file for resets.path=
{OVERRIDES_HELP}"""
_ROLLOUT_KEYS = {"iterations", "states"}  # the keys that apply only when `out` is a folder
_EPISODE_DEFAULTS = {"episodes": 100, "only_successes": False, "success": None}  # only when it is an HDF5 file

FORMAT = 1  # the version of a folder of rollouts, in its manifest. On disk, a rollout is called a window.


def run(overrides: Overrides) -> None:
    folder, checkpoint = open_run(overrides)
    out = take_path(overrides, "out", folder.path / "data")
    deterministic = overrides.take("deterministic", False)
    check_flag("deterministic", deterministic)
    is_for_episodes = out.suffix.lower() in SUFFIXES
    unused = overrides.merged().keys() & (_ROLLOUT_KEYS if is_for_episodes else _EPISODE_DEFAULTS.keys())
    if unused:
        raise UsageError(
            f"{min(unused)}= has no effect with out={out}. Whole episodes go to a file that ends in .hdf5."
        )
    if is_for_episodes:
        options = {key: overrides.take(key, default) for key, default in _EPISODE_DEFAULTS.items()}
        write_episodes(config_of("collect", folder, overrides, {}), checkpoint, out, deterministic, options)
    else:
        states = overrides.take("states")
        config = config_of("collect", folder, overrides, {"iterations": 10})
        write_rollouts(config, checkpoint, out, deterministic, Path(states).expanduser() if states else None)


def write_episodes(
    config: TrainConfig, checkpoint: Checkpoint, out: Path, deterministic: bool, options: dict[str, Any]
) -> None:
    """Writes whole episodes to an HDF5 file, one for each rank. `options` are keywords of `record`."""
    check_count("episodes", options["episodes"])
    with join_ranks(config.env_device) as ranks:
        if ranks.world_size > 1:
            out = out.with_stem(f"{out.stem}_rank_{ranks.rank}")
        check_new_file(out, as_request(options["episodes"], options["only_successes"]))
        with open_task(config, ranks) as (env, dataset):
            env.load_curriculum(env_state(checkpoint))
            policy = policy_from(checkpoint, env.device)
            collector = build_collector(
                replace(config, final_obs="off"), ranks, env, policy, dataset, deterministic=deterministic
            )
            options["success"] = options["success"] or config.resets.success
            record(collector, out, **options)
    print(f"Wrote {options['episodes']} episodes to {out}")


def write_rollouts(
    config: TrainConfig, checkpoint: Checkpoint, out: Path, deterministic: bool, states: Path | None
) -> None:
    """Writes `config.iterations` rollouts. Only one is ever in memory, and the manifest counts only whole ones."""
    with join_ranks(config.env_device) as ranks:
        if ranks.world_size > 1:
            out = out / f"rank_{ranks.rank}"
        command = json.dumps([config.to_dict(), checkpoint["iteration"], deterministic]).encode()
        unfinished = out / ".unfinished"  # holds the command until it ends, so that a retry can clear its leftovers
        _prepare_folder(out, unfinished, command)
        if states:
            if ranks.world_size > 1:
                states = states.with_stem(f"{states.stem}_rank_{ranks.rank}")
            check_new_states_file("states", states)
        with open_task(config, ranks) as (env, dataset), ExitStack() as stack:
            env.load_curriculum(env_state(checkpoint))
            policy = policy_from(checkpoint, env.device)
            collector = build_collector(
                replace(config, final_obs="all", stagger=False),
                ranks,
                env,
                policy,
                dataset,
                traj_ids=True,
                deterministic=deterministic,
            )
            if states:
                stack.enter_context(recording_states(env, states, config.iterations * config.num_steps_per_env))
            out.mkdir(parents=True, exist_ok=True)
            write_atomically(unfinished, lambda file: file.write(command))
            _check_disk_space(out, needed=collector.outline().bytes() * config.iterations)
            for rollout in trange(config.iterations, disable=not ranks.is_main):
                _write_rollout(collector.collect().cpu(), out / f"window_{rollout:06d}")
                manifest = {
                    "format": FORMAT,
                    "windows": rollout + 1,
                    "task": config.task,
                    "iteration": checkpoint["iteration"],
                }
                _write_manifest(out, manifest)
        ranks.any(False)  # A barrier. Until all ranks have finished, each must keep its marker for a retry.
        unfinished.unlink()
    print(f"Wrote {config.iterations} rollouts of {config.num_envs} envs and {config.num_steps_per_env} steps to {out}")


def _prepare_folder(out: Path, unfinished: Path, command: bytes) -> None:
    """Clears what an unfinished try of the same command has left in `out`, and refuses any other content."""
    if unfinished.is_file() and unfinished.read_bytes() == command:
        (out / "manifest.json").unlink(missing_ok=True)
        for folder in (*out.glob("window_*"), *out.glob(".partial")):
            shutil.rmtree(folder)
    elif out.exists() and (not out.is_dir() or any(not path.name.endswith(".partial") for path in out.iterdir())):
        raise UsageError(f"{out} is not empty. Pick another out=.")


def _check_disk_space(out: Path, needed: int) -> None:
    free = shutil.disk_usage(out).free
    if needed > free:
        raise UsageError(f"This needs {needed / 2**30:.1f} GiB, and {out} has {free / 2**30:.1f}. Lower iterations=.")


def _write_manifest(out: Path, manifest: dict[str, Any]) -> None:
    write_atomically(out / "manifest.json", lambda file: file.write(json.dumps(manifest).encode()))


def _write_rollout(batch: TensorDict, folder: Path) -> None:
    """Writes under a temporary name and renames, so that `folder` is whole or absent."""
    partial = folder.with_name(".partial")
    try:
        batch.memmap(str(partial))
        partial.rename(folder)
    except RuntimeError as error:  # torch ends its message with the system's error number.
        number = re.search(r"\((\d+)\)$", str(error))
        if not number:
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(folder)) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
