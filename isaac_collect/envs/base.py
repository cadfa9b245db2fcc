"""The env protocol: what the collector and `evaluate` ask of every simulator."""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.devices import forked_rng
from isaac_collect.envs.extras import ExtraGroups
from isaac_collect.envs.log import EnvLog
from isaac_collect.envs.outside import WRAPPER, OutsideState
from isaac_collect.envs.spec import EnvSpec, describe
from isaac_collect.errors import UsageError
from isaac_collect.tensors import Key, Leaves

WRAPPER_ATTRIBUTE = "_isaac_collect_wrapper"

# (reward, terminated, truncated, final observation) -> the inputs [N] of the envs that are about to reset
Draw = Callable[[Tensor, Tensor, Tensor, Leaves], TensorDict]


@dataclass(frozen=True)
class Request:
    """What the caller needs from a step, so that an adapter can skip the rest."""

    final_keys: tuple[Key, ...] = ()  # the final observations to compute
    on_termination: bool = False  # compute them for terminations too, and not only for time-outs
    draw: Draw | None = None


class Step(NamedTuple):
    """One transition of all envs. The tensors may be the simulator's own: copy them before the next step."""

    obs: Leaves  # where done, the first observation of the next episode
    reward: Tensor
    terminated: Tensor  # Both flags are raw: see `Env.resolve_flags`.
    truncated: Tensor
    final_obs: Leaves | None  # valid where the request asked for it
    timeouts: np.ndarray | None = None  # the time-outs on the host, from envs that have them there anyway


