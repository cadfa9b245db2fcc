"""The env protocol: what the collector and `evaluate` ask of every simulator.

Start at `Env.step`, which takes a `Request` and returns a `Step`. Below `Env` are the helpers that adapters call on
every step. An adapter is a subclass of `Env` for one kind of env.

Reset inputs are a TensorDict with a row for each env, which says how its next episode starts.
"""

import math
import numbers
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.attributes import WRAPPER, EnvAttributes
from isaac_collect.envs.extras import ExtraGroups
from isaac_collect.envs.held_out import HeldOutEnvs
from isaac_collect.envs.plain_data import Loader
from isaac_collect.envs.spec import EnvSpec, Field
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import import_named
from isaac_collect.utils.rng import global_streams, seed_global_streams
from isaac_collect.utils.tensors import Key, Leaves, dotted, flatten

WRAPPER_ATTRIBUTE = "_isaac_collect_wrapper"  # set on the user's env, so that `wrap` finds its adapter again
# (reward, terminated, truncated, final observation) -> the inputs [N] of the envs that are about to reset
# Inputs with fewer rows are for that many `held_out_envs`, and the others start as the task has them start.
Draw = Callable[[Tensor, Tensor, Tensor, Leaves], TensorDict]


@dataclass(frozen=True)
class Request:
    """What the caller needs from a step, so that an adapter can skip the rest."""

    final_keys: tuple[Key, ...] = ()  # the final observations to compute
    on_termination: bool = False  # compute them for terminations too, and not only for time-outs
    draw: Draw | None = None  # called before the envs reset, for their reset inputs
    written: Leaves | None = None  # all that the policy wrote beside the action, for an env that `reads_the_policy`


class Step(NamedTuple):
    """One transition of all envs. The tensors may be the simulator's own: copy them before the next step."""

    obs: Leaves  # where done, the first observation of the next episode
    reward: Tensor
    terminated: Tensor  # Both flags are raw: see `Env.resolve_flags`.
    truncated: Tensor
    final_obs: Leaves | None  # valid where the request asked for it
    timeouts: np.ndarray | None = None  # the time-outs on the host, from envs that have them there anyway
    lacks_final_obs: Tensor | None = None  # the ended episodes [N] for which the observation before the step stands in


