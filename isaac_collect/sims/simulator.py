"""`SimulatorEnv`: what the Isaac Lab and mjlab adapters share. Hooks stay on the env only during a call."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium
import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.envs.attributes import is_library
from isaac_collect.envs.base import Env, Request, Step, as_groups, per_env, release
from isaac_collect.envs.observations import describe
from isaac_collect.envs.spec import EnvSpec, Field
from isaac_collect.sims import curriculum, pairing
from isaac_collect.sims.description import describe_task, observation_terms
from isaac_collect.sims.episode_logs import logging_each_episode
from isaac_collect.sims.final_obs import SideEffectGuard, Snapshot
from isaac_collect.sims.internals import internal
from isaac_collect.sims.metadata import onnx_metadata
from isaac_collect.sims.scene_state import SceneState, apply_motion_frame, check_frames, command_terms, motion_command
from isaac_collect.sims.wrappers import Wrappers, make_tensors_writable
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.objects import is_plain, plain_attributes
from isaac_collect.utils.patching import hooked, preceded, replaced
from isaac_collect.utils.rng import forked_rng
from isaac_collect.utils.tensors import Key, Leaves, snapshot

# `Env.restarts` by simulator. A simulator can have an adapter for each of its wrappers, and they share the count.
_RESTARTS = WeakKeyDictionary[Any, int]()


class SimulatorEnv(Env):
    """The base class of the simulators' adapters.

    A simulator resets its envs inside `step`, by calling its `_reset_idx`. The adapter hooks that method, to take final
    observations just before it and to write reset inputs within it. Those are start states, with one row for each env.
    """

    reports_timeouts = final_obs_is_costly = has_extras = True

    is_simulator = True
    resets_terms_in_python = True  # It has managers, and no graph of its own runs their resets.
    pauses_commands = False  # On the step of its reset, an env's command timers stand still.

    def __init__(self, env: Any, scene: SceneState) -> None:
        self.unwrapped = env.unwrapped
        self._outer = env  # with its wrappers
        self._wrappers = Wrappers(env)
        # Notes the values before the resets below can change them. A checkpoint holds what differs from these.
        attributes = curriculum.attributes_of(env)
        self._globals = curriculum.globals_of_terms(self.unwrapped)
        self._reward_settings = _reward_settings(self.unwrapped)
        device = resolve_device(env.unwrapped.device)
        num_envs = env.unwrapped.num_envs
        self._scene = scene
        # A missing internal name should raise here, and not at the first checkpoint.
        curriculum.save_counters(self.unwrapped)
        make_tensors_writable(self._outer)  # Another library may have stepped it.
        self._loaded_curriculum: dict[str, Any] | None = None  # held from a load until the next reset
        self._wrapper_edits_obs = False
        self._last_obs: Leaves | None = None  # kept only if a wrapper edits observations
        self._side_effect_guard = SideEffectGuard(self.unwrapped, device)
        # The user's `apply(env, env_ids, rows)`, which runs after the rows' scene state is written
        self.apply: Callable[[Any, Tensor, TensorDict], None] | None = None
        self.finite_horizon = bool(getattr(self.unwrapped.cfg, "is_finite_horizon", False))
        first = self._first_observation(device)
        if self._wrappers.user_wrappers:
            first = self._reset_and_observe(device)
        fields = describe(first, num_envs, device, env if self._wrappers.user_wrappers else self.unwrapped)
        if not self._wrapper_edits_obs:
            fields = {key: replace(field, terms=_terms_of(self.unwrapped, key, field)) for key, field in fields.items()}
        super().__init__(self.unwrapped, num_envs, EnvSpec(fields, self._action_space(), device))
        self._attributes = attributes
        self.not_saved = curriculum.not_saved(self.unwrapped)

    @property
    def restarts(self) -> int:  # type: ignore[override]
        return _RESTARTS.get(self.unwrapped, 0)

    @restarts.setter
    def restarts(self, count: int) -> None:
        _RESTARTS[self.unwrapped] = count

    def _reset_and_observe(self, device: torch.device) -> Leaves:
        """Returns the observation of a reset. If a wrapper edits it, a final observation would bypass that wrapper."""
        with forked_rng(device), self._wrappers.watching("reset"):
            obs = snapshot(as_groups(self._outer.reset()[0]))
        if self._wrappers.edited(obs):
            self.no_final_obs = f"{self._wrappers.names} edits observations, and a final observation would bypass it."
            self._wrapper_edits_obs = True
            self._last_obs = obs
        return obs

    def _action_space(self) -> gymnasium.Space:
        return self._wrappers.action_space

    def _first_observation(self, device: torch.device) -> Leaves:
        """Returns an observation for its shapes, and finds out if one can be computed without side effects."""
        groups = list(self.unwrapped.observation_manager.active_terms)
        self._probe_side_effects(lambda: self._compute_obs(groups), self._stateful_objects(groups))
        with self._side_effect_guard(self._stateful_objects(groups)):
            return self._compute_obs(groups)

    def _probe_side_effects(self, compute: Callable[[], Leaves], stateful: list[Any]) -> None:
        problem = self._side_effect_guard.probe(compute, stateful)
        if problem:
            self.no_final_obs = (
                f"The observation code of {type(self.unwrapped).__name__} {problem}, which cannot be undone."
            )

    def _compute_obs(self, groups: Iterable[str]) -> Leaves:
        manager = self.unwrapped.observation_manager
        return snapshot(as_groups({group: manager.compute_group(group, update_history=True) for group in groups}))

    def _stateful_objects(self, groups: Iterable[str]) -> list[Any]:
        """Returns the objects that computing these groups advances. Most tasks have none."""
        manager = self.unwrapped.observation_manager
        found = []
        for group in groups:
            for table in self._stateful_tables():
                found += internal(manager, table).get(group, {}).values()
            for term in internal(manager, "_group_obs_term_cfgs")[group]:
                modifiers = getattr(term, "modifiers", None) or ()
                found += [term.func, getattr(term.noise, "func", None), *(modifier.func for modifier in modifiers)]
        return [x for x in found if x is not None and not isinstance(x, FunctionType)]

    @abstractmethod
    def _stateful_tables(self) -> tuple[str, ...]:
        """Names the observation manager's attributes that map a group and a term to an object with state."""

    def _final_obs(self, keys: Iterable[Key]) -> Leaves:
        """Computes the groups of `keys` as the step would without its resets, and undoes the side effects."""
        groups = list(dict.fromkeys(key[0] for key in keys if key[0] not in self.extra_groups.groups))
        with self._side_effect_guard(self._stateful_objects(groups)), self._keeping_commands():
            self._advance_to_final_obs()
            return self._compute_obs(groups)

    @contextmanager
    def _keeping_commands(self) -> Iterator[None]:
        """Undoes what the commands do to themselves and to the env's tensors, since the step will advance them too."""
        env = self.unwrapped
        roots = [vars(term) for term in command_terms(env).values()]
        if roots:
            attributes = {name: x for name, x in vars(env).items() if name not in curriculum.SET_BY_EACH_STEP}
            roots += [x for x in attributes.values() if isinstance(x, Tensor)]
        before = Snapshot(roots, num_envs=self.num_envs)
        try:
            yield
        finally:
            before.restore()

    def _advance_to_final_obs(self) -> None:
        """Does what the simulator's step does between its resets and its observation."""
        env = self.unwrapped
        for term in command_terms(env).values():
            # A term draws a new command when `time_left` runs out. That may move the robot, so only the envs that are
            # about to reset may draw one.
            term.time_left.masked_fill_(env.reset_buf.logical_not(), torch.inf)
            term.compute(env.step_dt)

    def _reset(self, inputs: TensorDict | None) -> Leaves:
        writing = nullcontext() if inputs is None else self.writing(lambda _: inputs)
        with self._editing_simulator(), writing, self._keeping_loaded_curriculum():
            obs, extras = self._outer.reset()
        self.log.add(extras, count=False)
        if inputs is not None:
            self.check_inputs_kept(inputs)
        first = snapshot(as_groups(obs))  # as ordinary tensors
        if self._wrapper_edits_obs:
            self._last_obs = first
        return self.extra_groups.added_to(first, extras)

    def check_inputs_kept(self, inputs: TensorDict) -> None:
        """Raises if a reset of all envs has left the scene in another state than `inputs`."""
        if self.apply is None and len(inputs) == self.num_envs:
            self._scene.check_inputs_kept(inputs)

    @torch.inference_mode()
    def step(self, action: Tensor, request: Request) -> Step:
        action = self.action_that_runs(action)
        if not self._needs_hook(request.final_keys, request.draw is not None):
            return self._as_step(self._step_simulator(action), None, None)

        env = self.unwrapped
        final = None
        timeouts = None
        num_resets = 0

        def before_reset(env_ids: Any) -> TensorDict | None:
            """Takes the final observation, and returns the start states for this reset, or None for the task's own."""
            nonlocal final, timeouts, num_resets
            num_resets += 1
            if num_resets > 1:  # A second call is a reset that someone asked for in the viewer.
                return None
            if request.final_keys:
                # The env has just waited for the device to find its resets, so this read costs next to nothing.
                timeouts = self.resolve_flags(env.reset_terminated, env.reset_time_outs)[1].cpu().numpy()
                if self.no_final_obs:
                    # The observation before the step stands in for the final one.
                    final = self._last_obs or snapshot(as_groups(env.obs_buf))
                elif request.on_termination or timeouts.any():
                    final = self._final_obs(request.final_keys)
            if request.draw is None:
                return None
            with torch.inference_mode(False), torch.no_grad():  # The user's callables may keep what they compute.
                return request.draw(per_env(env.reward_buf), env.reset_terminated, env.reset_time_outs, final or {})

        with self.writing(before_reset), self._wrappers.watching("step"):
            result = self._step_simulator(action)
        step = self._as_step(result, final, timeouts)
        if request.draw and not num_resets:
            self.check_nothing_ended(step.terminated, step.truncated)
        if final is not None and not self.no_final_obs and self._wrappers.edited(as_groups(result[0])):
            raise UsageError(
                f"{self._wrappers.names} edits the observations of a step, and a final observation would bypass it. "
                'Use final_obs="early", which needs none.'
            )
        return step

    def _as_step(self, result: tuple, final: Leaves | None, timeouts: Any) -> Step:
        obs, reward, terminated, truncated, extras = result
        self.log.add(extras)
        if self._attributes.awaits_step:
            self._attributes.after_step()
        groups = as_groups(obs)
        if self._wrapper_edits_obs:
            self._last_obs = snapshot(groups)
        groups = self.extra_groups.added_to(groups, extras)
        return Step(groups, per_env(reward), terminated, truncated, self.extra_groups.added_to_final(final), timeouts)

    def _needs_hook(self, final_keys: tuple, draws: bool) -> bool:
        """True if this step must hook `_reset_idx`: to compute final observations, or to draw reset inputs."""
        return bool(final_keys) or draws

    def _step_simulator(self, action: Tensor) -> tuple:
        return self._outer.step(action)

    def check_nothing_ended(self, terminated: Tensor, truncated: Tensor) -> None:
        """Raises if episodes ended in a step that never called `_reset_idx`. It is for envs that reset another way."""

    def make_writable(self) -> None:
        make_tensors_writable(self._outer)
        self.log.add(self.unwrapped.extras, count=False)  # Its values may be new objects now, but they are not new.

    @contextmanager
    def _editing_simulator(self) -> Iterator[None]:
        """Enters `inference_mode`, since the tensors that a step has created can be written only there."""
        try:
            with torch.inference_mode():
                yield
        finally:
            self.make_writable()

    def stagger(self, generator: torch.Generator) -> None:
        with self._editing_simulator():
            super().stagger(generator)

    def _keeping_loaded_curriculum(self) -> AbstractContextManager[Any]:
        """Returns a context that keeps a loaded curriculum through the first reset after the load.

        That reset runs the curriculum, which sets what follows from the step counter. It would also grade episodes that
        never ran, so the loaded state is put back straight after.
        """
        state = self._loaded_curriculum
        self._loaded_curriculum = None
        manager = getattr(self.unwrapped, "curriculum_manager", None)
        if state is None or manager is None:
            return nullcontext()
        compute = manager.compute

        def compute_and_reload(*args: Any, **kwargs: Any) -> None:
            compute(*args, **kwargs)
            self._restore_curriculum(state)

        return replaced(manager, "compute", compute_and_reload)

    def writing(self, before_reset: Callable[[Any], TensorDict | None]) -> Any:
        """Returns a context in which each reset first calls `before_reset`, and starts from the inputs it returns."""
        internal(self.unwrapped, "_reset_idx")

        def reset_idx(original: Any, env_ids: Any = None, **options: Any) -> None:
            inputs = before_reset(env_ids)
            if inputs is None:
                original(env_ids, **options)
                return
            with self._starting_from(inputs, env_ids):
                original(env_ids, **options)

        return hooked(self.unwrapped, "_reset_idx", reset_idx)

    def _starting_from(self, inputs: TensorDict, resetting: Any) -> AbstractContextManager[None]:
        """Returns the context for one reset. `inputs` has a row for each env, or for each held-out (validation) env."""
        env_ids = torch.arange(self.num_envs, device=self.device)[slice(None) if resetting is None else resetting]
        if len(inputs) == self.num_envs:
            return self._writing_rows(inputs[env_ids], env_ids)
        held_out = self.held_out_envs(len(inputs))
        env_ids = env_ids[held_out.mask[env_ids]]
        if not len(env_ids):
            return nullcontext()
        return self._writing_rows(inputs[held_out.place[env_ids]], env_ids)

    @contextmanager
    def _writing_rows(self, rows: TensorDict, env_ids: Tensor) -> Iterator[None]:
        """Writes `rows` into the envs `env_ids` during the reset that runs within this context.

        A reset runs the event terms, which randomize the state, and then resets the managers, whose terms may remember
        that state. So the rows are written between the two. A command's reset may then set the state itself, so they
        are written once more after it, and `apply` runs then.
        """
        env = self.unwrapped
        is_written = False

        def write() -> None:
            self._scene.write_rows(env_ids, rows, has_other_fields=self.apply is not None)

        def write_and_apply() -> None:
            write()
            if self.apply is not None:
                self.apply(env, env_ids, rows)

        def after_events(reset_observations: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            nonlocal is_written
            write()
            if self.apply is not None and is_library(type(env)._reset_idx.__module__):  # noqa: SLF001
                # `apply` may set commands, and also the state that the other terms note. So the commands go first.
                log = env.command_manager.reset(*arguments, **options)
                # The simulator's own call must not reset them again, so it only gets this call's result.
                hooks.enter_context(replaced(env.command_manager, "reset", lambda *_, **__: log))
                write_and_apply()
                is_written = True
            return reset_observations(*arguments, **options)

        with ExitStack() as hooks:
            if self.resets_terms_in_python:  # The observation manager is the first to be reset after the events.
                hooks.enter_context(hooked(env.observation_manager, "reset", after_events))
            yield
        if not is_written:
            write_and_apply()
        self._after_write(env_ids)

    def _after_write(self, env_ids: Tensor) -> None:
        """Lets a subclass refresh what its task derives from the state that has just been written."""

    def check_inputs(self, example: TensorDict | None) -> None:
        if self.apply is not None:
            if example is not None and self.apply is apply_motion_frame:
                check_frames(self.unwrapped, example)
        elif motion_command(self.unwrapped) is not None:
            raise UsageError(
                "The motion command owns this task's start state, and would overwrite or contradict the rows. "
                "Give frames of the clip, with apply=ic.apply_motion_frame (resets.apply=motion_frame)."
            )
        if example is not None:
            self._scene.check(example, has_other_fields=self.apply is not None)

    def reward_term_names(self) -> list[str]:
        manager = getattr(self.unwrapped, "reward_manager", None)
        return list(manager.active_terms) if manager else []

    def reward_terms(self) -> Tensor:
        """Returns each term's reward for the last step [N, terms]. The managers store them as rates."""
        manager = self.unwrapped.reward_manager
        is_scaled = getattr(manager, "_scale_by_dt", True)  # an option of mjlab's
        return internal(manager, "_step_reward") * (self.unwrapped.step_dt if is_scaled else 1.0)

    def logging_each(self, wanted: Tensor) -> AbstractContextManager[dict[str, Tensor]]:
        if not self.resets_terms_in_python:
            return super().logging_each(wanted)
        return logging_each_episode(self.unwrapped, wanted)

    def before_resets(self, call: Callable[[], object]) -> AbstractContextManager[None]:
        return preceded(self.unwrapped, "_reset_idx", call)

    def seed_episodes(self, seed: int) -> None:
        super().seed_episodes(seed)
        if self.resets_terms_in_python:
            with torch.inference_mode():
                pairing.redraw_event_timers(self.unwrapped)

    def resets_apart(self) -> AbstractContextManager[None]:
        if not self.resets_terms_in_python:
            return super().resets_apart()
        return pairing.resets_apart(self.unwrapped, self.pauses_commands)

    def start_states(self, obs: Leaves) -> list[Tensor]:
        commands = [term.command for term in command_terms(self.unwrapped).values()]
        return [*self.read_state().values(), *(x for x in commands if isinstance(x, Tensor))]

    def keeping_settings(self, keys: list[Key]) -> Callable[[], None]:
        return pairing.keeping_settings(self.unwrapped, keys)

    def read_state(self) -> Leaves:
        return self._scene.read_all()

    def joint_names(self) -> dict[str, list[str]]:
        jointed = [asset for asset, widths in self._scene.widths().items() if widths.get("joint_position")]
        return {asset: list(self.unwrapped.scene[asset].joint_names) for asset in jointed}

    def deployment(self, actor_keys: list[Key]) -> dict[str, Any]:
        """Adds the task's own description. If that fails it says why, since a checkpoint must still be saved."""
        env = self.unwrapped
        deployment = super().deployment(actor_keys)
        del deployment["description"]
        try:
            description = describe_task(env, math.prod(self.spec.action.shape))
            configs = {(g, name): x for g in description["groups"] for name, x in observation_terms(env, g).items()}
            metadata = onnx_metadata(description, actor_keys, configs)
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            return deployment | {"not_described": f"the task cannot be described ({error})."}
        if self._wrappers.user_wrappers:
            description["undescribed"].append(f"{self._wrappers.names} may change the actions or the observations.")
        # `describes_the_actor` marks the metadata as that of the actor's real inputs: see `describes_other_inputs`.
        return deployment | {"description": description, "metadata": metadata, "describes_the_actor": True}

    def state_dict(self) -> dict[str, Any]:
        return curriculum.save_counters(self.unwrapped) | super().state_dict()

    def load_curriculum(self, state: dict[str, Any]) -> None:
        with self._editing_simulator():
            self._restore_curriculum(state)
        self._loaded_curriculum = state

    @contextmanager
    def holding_curriculum(self) -> Iterator[None]:
        """Freezes the curriculum after the first reset, which sets what follows from the step counter."""
        state = self._loaded_curriculum or self.state_dict()
        self.load_curriculum(state)
        manager = getattr(self.unwrapped, "curriculum_manager", None)
        pending = [manager.compute] if manager else []

        def compute_once(*args: Any, **kwargs: Any) -> None:
            if pending:
                pending.pop()(*args, **kwargs)

        try:
            with super().holding_curriculum(), ExitStack() as hooks:
                if manager:
                    hooks.enter_context(replaced(manager, "compute", compute_once))
                yield
        finally:
            self.load_curriculum(state)

    def _restore_curriculum(self, state: dict[str, Any]) -> None:
        super().load_curriculum(curriculum.with_terms_as_attributes(state))
        curriculum.load_counters(self.unwrapped, state)

    def unsaved_changes(self) -> list[str]:
        return [*super().unsaved_changes(), *self._globals.changes(), *self._globals.unsaved_changes()]

    def reward_settings(self) -> Any:
        return self._reward_settings

    def load_step_counter(self, steps: int | None) -> None:
        curriculum.load_counters(self.unwrapped, curriculum.step_counter_state(self.unwrapped, steps))

    def close(self) -> None:
        release(self._wrappers.owner, self)


def _terms_of(env: Any, key: Key, field: Field) -> tuple[tuple[str, int], ...]:
    """Returns the name and the width of each term, for a group that joins whole terms into one vector."""
    manager = getattr(env, "observation_manager", None)
    if manager is None or len(key) > 1 or key[0] not in manager.active_terms:
        return ()
    shapes = manager.group_obs_term_dim[key[0]]
    is_time_major = getattr(manager, "_group_obs_time_major", {}).get(key[0])
    if is_time_major or any(len(shape) != 1 for shape in shapes) or field.shape != (sum(x[0] for x in shapes),):
        return ()
    return tuple((name, int(width)) for name, [width] in zip(manager.active_terms[key[0]], shapes))


def _reward_settings(env: Any) -> Any:
    """Returns the numbers of the env's config, such as reward scales, and of each reward and termination term."""
    settings: dict[str, Any] = plain_attributes(env.cfg) | {"max_episode_length": int(env.max_episode_length)}
    for name, config in curriculum.term_configs(env):
        if name.startswith(("reward/", "termination/")):
            settings[name] = plain_attributes(config) | {k: repr(x) for k, x in config.params.items() if is_plain(x)}
    return settings
