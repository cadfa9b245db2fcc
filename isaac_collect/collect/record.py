"""`record`: chooses whole episodes for a file, and notes what the batch lacks for them."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.collect.collector import Collector
from isaac_collect.collect.episode_file import EpisodeFile, check_new_file
from isaac_collect.collect.whole_episodes import each_episode
from isaac_collect.envs.base import Env, Request, Step
from isaac_collect.utils.errors import UsageError, check_choice, check_count, check_flag
from isaac_collect.utils.patching import hooked, replaced
from isaac_collect.utils.tensors import Leaves, dotted, flatten, nest, select, snapshot

_MAX_REJECTED = 1000  # episodes in a row that may be left out before `record` gives up, at the least

Success = Callable[[TensorDict], Any]


def record(
    collector: Collector,
    path: str | os.PathLike,
    episodes: int,
    *,
    only_successes: bool = False,
    success: Sequence[str] | Success | None = None,
) -> Path:
    """Starts new episodes, and writes that many whole ones to a new HDF5 file. Short ones are not favoured.

    success: termination terms, by default one called "success". Or a function of an episode [T], which has `obs`,
        `next_obs`, `actions`, `rewards`, `dones` and `terminated`.
    only_successes: leave out the other episodes.
    """
    check_count("episodes", episodes)
    check_flag("only_successes", only_successes)
    path = Path(path).expanduser()
    request = as_request(episodes, only_successes) + _origin(collector)
    check_new_file(path, request)
    env = collector.env
    function: Success | None = None
    terms: list[str] = []
    if callable(success):
        function = success
    else:
        terms = success_terms(env, success)
    if only_successes and not (terms or function):
        raise UsageError("This task has no termination term called 'success'. Say what counts as one, with success=.")
    if env.no_final_obs:
        warnings.warn(f"{env.no_final_obs} So the recording has no next_obs.", stacklevel=2)
    notes = _Notes(collector, terms)
    rejected = 0
    passes_on = False

    def follows(running: int) -> bool:
        nonlocal passes_on
        is_wanted = file.count + running < episodes and not passes_on
        passes_on = False
        return is_wanted

    with EpisodeFile(path, env, request) as file, notes.taken():
        for episode in each_episode(collector, notes.joined_with, follows):
            is_success = _is_success(episode, function)
            rejected += 1
            if episode["is_sound"].all() and (is_success or not only_successes):
                file.add(episode, is_success)
                rejected = 0
            # The last places go to other envs after a failure, since that env may never succeed.
            passes_on = rejected > 0 and episodes - file.count < collector.num_envs
            if file.count == episodes:
                break
            if rejected >= max(_MAX_REJECTED, 10 * episodes):
                raise UsageError(
                    f"{rejected} episodes in a row failed or had NaN, so {path} has only {file.count}. Use a better "
                    "policy, or keep the failures too."
                )
    return path


def as_request(episodes: int, only_successes: bool) -> str:
    """Returns the text by which an unfinished file is known as that of the same command."""
    return f"episodes={episodes} only_successes={only_successes}"


def _origin(collector: Collector) -> str:
    """Returns the rest of that text: the kind of task, and the run that the policy is from."""
    deployment = getattr(collector.policy, "deployment", {})
    shapes = [(dotted(key), field.shape) for key, field in collector.env.spec.obs.items()]
    return f" {type(collector.env.unwrapped).__name__} {shapes} {deployment.get('run')} {deployment.get('iteration')}"


def success_terms(env: Env, names: Sequence[str] | None) -> list[str]:
    """Returns the termination terms that count as a success: `names`, or else the one called "success"."""
    terms = list(env.terminations())
    if names and not terms:
        raise UsageError("success names termination terms, and this task has none. Drop it.")
    if names is None:
        return [name for name in terms if name == "success"]
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        check_choice("termination term", name, terms)
    return names


def _is_success(episode: TensorDict, function: Success | None) -> bool | None:
    """Whether the episode succeeded. None if nothing says what a success is."""
    if function:
        return bool(function(episode))
    if "success" in episode:
        return bool(episode["success"][-1])
    return None


class _Notes:
    """Notes each step as the env gives it. The batch lacks the states, and has zeros in place of NaN."""

    def __init__(self, collector: Collector, success_terms: list[str]) -> None:
        self._collector = collector
        self._env = env = collector.env
        self._success_terms = success_terms
        self._steps: list[Leaves] = []
        self._obs: Leaves = {}  # as the last reset or step has given them
        try:
            self._has_state = bool(env.read_state())
        except UsageError:
            self._has_state = False

    @contextmanager
    def taken(self) -> Iterator[None]:
        env = self._env
        with hooked(env, "reset", self._reset), hooked(env, "step", self._step), replaced(env, "capturable", False):
            yield  # A graph would not take notes.

    def _reset(self, reset: Callable[..., Leaves], *inputs: Any) -> Leaves:
        self._obs = snapshot(reset(*inputs))
        return self._obs

    def _state(self) -> Leaves:
        return snapshot(self._env.read_state()) if self._has_state else {}

    def _step(self, step: Callable[..., Step], action: Tensor, request: Request) -> Step:
        env = self._env
        note: dict[str, Any] = {"obs": nest(self._obs), "state": nest(self._state())}
        note["actions"] = env.action_that_runs(action).clone()
        if not env.no_final_obs:
            request = replace(request, final_keys=tuple(env.spec.obs), on_termination=True)
        before_resets: list[Leaves] = []
        with env.before_resets(lambda: before_resets.append(self._state())):
            result = step(action, request)
        done = (result.terminated | result.truncated).bool()
        self._obs = snapshot(result.obs)
        note |= {"rewards": result.reward.float().clone(), "dones": done}
        final_state = before_resets[0] if before_resets else None
        note["next_state"] = nest(_with_final(self._state(), final_state, done))
        if not env.no_final_obs:
            final = _with_final(self._obs, result.final_obs, done)
            if result.lacks_final_obs is not None:
                final = _with_final(final, None, result.lacks_final_obs)
            note["next_obs"] = nest(final)
        if self._success_terms:
            note["success"] = torch.stack([env.terminations()[name] for name in self._success_terms]).any(0)
        self._steps.append(flatten(note))
        return result

    def joined_with(self, batch: TensorDict) -> TensorDict:
        """Returns the rollout's notes and flags, as [N, T] on the host."""
        envs = self._collector.training_envs
        steps = batch["steps"]
        entries = {key: torch.stack([note[key] for note in self._steps], 1)[envs] for key in self._steps[-1]}
        self._steps.clear()
        entries |= flatten(steps.select("terminated", "truncated", "valid", "reset_row", strict=False))
        # A time-out's step may be invalid only because it is left out of learning, which does no harm here.
        is_sound = (steps["valid"] | steps["truncated"]) & entries["rewards",].isfinite()
        for key in self._collector.guard.keys:
            is_sound &= entries["obs", *key].reshape(*steps.shape, -1).isfinite().all(-1)
        entries["is_sound",] = is_sound
        return TensorDict(nest({key: x.cpu() for key, x in entries.items()}), steps.shape)


def _with_final(after: Leaves, final: Leaves | None, done: Tensor) -> Leaves:
    """Returns what a step has led to. Where an episode has ended, that is `final`, or NaN if it is not known."""
    if final is None:
        return {key: select(~done, x, torch.nan) if x.is_floating_point() else x for key, x in after.items()}
    return {key: select(done, final[key].to(x.dtype), x) for key, x in after.items()}