class Env(ABC):
    """A wrapped vectorized env, as `wrap` returns it."""

    capturable = False  # `step` may run inside a graph
    reports_timeouts = False  # `Step.timeouts` is set whenever there are any
    no_final_obs: str | None = None  # why final observations cannot be computed, if they cannot
    final_obs_is_costly = False  # a final observation takes another pass through the simulator's code
    final_obs_is_optional = False  # a time-out that comes without one is left out of learning
    has_extras = False
    finite_horizon = False
    quaternions: str | None = None  # the simulator's order
    restarts = 0  # tells a collector that someone else has used the env
    not_saved: str | None = None  # what a checkpoint cannot hold, for the user

    def __init__(self, unwrapped: Any, num_envs: int, spec: EnvSpec) -> None:
        self.unwrapped = unwrapped
        self.num_envs = num_envs
        self.spec = spec
        self.device = spec.device
        self.single_action_space = spec.action_space
        self.truncation_wins = False
        self.clip_actions: float | None = None
        self.log = EnvLog()
        self.extra_groups = ExtraGroups()
        self._outside = OutsideState(dict)

    def reset(self, inputs: TensorDict | None = None) -> Leaves:
        """Start a new episode in every env."""
        self.restarts += 1
        return self._reset(inputs)

    @abstractmethod
    def _reset(self, inputs: TensorDict | None) -> Leaves: ...

    @abstractmethod
    def step(self, action: Tensor, request: Request) -> Step:
        """Take one step, and reset the envs that finish. `action` is only lent for the call."""

    def record_extras(self, names: Sequence[str]) -> None:
        """From now on these entries of `extras` are observation groups. It resets the env, to learn their shapes."""
        if not self.has_extras:
            raise UsageError(
                f"{type(self.unwrapped).__name__} has no extras. Return the values as an observation group."
            )
        before, self.extra_groups = self.extra_groups, ExtraGroups(names)
        try:
            with forked_rng(self.device):
                obs = self.reset()
        except UsageError:
            self.extra_groups = before
            raise
        self.spec = replace(self.spec, obs=describe(obs, self.num_envs, self.device, self.unwrapped))

    def resolve_flags(self, terminated: Tensor, truncated: Tensor) -> tuple[Tensor, Tensor]:
        """Make the two flags exclusive."""
        if self.finite_horizon:
            return terminated | truncated, torch.zeros_like(truncated)
        if self.truncation_wins:
            return terminated > truncated, truncated  # On flags, `a > b` is `a & ~b` in one kernel.
        return terminated, truncated > terminated

    def resets_late(self, with_inputs: bool) -> bool:
        """Whether a finished env spends the next step on its reset."""
        return False

    def expected_timeouts(self, num_steps: int) -> int | None:
        """Time-outs per env and rollout: a bound, or a guess if `reports_timeouts`. None if nothing is known."""
        return 1 if self.reports_timeouts else None

    def check_inputs(self, example: TensorDict | None) -> None:
        """Raise unless the env can start episodes from inputs like these, or with None from any at all."""
        raise UsageError(
            f"{type(self.unwrapped).__name__} resets itself, so it cannot take reset inputs. "
            "Drop reset_inputs, or write the env as an ic.Task."
        )

    def stagger(self, generator: torch.Generator) -> None:
        """Put each env at a random point of its time limit, so that they do not all time out together."""
        counter, limit = self._clock()
        if counter is None or not limit:
            raise UsageError("This env has no episode counter with a time limit to stagger. Set stagger=false.")
        counter.copy_(torch.randint(int(limit), counter.shape, generator=generator, device=counter.device))

    @property
    def time_limit(self) -> int | None:
        return self._clock()[1]

    @property
    def step_dt(self) -> float | None:
        """The seconds of one step, if the env says."""
        task = getattr(self.unwrapped, "unwrapped", self.unwrapped)
        one = next(iter(getattr(task, "envs", ())), None)  # of a Gymnasium vector env
        for owner in (self.unwrapped, task, getattr(one, "unwrapped", None)):
            if isinstance(seconds := getattr(owner, "step_dt", getattr(owner, "dt", None)), numbers.Real):
                return float(seconds)
        return None

    def terminations(self) -> dict[str, Tensor]:
        """Where a task names its ways to end: which envs each of them has ended in the last step."""
        manager = getattr(self.unwrapped, "termination_manager", None)
        return {name: manager.get_term(name) for name in manager.active_terms} if manager else {}

    def read_state(self) -> Leaves:
        """The present state of each env, in the fields of a reset input."""
        raise UsageError(f"{type(self.unwrapped).__name__} has no state that could start an episode. Drop states=.")

    def hand_back(self) -> None:  # noqa: B027
        """Called after a run of steps, before the user's code can touch the env again."""

    def _clock(self) -> tuple[Tensor | None, int | None]:
        return getattr(self.unwrapped, "episode_length_buf", None), getattr(self.unwrapped, "max_episode_length", None)

    def state_dict(self) -> dict[str, Any]:
        return {"outside": self._outside.changes()}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Restore what can be restored. True if the running episodes can go on."""
        self.load_curriculum(state)
        return False

    def load_curriculum(self, state: dict[str, Any]) -> None:
        """Only what outlives episodes, for an env with episodes and random streams of its own."""
        self._restore(state.get("outside", {}))

    @contextmanager
    def holding_curriculum(self) -> Iterator[None]:
        """For episodes that are no part of training. Afterwards, all that outlives episodes is as it was."""
        with self._outside.kept(self.device):
            yield

    def load_wrappers(self, state: dict[str, Any]) -> None:
        """Only the wrappers' part, such as the statistics without which a policy would see other observations."""
        self._restore({path: x for path, x in state.get("outside", {}).items() if path.startswith(WRAPPER)})

    def _restore(self, changes: dict[str, Any]) -> None:
        self._outside.restore(changes, self.device, self.num_envs)

    def load_step_counter(self, steps: int | None) -> None:  # noqa: B027
        """From another library's checkpoint, for a curriculum."""

    def close(self) -> None:
        """Let go of the env, which stays open and is as it was before `wrap`."""
        release(self.unwrapped, self)

    def _own_action(self, action: Tensor) -> Tensor:
        """A copy that the simulator may keep or change."""
        return action.clone() if self.clip_actions is None else action.clamp(-self.clip_actions, self.clip_actions)


def release(owner: Any, adapter: Env) -> None:
    if vars(owner).get(WRAPPER_ATTRIBUTE) is adapter:
        delattr(owner, WRAPPER_ATTRIBUTE)


def _inwards(bound: np.ndarray, direction: int) -> Tensor:
    """In float32, whose nearest number may lie outside a float64 Box."""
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
            self._bounds = [_inwards(space.low, 1).to(spec.device), _inwards(space.high, -1).to(spec.device)]

    def __call__(self, action: Tensor) -> Tensor:
        return action if self._bounds is None else action.clamp(*self._bounds)
