"""Applies the settings that need no learner of ours to a simulator's env, for rsl_rl's loop or any other trainer.

They are `step_graphs`, `physics=c` and `resets.path`. One env has them at a time.
"""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from tensordict import TensorDict

from isaac_collect import __version__
from isaac_collect.envs.wrap import wrap
from isaac_collect.learn.algorithm import Settings
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.resets.inputs import Ended
from isaac_collect.resets.sampler import Sampler
from isaac_collect.rsl_rl.settings import check_need_no_learner, config_with, mark_as_used, of_the_env, of_the_process
from isaac_collect.run.assembly import open_dataset, set_up, stepping_as_configured
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.objects import innermost
from isaac_collect.utils.patching import hooked
from isaac_collect.utils.process import showing_messages
from isaac_collect.utils.ranks import Ranks, world_size

_RESETS_PER_REFILL = 24  # steps with a reset between two refills of the sampler's queue, which cost a host read

log = logging.getLogger("isaac_collect")


class StartStates:
    """Writes a dataset's rows after each of the env's own resets, as the collector does."""

    def __init__(self, adapter: Any, dataset: ResetDataset, hooks: ExitStack) -> None:
        self._sampler = Sampler(dataset, adapter, _RESETS_PER_REFILL, slice(0, adapter.num_envs))
        if dataset.order == "failures" and not getattr(adapter.unwrapped.cfg, "auto_reset", True):
            raise UsageError("resets.order=failures needs an env that resets itself. Set its auto_reset, or drop that.")
        self._adapter = adapter
        self._resets_since_refill = 0
        # True within a step, until its first reset. A second reset there is one that someone asked for in the viewer.
        self._awaits_reset = False
        self._last_full_draw: TensorDict | None = None  # from the last asked-for reset, if that was of all envs
        self._is_before_first_step = True
        hooks.enter_context(adapter.writing(self._draw))
        hooks.enter_context(hooked(adapter.unwrapped, "step", self._step))

    def check_inputs_kept(self) -> None:
        """Checks that the env holds the start states that were written. Call it after the first reset."""
        if self._last_full_draw is not None:
            self._adapter.check_inputs_kept(self._last_full_draw)

    def _step(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._is_before_first_step:  # A trainer staggers the episodes after its reset.
            self._sampler.is_staggered.copy_(self._adapter.unwrapped.episode_length_buf > 0)
            self._is_before_first_step = False
        self._awaits_reset = True
        try:
            result = step(*arguments, **options)
            if self._awaits_reset:
                _, _, terminated, truncated, *_ = result
                self._adapter.check_nothing_ended(terminated, truncated)
            return result
        finally:
            self._awaits_reset = False

    @torch.inference_mode(False)
    @torch.no_grad()
    def _draw(self, env_ids: Any) -> TensorDict:
        """Returns the start states for a reset. Within a step, the sampler also learns how the episodes ended."""
        if not self._awaits_reset:
            return self._draw_without_outcomes(env_ids)
        self._awaits_reset = False
        if self._resets_since_refill == _RESETS_PER_REFILL:
            self._refill()
        self._resets_since_refill += 1
        env = self._adapter.unwrapped
        terminated, truncated = self._adapter.resolve_flags(env.reset_terminated, env.reset_time_outs)
        timed_out = self._adapter.timed_out(env.reset_terminated, env.reset_time_outs)
        # `dict` gives empty details: a run's test for failure asks the env itself.
        return self._sampler.draw(Ended(terminated | truncated, dict, timed_out), terminated)

    def _draw_without_outcomes(self, env_ids: Any) -> TensorDict:
        """Returns the start states for a reset that was asked for, and so follows no episode's end."""
        done = torch.zeros(self._adapter.num_envs, dtype=torch.bool, device=self._adapter.device)
        if env_ids is None:
            env_ids = slice(None)
        done[env_ids] = True
        self._refill()
        inputs = self._sampler.draw(Ended(done, dict), None)
        self._last_full_draw = inputs if done.all() else None
        self._is_before_first_step |= self._last_full_draw is not None
        self._refill(with_outcomes=False)
        return inputs

    def _refill(self, with_outcomes: bool = True) -> None:
        self._sampler.advance(int(self._sampler.cursor), with_outcomes)
        self._resets_since_refill = 0


class Equipment:
    """The hooks that the settings put on an env. They stay until the env is closed, or `remove_equipment` runs."""

    current: "Equipment | None" = None

    def __init__(self, env: Any, settings: Settings) -> None:
        self.env = innermost(env)
        self.settings = settings
        self.start_states = None
        config = config_with({"seed": torch.initial_seed() % 2**31}, settings)
        ranks = Ranks(int(os.environ.get("RANK", 0)), world_size(), resolve_device(self.env.device))
        dataset = open_dataset(config, ranks)
        with ExitStack() as hooks:
            hooks.enter_context(stepping_as_configured(self.env, config, ranks))
            if dataset is not None:
                adapter = wrap(self.env)
                set_up(adapter, dataset, config)
                adapter.make_writable()
                self.start_states = StartStates(adapter, dataset, hooks)
            hooks.enter_context(hooked(self.env, "close", self._close))
            self._hooks = hooks.pop_all()
        Equipment.current = self

    def _close(self, close: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        remove_equipment()
        return close(*arguments, **options)

    def remove(self) -> None:
        with showing_messages():  # Step graphs report what they have replayed.
            self._hooks.close()


def remove_equipment() -> None:
    """Removes the hooks from the env that has them, if any does."""
    equipment = Equipment.current
    Equipment.current = None
    if equipment:
        equipment.remove()


def equip_for_runner(vec_env: Any, settings: Settings, restarts: bool) -> None:
    """Applies the settings to a runner's env, unless it has them already.

    restarts: whether an env that gets its start states only now starts its episodes anew.
    """
    current = Equipment.current
    if current and current.env is innermost(vec_env) and current.settings == settings:
        return
    remove_equipment()
    if not of_the_env(settings):
        return
    start_states = Equipment(vec_env, settings).start_states
    if start_states and restarts:
        resettable = vec_env if hasattr(vec_env, "reset") else innermost(vec_env)
        resettable.reset()
        start_states.check_inputs_kept()


class _ScriptProgress:
    """What the script has done so far."""

    has_runner = False  # From then on, its `learn` says which env trains.
    has_another_trainer = False  # It trains without an rsl_rl runner.
    has_stepped = False
    has_equipped = False  # An env has got its `Equipment` at its first use.


def note_runner() -> None:
    """Records that the script has built an rsl_rl runner."""
    _ScriptProgress.has_runner = True


def watch_envs(env_class: Any) -> None:
    """Makes each new env of a simulator's class get the settings at its first use, since it is complete only then."""
    construct = env_class.__init__

    @wraps(construct)
    def construct_and_watch(env: Any, *arguments: Any, **options: Any) -> None:
        construct(env, *arguments, **options)
        _FirstUseHooks(env)

    env_class.__init__ = construct_and_watch


class _FirstUseHooks:
    """Hooks an env's `reset` and `step` until its first step, to apply the settings if the script has no runner."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._is_new = True
        self._hooks = ExitStack()
        self._hooks.enter_context(hooked(env, "reset", self._reset))
        self._hooks.enter_context(hooked(env, "step", self._step))

    def _reset(self, reset: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start_states = self._equip()
        result = reset(*arguments, **options)
        if start_states:
            start_states.check_inputs_kept()
        return result

    def _step(self, step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._hooks.close()
        self._equip()
        if "rsl_rl.runners" not in sys.modules:
            _settle_on_another_trainer()
        _ScriptProgress.has_stepped = True
        return step(*arguments, **options)

    def _equip(self) -> StartStates | None:
        settings = of_the_process()
        names = " and ".join(of_the_env(settings))
        if _ScriptProgress.has_runner or not (self._is_new and names):
            return None
        self._is_new = False
        class_name = type(self._env).__name__
        with showing_messages():
            if Equipment.current:
                log.info(
                    "Another env has %s, so this %s runs without, unless a runner learns on it.", names, class_name
                )
                return None
            equipment = Equipment(self._env, settings)
            log.info("isaac_collect %s gives this %s %s.", __version__, class_name, names)
        _ScriptProgress.has_equipped = True
        return equipment.start_states


def on_optimizer_step() -> None:
    """Takes an optimizer's step as the start of another trainer's training.

    A script may train something else before its policy, but then it has imported rsl_rl and stepped no env.
    """
    if _ScriptProgress.has_stepped or "rsl_rl.runners" not in sys.modules:
        _settle_on_another_trainer()


def _settle_on_another_trainer() -> None:
    """Records that the script trains without an rsl_rl runner, and raises if a setting then has no effect."""
    if _ScriptProgress.has_runner or _ScriptProgress.has_another_trainer:
        return
    settings = of_the_process()
    mark_as_used()
    check_need_no_learner(settings, "this script trains without a runner of the package rsl_rl")
    if of_the_env(settings) and not _ScriptProgress.has_equipped:
        raise UsageError(
            f"{' and '.join(of_the_env(settings))} would have no effect: training has begun, and this script has used "
            "no env of Isaac Lab or mjlab. Drop that."
        )
    _ScriptProgress.has_another_trainer = True
