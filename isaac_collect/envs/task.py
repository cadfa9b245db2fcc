"""Simulators written in torch: the class that users derive from, and its adapter."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from gymnasium import Space
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.attributes import EnvAttributes
from isaac_collect.envs.base import WRAPPER_ATTRIBUTE, BoxClip, Env, Request, Step, as_groups, check_per_env, per_env
from isaac_collect.envs.observations import describe
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError, check_count
from isaac_collect.utils.objects import plain_attributes
from isaac_collect.utils.patching import preceded
from isaac_collect.utils.rng import load_generator, make_generator, mix_seed
from isaac_collect.utils.tensors import Leaves, dotted, flatten, snapshot


class Task(ABC):
    """A vectorized simulator in torch. Keep its state in `self.state`, and draw from `self.generator`.

    Set `capturable` if `reset`, `step` and `observe` have fixed shapes, never read the device and change state in
    place. The whole rollout is then one graph.
    """

    capturable = False
    _not_captured = (WRAPPER_ATTRIBUTE,)  # what a graph's fingerprint skips: see `graphs.fingerprint`

    def __init__(
        self,
        num_envs: int,
        action_space: Space,
        max_episode_length: int | None = None,
        device: str | torch.device = "cpu",
        seed: int = 0,
    ) -> None:
        check_count("num_envs", num_envs)
        if max_episode_length is not None:
            check_count("max_episode_length", max_episode_length)
        self.num_envs = num_envs
        self.single_action_space = action_space
        self.max_episode_length = max_episode_length
        self.device = resolve_device(device)
        self.generator = make_generator("task", seed, self.device)
        self.state = TensorDict({}, batch_size=[num_envs], device=self.device)

    @abstractmethod
    def reset(self, mask: Tensor, inputs: TensorDict | None) -> None:
        """Restart the envs in `mask` [N], from their rows of `inputs` if given. Called on every step."""

    @abstractmethod
    def step(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Advance every env, and return (reward [N], terminated [N]). Never reset here."""

    @abstractmethod
    def observe(self) -> Any:
        """The observation of the current state: a tensor or a dict of groups. Change nothing here."""

    def check_inputs(self, example: TensorDict) -> None:  # noqa: B027
        """Optional: raise a ValueError at start-up if `reset` cannot use inputs like `example` [n]."""