class Env(ABC):
    """A wrapped vectorized env, as `wrap` returns it."""

    capturable = False  # `step` may run inside a graph
    reports_timeouts = False  # `Step.timeouts` is set whenever there are any
    no_final_obs: str | None = None  # why final observations cannot be computed, if they cannot
    final_obs_is_costly = False  # a final observation takes another pass through the simulator's code
    final_obs_is_optional = False  # a time-out that comes without one is left out of learning
    has_shown_final_obs = False  # an env where they are optional has given one
    may_lack_some_final_obs = False  # `Step.lacks_final_obs` is set
    reads_the_policy = False  # it needs `Request.written`
    has_extras = False  # its steps come with an `extras` dict
    can_restart = True  # `reset` starts new episodes
    is_simulator = False  # Isaac Lab or mjlab: reset inputs are written into its scene, and then passed to `apply`
    apply: Callable[..., None] | None = None  # the user's `apply(env, env_ids, inputs)`: see `wrap`
    finite_horizon = False  # a time-out is a termination
    quaternions: str | None = None  # the simulator's order of components, such as "wxyz"
    restarts = 0  # counts resets, which tells a collector that other code has used the env
    not_saved: str | None = None  # what a checkpoint cannot hold, for the user

    def __init__(self, unwrapped: Any, num_envs: int, spec: EnvSpec) -> None:
        self.unwrapped = unwrapped
        self.num_envs = num_envs
        step_dt = getattr(unwrapped, "step_dt", None)
        if isinstance(step_dt, numbers.Real):
            spec = replace(spec, step_dt=float(step_dt))
        self.spec = spec
        self.device = spec.device
        self.single_action_space = spec.action_space
        self.truncation_wins = False  # True makes a step with both flags a time-out
        self.clip_actions: float | None = None
        self.log = EnvLog()
        self.extra_groups = ExtraGroups()
        self._attributes = EnvAttributes(dict)  # tracks nothing, until an adapter replaces it
        self._held_out_envs: dict[int, HeldOutEnvs] = {}

    def reset(self, inputs: TensorDict | None = None) -> Leaves:
        """Starts a new episode in every env, and returns the first observation."""
        self.restarts += 1
        self.extra_groups.is_after_reset = True
        return self._reset(inputs)

    @abstractmethod
    def _reset(self, inputs: TensorDict | None) -> Leaves: ...

    @abstractmethod
    def step(self, action: Tensor, request: Request) -> Step:
        """Takes one step, and resets the envs that finish. The caller reuses `action`, so do not keep it."""

    def resolve_flags(self, terminated: Tensor, truncated: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a step's raw flags as (terminated, truncated), with at most one set for each env."""
        if self.finite_horizon:
            return terminated | truncated, torch.zeros_like(truncated)
        if self.truncation_wins:
            return terminated > truncated, truncated  # On flags, `a > b` is `a & ~b` in one kernel.
        return terminated, truncated > terminated

    def timed_out(self, terminated: Tensor, truncated: Tensor) -> Tensor:
        """Returns, from a step's raw flags, the envs that the time limit has ended, also under a finite horizon."""
        if self.truncation_wins:
            return truncated
        return truncated > terminated

    def held_out_envs(self, count: int) -> HeldOutEnvs:
        """Returns the envs that are held out for validation, when there are `count` of them."""
        if count not in self._held_out_envs:
            self._held_out_envs[count] = HeldOutEnvs(count, self.num_envs, self.device)
        return self._held_out_envs[count]

    def resets_late(self, with_inputs: bool) -> bool:
        """Whether a finished env spends the next step on its reset."""
        return False

    def expected_timeouts(self, num_steps: int) -> int | None:
        """Returns the time-outs per env and rollout: a bound, or a guess if `reports_timeouts`. None if unknown."""
        return 1 if self.reports_timeouts else None

    def check_inputs(self, example: TensorDict | None) -> None:
        """Raises unless the env can start episodes from inputs like these, or with None from any at all."""
        raise UsageError(
            f"{type(self.unwrapped).__name__} resets itself, so it cannot take reset inputs. "
            "Drop reset_inputs, or write the env as an ic.Task."
        )

    def stagger(self, generator: torch.Generator) -> None:
        """Puts each env at a random point of its time limit, so that they do not all time out together."""
        counter, limit = self._clock()
        if counter is None or not limit:
            raise UsageError("This env has no episode counter with a time limit to stagger. Set stagger=false.")
        counter.copy_(torch.randint(int(limit), counter.shape, generator=generator, device=counter.device))

    @property
    def time_limit(self) -> int | None:
        """The most steps of an episode, if the env says."""
        return self._clock()[1]

    @property
    def step_dt(self) -> float | None:
        """The seconds of one step, if the env says."""
        task = getattr(self.unwrapped, "unwrapped", self.unwrapped)
        first_env = next(iter(getattr(task, "envs", ())), None)  # of a Gymnasium vector env
        for owner in (self.unwrapped, task, getattr(first_env, "unwrapped", None)):
            seconds = getattr(owner, "step_dt", getattr(owner, "dt", None))
            if isinstance(seconds, numbers.Real):
                return float(seconds)
        return None

    def terminations(self) -> dict[str, Tensor]:
        """Returns, for each termination term that the task names, which envs [N] it ended in the last step."""
        manager = getattr(self.unwrapped, "termination_manager", None)
        if manager:
            return {name: manager.get_term(name) for name in manager.active_terms}
        return {}

    def reward_term_names(self) -> list[str]:
        """Returns the names of the reward manager's terms, if the task has one."""
        return []

    def reward_terms(self) -> Tensor:
        """Returns what each reward term has added to the last step's reward, [N, terms]."""
        raise NotImplementedError

    def logging_each(self, wanted: Tensor) -> AbstractContextManager[dict[str, Tensor]]:
        """A context for one step. It yields the task's metrics [N] of those `wanted` episodes that end in it."""
        return nullcontext({})

    def filmed_env(self) -> Any:
        """Returns the object that a video shows."""
        return self.unwrapped

    def renderer(self) -> Callable[[], Any] | None:
        """Returns what gives the present image [H, W, 3], if the env has any."""
        return getattr(self.filmed_env(), "render", None)

    def before_resets(self, call: Callable[[], object]) -> AbstractContextManager[None]:
        """A context in which a step calls `call` while `read_state` still shows the episodes that have ended."""
        return nullcontext()

    def seed_episodes(self, seed: int) -> None:
        """Seeds all that the next reset and its episodes draw."""
        seed_global_streams(seed)

    def resets_apart(self) -> AbstractContextManager[None]:
        """A context for one step, in which an env's reset does not change what the other envs draw later."""
        return nullcontext()

    def random_streams(self) -> list[Tensor]:
        """Returns the states of the generators that all envs share."""
        streams = global_streams(self.device)
        plain = torch.tensor([*streams["python"][1][-2:], streams["numpy"][1][0], streams["numpy"][2]])
        return [plain, *(state for state in streams.values() if isinstance(state, Tensor))]

    def start_states(self, obs: Leaves) -> list[Tensor]:
        """Returns what tells the starts of a reset from another's. `obs` is its observation."""
        return list(obs.values())

    def keeping_settings(self, keys: list[Key]) -> Callable[[], None]:
        """Notes these settings of the task's config, and returns what puts them back after a curriculum."""
        return lambda: None

    def read_state(self) -> Leaves:
        """Returns the present state of each env, in the fields of a reset input."""
        raise UsageError(
            f"{type(self.unwrapped).__name__} has no state that could start an episode. Drop states= or failures=."
        )

    def joint_names(self) -> dict[str, list[str]]:
        """Returns each asset's joints, in the order in which a start state gives them."""
        return {}

    def deployment(self, actor_keys: list[Key]) -> dict[str, Any]:
        """Returns what a robot's code needs beside the weights. Training saves it, so export needs no simulator."""
        width = math.prod(self.spec.action.shape)
        action = {"kind": "as_it_is", "width": width, "joint_names": [], "joint_ids": []}
        action |= {"scale": [1.0] * width, "offset": [0.0] * width, "clip": None}
        description: dict[str, Any] = {"step_dt": self.step_dt, "actions": {"action": action}, "undescribed": []}
        description |= {name: {} for name in ("joints", "commands", "groups")}
        return {"clip_actions": self.clip_actions, "action_bounds": self._action_bounds(), "description": description}

    def _action_bounds(self) -> list | None:
        """Returns the lowest and the highest action that `action_that_runs` lets through, or None for no bounds."""
        if not isinstance(self.spec.action_space, Box):
            return None
        extreme = torch.full((1, *self.spec.action.shape), torch.inf, device=self.device)
        bounds = torch.cat([self.action_that_runs(-extreme), self.action_that_runs(extreme)])
        return bounds.tolist() if bounds.isfinite().any() else None

    def time_out(self, index: int) -> None:
        """Makes one env reach its time limit on the next step, if it has a counter for that."""
        counter, limit = self._clock()
        if counter is not None and limit:
            with torch.inference_mode():
                counter[index] = int(limit) - 1

    def action_reach(self) -> np.ndarray | None:
        """Returns how large each action must be to take its joint to a limit, where actions drive joints."""
        task = getattr(self.unwrapped, "unwrapped", self.unwrapped)
        if getattr(task, "action_manager", None) is None:
            return None
        return import_named("isaac_collect.sims.internals:actions_at_joint_limits")(task.action_manager)

    def make_writable(self) -> None:  # noqa: B027
        """Makes the tensors that steps created in `inference_mode` writable outside it. Called after a run of steps."""

    def _clock(self) -> tuple[Tensor | None, int | None]:
        """Returns the env's episode counter [N] and its time limit. Either may be None."""
        return getattr(self.unwrapped, "episode_length_buf", None), getattr(self.unwrapped, "max_episode_length", None)

    def state_dict(self) -> dict[str, Any]:
        # "outside" is the state that the env keeps in its own objects, such as a curriculum's: see `attributes.py`.
        return {"outside": self._attributes.changes(), "num_envs": self.num_envs}

    def unsaved_changes(self) -> list[str]:
        """Returns the names of what has changed in the env, and `state_dict` cannot hold."""
        return self._attributes.unsaved_changes()

    def reward_settings(self) -> Any:
        """Returns what decides the reward, as far as the env shows it. It has no part that training changes.

        A resumed run compares it with the saved one, to tell whether its best return can still be compared.
        """
        return self.time_limit

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Restores what can be restored. Returns whether the running episodes can continue."""
        self.load_curriculum(state)
        return False

    def load_curriculum(self, state: dict[str, Any]) -> None:
        """Restores only what outlives episodes, for an env that has its own episodes and random streams."""
        self._restore(state.get("outside", {}), state.get("num_envs"))

    @contextmanager
    def holding_curriculum(self) -> Iterator[None]:
        """A context for episodes that are no part of training. Afterwards, all that outlives episodes is as it was."""
        with self._attributes.kept(self.device, self.num_envs):
            yield

    def load_wrappers(self, state: dict[str, Any]) -> None:
        """Restores only the wrappers' state, such as the statistics that the policy's observations depend on."""
        wrapper_changes = {path: x for path, x in state.get("outside", {}).items() if path.startswith(WRAPPER)}
        self._restore(wrapper_changes, state.get("num_envs"))

    def _restore(self, changes: dict[str, Any], saved_num_envs: int | None) -> None:
        self._attributes.restore(changes, Loader(self.device, self.num_envs, saved_num_envs), can_wait=True)

    def load_step_counter(self, steps: int | None) -> None:  # noqa: B027
        """Sets the task's count of steps, for a curriculum, from another library's checkpoint."""

    def close(self) -> None:
        """Lets go of the env, which stays open and is as it was before `wrap`."""
        release(self.unwrapped, self)

    def action_that_runs(self, action: Tensor) -> Tensor:
        """Returns the action after clipping. It is a copy, which the simulator may keep or change."""
        if self.clip_actions is None:
            return action.clone()
        return action.clamp(-self.clip_actions, self.clip_actions)


def release(owner: Any, adapter: Env) -> None:
    """Removes `owner`'s link to `adapter`, by which `wrap` finds it again."""
    if vars(owner).get(WRAPPER_ATTRIBUTE) is adapter:
        delattr(owner, WRAPPER_ATTRIBUTE)


def _float32_bound(bound: np.ndarray, direction: int) -> Tensor:
    """Returns a Box's bound in float32, rounded in `direction`, since the nearest may lie outside a float64 Box."""
    exact = torch.tensor(bound, dtype=torch.float64)
    rounded = exact.float()
    is_outside = direction * (rounded - exact) < 0
    return torch.where(is_outside, rounded.nextafter(torch.tensor(direction * torch.inf)), rounded)


class BoxClip:
    """Clips actions to the bounds of a Box, and leaves those of other spaces alone."""

    def __init__(self, spec: EnvSpec) -> None:
        space = spec.action_space
        self._bounds = None
        if isinstance(space, Box):
            self._bounds = [
                _float32_bound(space.low, 1).to(spec.device),
                _float32_bound(space.high, -1).to(spec.device),
            ]

    def __call__(self, action: Tensor) -> Tensor:
        return action if self._bounds is None else action.clamp(*self._bounds)


def as_groups(obs: Any) -> Leaves:
    """Returns an observation as flat groups. A bare tensor is the group `policy`; a tuple's terms are numbered."""
    if not hasattr(obs, "items"):
        obs = {"policy": obs}
    leaves = flatten(obs)
    while tuples := [key for key, value in leaves.items() if isinstance(value, tuple)]:
        key = tuples[0]
        terms = dict(enumerate(leaves.pop(key)))
        leaves |= flatten(terms, key)
    return leaves


def per_env(x: Any) -> Any:
    """Returns a reward or a flag of shape [N, 1] as [N], and anything else unchanged."""
    if isinstance(x, torch.Tensor) and x.dim() == 2 and x.shape[1] == 1:
        return x[:, 0]
    return x


def check_obs(obs: Leaves, fields: dict[Key, Field], num_envs: int, what: str = "observation") -> None:
    """Raises unless `obs` matches `fields`. Copies broadcast and cast, so a change would otherwise pass unseen."""
    for key, expected in fields.items():
        value = obs.get(key)
        if value is None:
            raise UsageError(f"The env's {what} lacks the group {dotted(key)!r}. Return the same groups on every step.")
        shape = (num_envs, *expected.shape)
        if not isinstance(value, torch.Tensor) or value.shape != shape or value.dtype != expected.dtype:
            raise UsageError(
                f"The shape or dtype of the env's {what} group {dotted(key)!r} changed: it was "
                f"{list(shape)} {expected.dtype}, and is now {summarize_value(value)}. Keep both fixed, or pad."
            )


def summarize_value(value: Any) -> str:
    """Returns a tensor's shape, dtype and device, or another value's type, for an error message."""
    if isinstance(value, torch.Tensor):
        return f"{list(value.shape)} {value.dtype} on {value.device}"
    return f"a {type(value).__name__}"


def check_per_env(num_envs: int, **values: Any) -> None:
    """Raises unless each value is a tensor [N]."""
    for name, value in values.items():
        if not isinstance(value, torch.Tensor) or value.shape != (num_envs,):
            raise UsageError(f"The env's {name} is {summarize_value(value)}. Return a tensor of shape [{num_envs}].")


class EnvLog:
    """Means of the terms in `extras["log"]`, without a host read per step.

    It counts each value once. Simulators leave old values in the dict until the next reset replaces them.
    """

    def __init__(self) -> None:
        self.always_new = False  # for an env that overwrites its values on every step, where torch cannot see it
        self.images: Mapping[str, Tensor] = {}  # the latest, for rsl_rl's logger
        self._last_dict: object = None
        self._last: dict[str, tuple[Any, int]] = {}  # each term's last value, and its count of in-place writes
        self.clear()

    def clear(self) -> None:
        self._numbers: defaultdict[str, list[float]] = defaultdict(list)
        self._stacks: defaultdict[torch.device, list[tuple[list[str], Tensor]]] = defaultdict(list)
        self._counts: defaultdict[str, int] = defaultdict(int)  # of the values that the sums above hold

    def add(self, extras: Any, count: bool = True) -> None:
        """Takes a step's new values. Without `count`, it only remembers them as seen."""
        self.images = extras.get("images", self.images)
        terms = extras.get("episode") or extras.get("log")
        if not isinstance(terms, Mapping):
            return
        fresh: defaultdict[torch.device, dict[str, Tensor]] = defaultdict(dict)
        for name, value in terms.items():
            version = 0  # torch's count of in-place writes
            if isinstance(value, Tensor) and not value.is_inference():
                version = value._version
            last, last_version = self._last.get(name, (None, 0))
            self._last[name] = (value, version)
            is_stale = terms is self._last_dict and value is last and version == last_version
            if not count or (is_stale and not self.always_new):
                continue
            if isinstance(value, Tensor) and value.numel():
                fresh[value.device][name] = value.float().sum() if value.dim() else value
                self._counts[name] += value.numel()
            elif isinstance(value, (float, int, numbers.Real)):  # The first two are far quicker to test for.
                self._numbers[name].append(float(value))
                self._counts[name] += 1
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                self._numbers[name].append(float(value.sum()))
                self._counts[name] += value.size
        self._last_dict = terms
        for device, values in fresh.items():
            self._stacks[device].append((list(values), torch.stack(list(values.values())).detach()))

    def means(self) -> dict[str, float]:
        """Returns each term's mean over all of its values since `clear`. It costs one host read."""
        values = defaultdict(list, {name: list(seen) for name, seen in self._numbers.items()})
        for stacks in self._stacks.values():
            names = [name for step_names, _ in stacks for name in step_names]
            for name, value in zip(names, torch.cat([stack for _, stack in stacks]).tolist()):
                values[name].append(value)
        return {name: sum(sums) / self._counts[name] for name, sums in values.items() if self._counts[name]}
