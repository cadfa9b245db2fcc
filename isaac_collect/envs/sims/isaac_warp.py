"""Isaac Lab's Warp envs, manager-based and direct."""

from typing import Any

import torch
from tensordict import TensorDict

from isaac_collect.envs.sims.isaac_lab import IsaacLabEnv
from isaac_collect.errors import UsageError
from isaac_collect.tensors import Leaves


class IsaacWarpEnv(IsaacLabEnv):
    """Their observation code runs in Warp's own graphs, on state that no rehearsal reaches."""

    no_final_obs = "Isaac Lab's Warp envs give no final observation."

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.log.always_new = self._direct  # Its kernels write the log's tensors, unseen by torch.

    def _first_observation(self, device: torch.device) -> Leaves:
        return self._observation_of_a_reset(device)

    def _needs_hook(self, final_keys: tuple, draws: bool) -> bool:
        return not self._direct and super()._needs_hook(final_keys, draws)

    def check_inputs(self, example: TensorDict | None) -> None:
        if self._direct:
            raise UsageError(
                f"{type(self.unwrapped).__name__} resets inside a Warp graph, so it cannot take reset inputs. "
                "Use the task's torch form (sim.frontend=torch), or drop them."
            )
        super().check_inputs(example)