class TaskEnv(Env):
    """The adapter of a `Task`. It adds the time limit, resets and final observations."""

    def __init__(self, task: Task) -> None:
        if not hasattr(task, "generator"):
            raise UsageError(f"{type(task).__name__}.__init__ must call super().__init__(num_envs, action_space, ...).")
        try:
            first = task.observe()
        except (KeyError, AttributeError, TypeError):  # Its state exists only after a reset.
            task.reset(torch.ones(task.num_envs, dtype=torch.bool, device=task.device), None)
            first = task.observe()
        fields = describe(as_groups(first), task.num_envs, task.device, task)
        super().__init__(task, task.num_envs, EnvSpec(fields, task.single_action_space, task.device))
        self.capturable = task.capturable
        self._clip = BoxClip(self.spec)
        # Tracks what else changes on the task, such as a curriculum. `state_dict` saves the skipped parts itself.
        self._attributes = EnvAttributes(lambda: {"task": task}, skip=("task/state", "task/generator"))
        self._settings = plain_attributes(task)
        self._elapsed = torch.zeros(task.num_envs, dtype=torch.int64, device=task.device)  # steps in each episode

    def __getattr__(self, name: str) -> Any:
        if name == "unwrapped" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.unwrapped, name)

    def _reset(self, inputs: TensorDict | None) -> Leaves:
        self._elapsed.zero_()
        try:
            self._reset_where(torch.ones_like(self._elapsed, dtype=torch.bool), inputs)
        except (KeyError, IndexError, RuntimeError) as error:
            if inputs is None:
                raise
            shapes = {dotted(key): list(x.shape[1:]) for key, x in flatten(inputs).items()}
            raise UsageError(
                f"{type(self.unwrapped).__name__}.reset cannot use the reset fields {shapes}: {error}\n"
                "Rename or join a dataset's columns with fields, as in resets.fields={position:[x,y]}."
            ) from error
        return as_groups(self.unwrapped.observe())

    def step(self, action: Tensor, request: Request) -> Step:
        task = self.unwrapped
        result = task.step(self.action_that_runs(action))
        if self._attributes.awaits_step:
            self._attributes.after_step()
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError(f"{type(task).__name__}.step must return (reward, terminated).")
        reward = per_env(result[0])
        terminated = per_env(result[1])
        check_per_env(self.num_envs, reward=reward, terminated=terminated)
        if reward.dtype == torch.bool and terminated.is_floating_point():
            raise UsageError(f"{type(task).__name__}.step must return (reward, terminated), in that order.")

        # These three may be views of the state, which the reset is about to overwrite.
        reward = reward.clone()
        terminated = terminated.to(torch.bool, copy=True)
        final = {}
        if request.final_keys:
            final = {key: x.clone() for key, x in as_groups(task.observe()).items() if key in request.final_keys}

        self._elapsed += 1
        limit = task.max_episode_length
        truncated = torch.zeros_like(terminated) if limit is None else self._elapsed >= limit
        done = terminated | truncated
        self._elapsed.masked_fill_(done, 0)
        inputs = None
        if request.draw:
            inputs = request.draw(reward, terminated, truncated, final)
        self._reset_where(done, inputs)
        return Step(as_groups(task.observe()), reward, terminated, truncated, final)

    def action_that_runs(self, action: Tensor) -> Tensor:
        return self._clip(super().action_that_runs(action))

    def _reset_where(self, mask: Tensor, inputs: TensorDict | None) -> None:
        """Resets the envs in `mask` [N]. Inputs with fewer than N rows are for the validation envs alone."""
        if inputs is not None and len(inputs) < self.num_envs:
            held_out = self.held_out_envs(len(inputs))
            self.unwrapped.reset(mask > held_out.mask, None)  # `>` on bools means "and not".
            mask = mask & held_out.mask
            inputs = inputs[held_out.place]  # N rows, in which each validation env finds its own
        self.unwrapped.reset(mask, inputs)

    def read_state(self) -> Leaves:
        state = {key: x for key, x in flatten(self.unwrapped.state).items() if isinstance(x, Tensor)}
        return state or super().read_state()

    def reward_settings(self) -> Any:
        return self._settings

    def reseed(self, seed: int) -> None:
        """Gives the task's generator a new stream, derived from its first seed and `seed`."""
        generator = self.unwrapped.generator
        generator.manual_seed(mix_seed(f"task {generator.initial_seed()}", seed))

    def before_resets(self, call: Callable[[], object]) -> AbstractContextManager[None]:
        return preceded(self, "_reset_where", call)

    def seed_episodes(self, seed: int) -> None:
        super().seed_episodes(seed)
        self.unwrapped.generator.manual_seed(mix_seed("task", seed))

    def random_streams(self) -> list[Tensor]:
        return [*super().random_streams(), self.unwrapped.generator.get_state()]

    def expected_timeouts(self, num_steps: int) -> int | None:
        limit = self.unwrapped.max_episode_length
        if isinstance(limit, Tensor):  # It can change within a rollout, unseen.
            return None
        if limit is None:
            return 0
        return math.ceil(num_steps / limit)

    def check_inputs(self, example: TensorDict | None) -> None:
        if example is not None:
            self.unwrapped.check_inputs(example)

    def _clock(self) -> tuple[Tensor, int | None]:
        return self._elapsed, self.unwrapped.max_episode_length

    def state_dict(self) -> dict[str, Any]:
        task = self.unwrapped
        state = {key: value for key, value in flatten(task.state).items() if isinstance(value, Tensor)}
        saved = {"state": snapshot(state), "elapsed": self._elapsed.clone(), "generator": task.generator.get_state()}
        return saved | super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        task = self.unwrapped
        super().load_state_dict(state)
        load_generator(task.generator, state["generator"])
        if state["elapsed"].shape != self._elapsed.shape:
            return False
        self._elapsed.copy_(state["elapsed"])
        for key, saved in state["state"].items():
            live = task.state.get(key, None)
            if live is None:  # The task adds this entry as it runs.
                task.state[key] = saved.to(self.device, copy=True)
            else:
                live.copy_(saved)
        return True
