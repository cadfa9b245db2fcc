"""Time-outs: how they are bootstrapped, and where their final observations wait for the value pass.

The docstring of `Collector` describes the modes in `FINAL_OBS`. The value pass is in `values.py`.
"""

import warnings

import numpy as np
import torch
from torch import Tensor

from isaac_collect.envs.base import Env, Step
from isaac_collect.policy.network import Network
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Leaves

FINAL_OBS = ("bootstrap", "early", "auto", "all", "off")
_LONG_TIME_LIMIT = 100  # From this time limit on, "early" leaves out at most one sample in a hundred.
# For `EndRewardWatch`. A jump is the change of the reward from one step to the next.
_HISTORY = 3  # rewards kept from the rollout before, which give two jumps to compare with the next one
_EVIDENCE_TIME_OUTS = 20_000  # time-outs, after which the evidence has faded to a third
_DEVIATIONS = 5.0  # standard deviations that count as proof. Chance gets that far about once in a million tests.
_JUMP_DECAY = 0.99  # of the largest ordinary jump, in each rollout


def choose_final_obs(wanted: str, env: Env, needed_by_resets: bool) -> str:
    """Returns the mode that a collector runs in: `wanted`, with "auto" resolved, as far as the env allows it.

    needed_by_resets: the reset inputs read the final observations, so those are computed in any mode.
    """
    if env.no_final_obs is not None:
        chosen = _choose_without_final_obs(wanted, env.no_final_obs, needed_by_resets)
    elif wanted == "auto":
        chosen = _choose_automatically(env, needed_by_resets)
    else:
        chosen = wanted
    if wanted == "early" and env.time_limit == 1 and not env.finite_horizon:
        raise UsageError('Every step is a time-out, so final_obs="early" leaves nothing to learn from. Use "auto".')
    return chosen


def _choose_automatically(env: Env, needed_by_resets: bool) -> str:
    saves_time = env.final_obs_is_costly and not needed_by_resets and not env.finite_horizon
    if saves_time and (env.time_limit or 0) >= _LONG_TIME_LIMIT:
        return "early"
    return "bootstrap"


def _choose_without_final_obs(wanted: str, reason: str, needed_by_resets: bool) -> str:
    """Returns the mode for an env that cannot compute final observations, and warns of what that changes."""
    if wanted == "all":
        raise UsageError(f'{reason} So final_obs="all" is not possible. Use final_obs="early".')
    if needed_by_resets:
        warnings.warn(f'{reason} So ended["obs"] is the observation before the last step.', stacklevel=5)
    if wanted == "bootstrap":
        warnings.warn(
            f'{reason} This task leaves the step of each time-out out of learning, as with final_obs="early", unless '
            "its reward is special.",
            stacklevel=5,
        )
    return "off" if wanted == "off" else "early"


def gives_final_obs(env: Env) -> bool:
    """Whether the env gives final observations, as far as its steps have shown."""
    return env.no_final_obs is None and (env.has_shown_final_obs or not env.final_obs_is_optional)


def exact_final_obs(env: Env, has_critic: bool) -> str | None:
    """Returns the mode in which a time-out's step is learned from exactly. None if the env allows none."""
    if env.no_final_obs:
        return None
    if has_critic:
        return "bootstrap"
    return "all" if gives_final_obs(env) else None


def report_missing(chosen: str, env: Env) -> None:
    """Reports that an episode ended without a final observation: an error if one is required, or else a warning."""
    problem = 'The env ended an episode without extras["final_obs"], the observation before the reset.'
    if chosen == "all" or not env.final_obs_is_optional:
        raise UsageError(
            f'{problem} Add it, or use final_obs="early", which needs none. final_obs="off" bootstraps as rsl_rl does.'
        )
    warnings.warn(
        f"{problem} The step of such a time-out is left out of learning, unless its reward is special.", stacklevel=1
    )


