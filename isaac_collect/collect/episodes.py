"""Returns and lengths of episodes, counted on the device."""

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.tensors import Leaves


class EpisodeCounter:
    def __init__(self, num_envs: int, num_steps: int, device: torch.device) -> None:
        # Return and length. float64 keeps long sums exact, and lets one buffer hold both.
        self.running = torch.zeros(num_envs, 2, dtype=torch.float64, device=device)
        self.staggered = torch.zeros(num_envs, dtype=torch.bool, device=device)  # still in a shortened first episode
        self._history = torch.zeros(num_steps, num_envs, 2, dtype=torch.float64, device=device)
        self._ended = torch.zeros(num_steps, num_envs, dtype=torch.bool, device=device)
        self._terminated, self._cut_short = torch.zeros_like(self._ended), torch.zeros_like(self._ended)

    def restart(self, staggered: bool) -> None:
        self.running.zero_()
        self.staggered.fill_(staggered)

    def including(self, reward: Tensor) -> tuple[Tensor, Tensor]:
        """Return and length with one more step, which has not been counted yet."""
        return (self.running[:, 0] + reward.nan_to_num(0.0, 0.0, 0.0)).float(), self.running[:, 1].long() + 1

    def count(self, t: Tensor, reward: Tensor, is_transition: Tensor, done: Tensor) -> None:
        self.running += torch.stack([reward, is_transition], 1)
        self._history.index_put_((t,), self.running)
        self.running.masked_fill_(done.unsqueeze(1), 0.0)

    def finish(self, terminated: Tensor, truncated: Tensor) -> None:
        """Take the rollout's flags, [T, N]."""
        done = terminated | truncated
        self._ended.copy_(done)
        self._terminated.copy_(terminated)
        self._cut_short.copy_(truncated & self.staggered & (done.cumsum(0) == 1))
        self.staggered &= ~done.any(0)

    def totals(self) -> Tensor:
        whole = (self._ended > self._cut_short).unsqueeze(-1)
        return torch.cat([whole.sum((0, 1)), torch.where(whole, self._history, 0.0).sum((0, 1))])

    def records(self, steps: Leaves) -> TensorDict:
        """The rollout's finished episodes, by time and then by env. `nonzero` is the one host read."""
        t, env = self._ended.nonzero().unbind(1)
        totals = self._history[t, env]
        records = {
            "env": env,
            "episode_return": totals[:, 0].float(),
            "episode_length": totals[:, 1].long(),
            "terminated": self._terminated[t, env],
            "cut_short": self._cut_short[t, env],
        }
        if ("reset_row",) in steps:
            records["reset_row"] = steps["reset_row",][env, t]
        return TensorDict(records, [len(env)], env.device)
