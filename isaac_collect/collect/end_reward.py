"""Notices a task that pays something special on the step that times out, so that this step is not left out."""

import torch
from torch import Tensor

_HISTORY = 3  # rewards, which give two jumps to compare with the last one
_MEMORY = 20_000  # time-outs, after which the evidence has faded to a third
_DEVIATIONS = 5.0  # Chance gets that far about once in a million looks.
_FADING = 0.99  # of the largest ordinary jump, in each rollout


class EndRewardWatch:
    """Compares how the reward jumps on a time-out's step with how it jumps on the step before. It reads nothing.

    A reward that knows nothing of the time limit does the same on both. `is_seen` stays true once it does not.
    """

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.is_seen = torch.zeros((), dtype=torch.bool, device=device)
        self._history = torch.zeros(num_envs, _HISTORY, device=device)
        self._ended = torch.ones(num_envs, _HISTORY, dtype=torch.bool, device=device)
        self._largest_jump = torch.zeros((), device=device)
        self._evidence = torch.zeros(3, device=device)  # for each of the three features of a jump
        self._variance = torch.zeros(3, device=device)  # of that sum

    def look(self, reward: Tensor, done: Tensor, truncated: Tensor) -> None:
        """Take a rollout, each [N, T]."""
        rewards = torch.cat([self._history, reward], 1)
        ended = torch.cat([self._ended, done], 1)
        self._history.copy_(rewards[:, -_HISTORY:])
        self._ended.copy_(ended[:, -_HISTORY:])

        jump = rewards.diff(dim=1).masked_fill(ended[:, :-1], 0.0)  # within an episode
        ordinary = jump.masked_fill(ended[:, 1:], 0.0)
        self.is_seen |= self._stands_out(jump[:, 2:] * truncated, ordinary)
        has_history = ~ended[:, :-3] & ~ended[:, 1:-2] & ~ended[:, 2:-1]
        self.is_seen |= self._differs_often(jump, ordinary, truncated & has_history)
        self.is_seen |= (truncated & ~has_history).sum() > truncated.numel() / 4  # Episodes are too short to tell.

    def _stands_out(self, at_time_outs: Tensor, ordinary: Tensor) -> Tensor:
        """One jump is enough, if no ordinary step has come near it."""
        self._largest_jump.copy_(torch.maximum(_FADING * self._largest_jump, ordinary.abs().max()))
        return at_time_outs.abs().max() > 3 * self._largest_jump

    def _differs_often(self, jump: Tensor, ordinary: Tensor, judged: Tensor) -> Tensor:
        """In direction, in size, or in being one of the rare large ones."""
        size = jump.abs()
        share = jump[:, 1:] / (size[:, 1:] + size[:, :-1] + 1e-30)
        is_large = size[:, 1:] > 3 * ordinary.square().mean().sqrt()
        difference = torch.stack([share, share.abs(), is_large]).diff(dim=2) * judged
        count = judged.sum()
        kept = (-count / _MEMORY).exp()
        self._evidence.mul_(kept).add_(difference.sum((1, 2)))
        self._variance.mul_(kept).add_(difference.square().sum((1, 2)))
        self._variance[:2] += 0.05 * count  # so that a slight and smooth trend is no evidence
        return (self._evidence.square() > _DEVIATIONS**2 * self._variance).any()

    def carried(self) -> dict[str, Tensor]:
        return {name.lstrip("_"): x for name, x in vars(self).items()}