def _next_power_of_two(count: int) -> int:
    """Rounds a slot count up to a power of two, since each growth costs a capture."""
    return 1 << max(count - 1, 0).bit_length()


class FinalObsBuffer:
    """The final observations of a rollout's time-outs, [slots, N, ...], kept for the value pass.

    Slot s of an env holds the final observation of its s-th time-out in the rollout.
    Each step writes every env's next free slot, and a time-out moves the env on, so no mask is needed. There is always
    room: an env either bounds its time-outs, or reports them on the host in time to grow, or gets a slot per step.
    For images a slot per step would double the batch, so their time-outs are read from the device if need be.
    """

    _not_captured = ("_host_count", "_env")  # not watched for changes after capture: see graphs/fingerprint.py

    def __init__(self, env: Env, critic: Network, num_steps: int) -> None:
        self._fields = {key: env.spec.obs[key] for key in critic.inputs}
        self._env = env
        self._num_steps = num_steps
        self._device = env.device
        self._envs = torch.arange(env.num_envs, device=env.device)
        self.count = torch.zeros_like(self._envs)  # each env's time-outs so far in this rollout
        self._host_count = np.zeros(env.num_envs, np.int64)  # the same, where the host learns of time-outs
        self.obs: Leaves = {}
        self.capacity = 0  # the slots that are allocated
        self.used = 0  # the slots that the value pass evaluates
        expected = env.expected_timeouts(num_steps)
        self._reads_timeouts_from_device = expected is None and bool(critic.image_keys)
        self._grows = env.reports_timeouts or self._reads_timeouts_from_device
        if expected is None:
            self.reserve(1 if self._grows else num_steps)
            self.used = 1
        else:
            self.reserve(expected)
            self.used = expected

    def reserve(self, timeouts: int) -> bool:
        """Makes room for this many time-outs per env. Returns whether the buffers moved."""
        capacity = min(timeouts + 1, self._num_steps)  # one more, for the writes after the last time-out
        if capacity <= self.capacity:
            return False
        for key, field in self._fields.items():
            grown = field.zeros(capacity, len(self._envs), device=self._device)
            if self.capacity:
                grown[: self.capacity] = self.obs[key]
            self.obs[key] = grown
        self.capacity = capacity
        return True

    def reserve_for(self, step: Step) -> bool:
        """Makes room for a step's time-outs, before they are stored. Returns whether the buffers moved."""
        timeouts = step.timeouts
        if self._reads_timeouts_from_device:
            _, truncated = self._env.resolve_flags(step.terminated.bool(), step.truncated.bool())
            timeouts = truncated.cpu().numpy()
        if timeouts is None:
            if self._grows:
                return False
            return self.reserve(self._max_timeouts())  # The step may have shortened the time limit.
        self._host_count += timeouts
        return self.reserve(_next_power_of_two(int(self._host_count.max())))

    def cover(self, timeouts: int) -> None:
        """Makes the value pass cover this many time-outs per env."""
        if self.capacity < min(timeouts + 1, self._num_steps):
            raise UsageError(
                f"An env timed out {timeouts} times in one rollout, more than its time limit allows. "
                "Keep max_episode_length in a tensor, or change it only between rollouts."
            )
        if timeouts > self.used:
            self.used = min(_next_power_of_two(timeouts), self.capacity)

    def new_rollout(self, is_one_graph: bool) -> None:
        """Prepares the slots for a rollout.

        With `is_one_graph`, the value pass is in the rollout's graph, and cannot wait for the count of time-outs.
        """
        self._host_count[:] = 0
        if not self._grows or is_one_graph:
            self.reserve(self._max_timeouts())  # A curriculum may have changed the time limit.
        if is_one_graph:
            self.used = self._max_timeouts()

    def _max_timeouts(self) -> int:
        """Returns the most time-outs that one env can have in a rollout."""
        bound = self._env.expected_timeouts(self._num_steps)
        return self._num_steps if bound is None else bound

    def store(self, final: Leaves, truncated: Tensor) -> None:
        """Writes `final` [N, ...] into each env's next free slot, and keeps it where `truncated` [N] is set."""
        slot = self.count.clamp(max=self.capacity - 1)  # only a graph's warm-up gets that far
        for key, slots in self.obs.items():
            slots.index_put_((slot, self._envs), final[key])
        self.count += truncated


