"""Saves and restores a collector's state, for checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isaac_collect.collect.rollout import Rollout
from isaac_collect.envs.base import Env
from isaac_collect.resets.sampler import Sampler
from isaac_collect.utils.errors import check_state
from isaac_collect.utils.rng import global_streams, load_generator, load_global_streams
from isaac_collect.utils.tensors import copy_into, flatten, snapshot


@dataclass
class CollectorState:
    """The parts of a collector that its next rollout depends on. The keys of `save` are a stored format."""

    env: Env
    rollout: Rollout
    sampler: Sampler | None
    held_out_sampler: Sampler | None
    training_envs: Tensor
    has_user_policy: bool  # Such a policy draws from the global generators, so their states are saved too.

    def save(self, has_running_episodes: bool) -> dict[str, Any]:
        """Returns a copy of the state. `has_running_episodes` is False if the next rollout will reset every env."""
        watch = self.rollout.end_reward_watch
        state = {
            "generator": self.rollout.generator.get_state(),
            "env": self.env.state_dict(),
            "sampler": self.sampler.state_dict() if self.sampler else None,
            "held_out": self.held_out_sampler.state_dict() if self.held_out_sampler else None,
            "num_envs": len(self.training_envs),
            "training_envs": self.training_envs.clone(),
            "episodes": None,
            "end_reward": None,
            "users_policy": None,
        }
        if has_running_episodes:
            state["episodes"] = snapshot(flatten(self.rollout.state_tensors()))
        if watch:
            state["end_reward"] = snapshot(watch.carried())
        if self.has_user_policy:
            state["users_policy"] = {
                "streams": global_streams(self.env.device),
                "version": self.rollout.version_watch.state_dict(),
            }
        return state

    def load(self, state: Mapping[str, Any]) -> bool:
        """Restores all but the `EndRewardWatch`. Returns whether the running episodes can continue."""
        check_state("Collector", state, "sampler")
        load_generator(self.rollout.generator, state["generator"])
        user_policy = state.get("users_policy")
        if self.has_user_policy and user_policy:
            load_global_streams(user_policy["streams"], self.env.device)
            self.rollout.version_watch.load_state_dict(user_policy["version"])

        can_continue = self.env.load_state_dict(state["env"])
        can_continue &= _load_sampler(self.sampler, state["sampler"])
        can_continue &= _load_sampler(self.held_out_sampler, state.get("held_out"))
        first_envs = torch.arange(state.get("num_envs", self.env.num_envs))  # Older releases trained on these.
        can_continue &= state.get("training_envs", first_envs).tolist() == self.training_envs.tolist()

        live = flatten(self.rollout.state_tensors())
        saved = state["episodes"] or {}
        saved = _with_memory_flag(saved, live)
        can_continue &= {key: x.shape for key, x in live.items()} == {key: x.shape for key, x in saved.items()}
        if can_continue:
            copy_into(live, saved)
        return can_continue

    def load_end_reward_watch(self, state: Mapping[str, Any], episodes_continue: bool) -> bool:
        """Restores the `EndRewardWatch`. Returns whether it had seen a special reward on time-outs."""
        watch = self.rollout.end_reward_watch
        saved = state.get("end_reward")
        if not watch or not saved:
            return False
        live = watch.carried()
        if not episodes_continue:  # The per-env histories [N, ...] belong to the old episodes.
            live = {name: x for name, x in live.items() if x.dim() < 2}
        copy_into(live, saved)
        return bool(saved["is_seen"])


def _load_sampler(sampler: Sampler | None, saved: Any) -> bool:
    """Restores a sampler, if there is one. Returns whether the running episodes can continue."""
    if not sampler:
        return True
    return saved is not None and sampler.load_state_dict(saved)


def _with_memory_flag(saved: dict, live: dict) -> dict:
    """Older releases kept `is_init` in a TorchRL policy's memory only if the policy read it."""
    flag = "memory", "actor", "is_init"
    if flag in live and flag not in saved:
        return saved | {flag: torch.zeros_like(live[flag])}
    return saved
