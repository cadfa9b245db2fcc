"""The states that each env went through shortly before its episode ended."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from isaac_collect.envs.base import Env
from isaac_collect.utils.tensors import Leaves, nest, snapshot


class LastStates:
    """Remembers each env's latest states. In `steps_before`, 1 is the state from which the last step was taken."""

    def __init__(self, env: Env, steps_before: range) -> None:
        self._env = env
        self._steps_before = steps_before[::-1]  # so that the states come in time order
        self._states: deque[Leaves] = deque(maxlen=max(steps_before, default=0))

    def note(self) -> None:
        """Call this before each step."""
        if self._steps_before:
            self._states.append(snapshot(self._env.read_state()))

    def record(self, episode_length: Tensor) -> dict[str, Any]:
        """Returns the `states` [N, steps, ...], and `is_in_episode` [N, steps], which a short episode needs."""
        if not self._steps_before:
            return {}
        chosen = [self._states[-min(steps, len(self._states))] for steps in self._steps_before]
        return {
            "states": nest({key: torch.stack([state[key] for state in chosen], 1) for key in chosen[0]}),
            "is_in_episode": torch.stack([episode_length >= steps for steps in self._steps_before], 1),
        }