class EndRewardWatch:
    """Notices a task that pays something special on the step that times out, so that this step is not left out.

    It compares how the reward jumps on a time-out's step with how it jumps on the step before, without a host read.
    A reward that knows nothing of the time limit does the same on both. `is_seen` stays true once it does not.
    """

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.is_seen = torch.zeros((), dtype=torch.bool, device=device)
        self._history = torch.zeros(num_envs, _HISTORY, device=device)
        self._ended = torch.ones(num_envs, _HISTORY, dtype=torch.bool, device=device)
        self._largest_jump = torch.zeros((), device=device)
        # Fading sums of a time-out's jump minus the jump before, in direction, in size and in being large
        self._evidence = torch.zeros(3, device=device)
        self._variance = torch.zeros(3, device=device)  # of those sums, if time-outs are like other steps

    def look(self, reward: Tensor, done: Tensor, truncated: Tensor) -> None:
        """Updates `is_seen` from a rollout. Each argument is [N, T]."""
        rewards = torch.cat([self._history, reward], 1)
        ended = torch.cat([self._ended, done], 1)
        self._history.copy_(rewards[:, -_HISTORY:])
        self._ended.copy_(ended[:, -_HISTORY:])

        jump = rewards.diff(dim=1).masked_fill(ended[:, :-1], 0.0)  # within an episode
        ordinary = jump.masked_fill(ended[:, 1:], 0.0)  # without the steps that end an episode
        self.is_seen |= self._stands_out(jump[:, 2:] * truncated, ordinary)
        # [N, T]: the three steps before belong to the same episode.
        has_history = ~ended[:, :-3] & ~ended[:, 1:-2] & ~ended[:, 2:-1]
        self.is_seen |= self._differs_often(jump, ordinary, truncated & has_history)
        self.is_seen |= (truncated & ~has_history).sum() > truncated.numel() / 4  # Episodes are too short to tell.

    def _stands_out(self, at_time_outs: Tensor, ordinary: Tensor) -> Tensor:
        """Whether a time-out's jump is far larger than any ordinary one. A single such jump is enough."""
        self._largest_jump.copy_(torch.maximum(_JUMP_DECAY * self._largest_jump, ordinary.abs().max()))
        return at_time_outs.abs().max() > 3 * self._largest_jump

    def _differs_often(self, jump: Tensor, ordinary: Tensor, judged: Tensor) -> Tensor:
        """Whether time-outs' jumps differ from those before: in direction, in size, or in being rare large ones.

        It is a paired z-test for each of the three, over the time-outs in `judged` [N, T].
        """
        size = jump.abs()
        # Each jump relative to itself and the one before, in [-1, 1], so that the reward's scale does not matter.
        share = jump[:, 1:] / (size[:, 1:] + size[:, :-1] + 1e-30)
        is_large = size[:, 1:] > 3 * ordinary.square().mean().sqrt()
        difference = torch.stack([share, share.abs(), is_large]).diff(dim=2) * judged
        count = judged.sum()
        decay = (-count / _EVIDENCE_TIME_OUTS).exp()
        self._evidence.mul_(decay).add_(difference.sum((1, 2)))
        self._variance.mul_(decay).add_(difference.square().sum((1, 2)))
        self._variance[:2] += 0.05 * count  # so that a slight and smooth trend is no evidence
        return (self._evidence.square() > _DEVIATIONS**2 * self._variance).any()

    def carried(self) -> dict[str, Tensor]:
        """Returns the live tensors that a checkpoint holds. The attributes' names are its stored keys."""
        return {name.lstrip("_"): x for name, x in vars(self).items()}
