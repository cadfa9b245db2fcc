"""What the Isaac Lab and mjlab adapters share. Hooks are on the env only for the length of a call."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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
from isaac_collect.envs.spec import EnvSpec
from isaac_collect.sims import curriculum
from isaac_collect.sims.final_obs import SideEffectGuard, Snapshot
from isaac_collect.sims.internals import internal
from isaac_collect.sims.scene_state import SceneState, apply_motion_frame, check_frames, command_terms, motion_command
from isaac_collect.sims.wrappers import Wrappers, make_tensors_writable
from isaac_collect.utils.devices import resolve_device
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.objects import is_plain, plain_attributes
from isaac_collect.utils.patching import hooked, replaced
from isaac_collect.utils.rng import forked_rng
from isaac_collect.utils.tensors import Key, Leaves, snapshot

# A simulator has an adapter for each of its wrappers, and they share the count.
_RESTARTS = WeakKeyDictionary[Any, int]()


class SimulatorEnv(Env):
    """Takes final observations just before the env's own `_reset_idx`, and writes reset inputs within it."""

    reports_timeouts = final_obs_is_costly = has_extras = True

    is_simulator = True
    resets_terms_in_python = True  # It has managers, and no graph of its own runs their resets.

    def __init__(self, env: Any, scene: SceneState) -> None:
        self.unwrapped = env.unwrapped
        self._outer = env
        self._wrappers = Wrappers(env)
        outside = curriculum.attributes_of(env)
        self._globals = curriculum.globals_of_terms(self.unwrapped)
        self._reward_settings = _reward_settings(self.unwrapped)
        device = resolve_device(env.unwrapped.device)
        num_envs = env.unwrapped.num_envs
        self._scene = scene
        curriculum.save_counters(
            self.unwrapped
        )  # A name that it misses should show now, and not at the first checkpoint.
        make_tensors_writable(self._outer)  # Another library may have stepped it.
        self._loaded: dict[str, Any] | None = None
        self._last_edited: Leaves | None = None  # kept only under a wrapper that edits observations
        self._rehearsal = SideEffectGuard(self.unwrapped, device)
        self.apply: Callable[[Any, Tensor, TensorDict], None] | None = None
        self.finite_horizon = bool(getattr(self.unwrapped.cfg, "is_finite_horizon", False))
        first = self._first_observation(device)
        if self._wrappers.of_the_user:
            first = self._observation_of_a_reset(device)
        fields = describe(first, num_envs, device, env if self._wrappers.of_the_user else self.unwrapped)
        super().__init__(self.unwrapped, num_envs, EnvSpec(fields, self._action_space(), device))
        self._attributes = outside
        self.not_saved = curriculum.not_saved(self.unwrapped)

    @property
    def restarts(self) -> int:  # type: ignore[override]
        return _RESTARTS.get(self.unwrapped, 0)

    @restarts.setter
    def restarts(self, count: int) -> None:
        _RESTARTS[self.unwrapped] = count

    def _observation_of_a_reset(self, device: torch.device) -> Leaves:
        """It also shows whether a wrapper edits observations, which a final observation would bypass."""
        with forked_rng(device), self._wrappers.watching("reset"):
            obs = snapshot(as_groups(self._outer.reset()[0]))
        if self._wrappers.edited(obs):
            self.no_final_obs = f"{self._wrappers.names} edits observations, and a final observation would bypass it."
            self._last_edited = obs
        return obs

    def _action_space(self) -> gymnasium.Space:
        return self._wrappers.action_space

    def _first_observation(self, device: torch.device) -> Leaves:
        """Learn the shapes, and whether observations can be computed without side effects."""
        groups = list(self.unwrapped.observation_manager.active_terms)
        self._probe(lambda: self._compute(groups), self._stateful(groups))
        with self._rehearsal(self._stateful(groups)):
            return self._compute(groups)

    def _probe(self, compute: Callable[[], Leaves], stateful: list[Any]) -> None:
        problem = self._rehearsal.probe(compute, stateful)
        if problem:
            self.no_final_obs = (
                f"The observation code of {type(self.unwrapped).__name__} {problem}, which cannot be undone."
            )

    def _compute(self, groups: Iterable[str]) -> Leaves:
        manager = self.unwrapped.observation_manager
        return snapshot(as_groups({group: manager.compute_group(group, update_history=True) for group in groups}))

    def _stateful(self, groups: Iterable[str]) -> list[Any]:
        """The objects that computing these groups advances. For most tasks there are none."""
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
        """The observation manager's attributes that map a group and a term to an object with state."""

    def _final_obs(self, keys: Iterable[Key]) -> Leaves:
        groups = list(dict.fromkeys(key[0] for key in keys if key[0] not in self.extra_groups.groups))
        with self._rehearsal(self._stateful(groups)), self._keeping_commands():
            self._advance_to_final_obs()
            return self._compute(groups)

    @contextmanager
    def _keeping_commands(self) -> Iterator[None]:
        """Undoes what the commands do to themselves and to the env's tensors, since the step will advance them too."""
        env = self.unwrapped
        roots = [vars(term) for term in command_terms(env).values()]
        if roots:
            own = {name: x for name, x in vars(env).items() if name not in curriculum.SET_BY_EACH_STEP}
            roots += [x for x in own.values() if isinstance(x, Tensor)]
        before = Snapshot(roots, num_envs=self.num_envs)
        try:
            yield
        finally:
            before.restore()

    def _advance_to_final_obs(self) -> None:
        """Do what the step does between its resets and its observation."""
        env = self.unwrapped
        for term in command_terms(env).values():
            # To draw a command may move the robot, so only the envs that are about to reset draw one.
            term.time_left.masked_fill_(env.reset_buf.logical_not(), torch.inf)
            term.compute(env.step_dt)

    def _reset(self, inputs: TensorDict | None) -> Leaves:
        writing = nullcontext() if inputs is None else self.writing(lambda _: inputs)
        with self._changing(), writing, self._keeping_loaded_curriculum():
            obs, extras = self._outer.reset()
        self.log.add(extras, count=False)
        if inputs is not None:
            self.check_held(inputs)
        first = snapshot(as_groups(obs))  # as ordinary tensors
        self._last_edited = self._last_edited and first
        return self.extra_groups.added_to(first, extras)

    def check_held(self, inputs: TensorDict) -> None:
        """After a reset of all envs."""
        if self.apply is None and len(inputs) == self.num_envs:
            self._scene.check_held(inputs)

    @torch.inference_mode()
    def step(self, action: Tensor, request: Request) -> Step:
        action = self.action_that_runs(action)
        if not self._needs_hook(request.final_keys, request.draw is not None):
            return self._as_step(self._step_simulator(action), None, None)

        env = self.unwrapped
        final = None
        timeouts = None
        resets = 0

        def before_reset(env_ids: Any) -> TensorDict | None:
            nonlocal final, timeouts, resets
            resets += 1
            if resets > 1:  # A second call is a reset that someone asked for in the viewer.
                return None
            if request.final_keys:
                # The env has just waited for the device to find its resets, so this read costs next to nothing.
                timeouts = self.resolve_flags(env.reset_terminated, env.reset_time_outs)[1].cpu().numpy()
                if self.no_final_obs:
                    final = self._last_edited or snapshot(as_groups(env.obs_buf))
                elif request.on_termination or timeouts.any():
                    final = self._final_obs(request.final_keys)
            if request.draw is None:
                return None
            with torch.inference_mode(False), torch.no_grad():  # The user's callables may keep what they compute.
                return request.draw(per_env(env.reward_buf), env.reset_terminated, env.reset_time_outs, final or {})

        with self.writing(before_reset), self._wrappers.watching("step"):
            result = self._step_simulator(action)
        step = self._as_step(result, final, timeouts)
        if request.draw and not resets:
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
        self._last_edited = self._last_edited and snapshot(groups)
        groups = self.extra_groups.added_to(groups, extras)
        return Step(groups, per_env(reward), terminated, truncated, self.extra_groups.added_to_final(final), timeouts)

    def _needs_hook(self, final_keys: tuple, draws: bool) -> bool:
        return bool(final_keys) or draws

    def _step_simulator(self, action: Tensor) -> tuple:
        return self._outer.step(action)

    def check_nothing_ended(self, terminated: Tensor, truncated: Tensor) -> None:
        """After a step without a call of `_reset_idx`, for envs that have another way to reset."""

    def make_writable(self) -> None:
        make_tensors_writable(self._outer)
        self.log.add(self.unwrapped.extras, count=False)  # Its values may be new objects now, but they are not new.

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """What a step has created can be written only under `inference_mode`."""
        try:
            with torch.inference_mode():
                yield
        finally:
            self.make_writable()

    def stagger(self, generator: torch.Generator) -> None:
        with self._changing():
            super().stagger(generator)

    def _keeping_loaded_curriculum(self) -> Any:
        """The first reset after a load runs the curriculum, which sets what follows from the step counter. It would
        also grade episodes that never ran, so the loaded state is put back straight after.
        """
        state = self._loaded
        self._loaded = None
        manager = getattr(self.unwrapped, "curriculum_manager", None)
        if state is None or manager is None:
            return nullcontext()
        compute = manager.compute

        def compute_and_reload(*args: Any, **kwargs: Any) -> None:
            compute(*args, **kwargs)
            self._load(state)

        return replaced(manager, "compute", compute_and_reload)

    def writing(self, before_reset: Callable[[Any], TensorDict | None]) -> Any:
        """Within this, each reset first calls `before_reset`, and starts the envs from the inputs that it returns."""
        internal(self.unwrapped, "_reset_idx")

        def reset_idx(original: Any, env_ids: Any = None, **options: Any) -> None:
            inputs = before_reset(env_ids)
            with nullcontext() if inputs is None else self._starting_from(inputs, env_ids):
                original(env_ids, **options)

        return hooked(self.unwrapped, "_reset_idx", reset_idx)

    def _starting_from(self, inputs: TensorDict, resetting: Any) -> AbstractContextManager[None]:
        env_ids = torch.arange(self.num_envs, device=self.device)[slice(None) if resetting is None else resetting]
        if len(inputs) == self.num_envs:
            return self._writing_rows(inputs[env_ids], env_ids)
        held_out = self.held_out_envs(len(inputs))
        env_ids = env_ids[held_out.mask[env_ids]]
        return self._writing_rows(inputs[held_out.place[env_ids]], env_ids) if len(env_ids) else nullcontext()

    @contextmanager
    def _writing_rows(self, rows: TensorDict, env_ids: Tensor) -> Iterator[None]:
        """Around a reset. The rows act as its last event, so that every term which notes the state notes theirs.

        A command may then set the state itself, so they are written once more after it, and `apply` runs then.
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
        pass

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
        """The managers keep them as rates."""
        manager = self.unwrapped.reward_manager
        is_scaled = getattr(manager, "_scale_by_dt", True)  # an option of mjlab's
        return internal(manager, "_step_reward") * (self.unwrapped.step_dt if is_scaled else 1.0)

    def read_state(self) -> Leaves:
        return self._scene.read_all()

    def joint_names(self) -> dict[str, list[str]]:
        jointed = [asset for asset, widths in self._scene.widths().items() if widths.get("joint_position")]
        return {asset: list(self.unwrapped.scene[asset].joint_names) for asset in jointed}

    def state_dict(self) -> dict[str, Any]:
        return curriculum.save_counters(self.unwrapped) | super().state_dict()

    def load_curriculum(self, state: dict[str, Any]) -> None:
        with self._changing():
            self._load(state)
        self._loaded = state

    @contextmanager
    def holding_curriculum(self) -> Iterator[None]:
        """The first reset sets what follows from the step counter. After it, the curriculum stands still."""
        state = self._loaded or self.state_dict()
        self.load_curriculum(state)
        manager = getattr(self.unwrapped, "curriculum_manager", None)
        pending = [manager.compute] if manager else []

        def compute_once(*args: Any, **kwargs: Any) -> None:
            if pending:
                pending.pop()(*args, **kwargs)

        try:
            with super().holding_curriculum(), replaced(manager, "compute", compute_once) if manager else nullcontext():
                yield
        finally:
            self.load_curriculum(state)

    def _load(self, state: dict[str, Any]) -> None:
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


def _reward_settings(env: Any) -> Any:
    """The config's numbers, such as a direct env's reward scales, and those of each reward and termination term."""
    settings: dict[str, Any] = plain_attributes(env.cfg) | {"max_episode_length": int(env.max_episode_length)}
    for name, config in curriculum.term_configs(env):
        if name.startswith(("reward/", "termination/")):
            settings[name] = plain_attributes(config) | {k: repr(x) for k, x in config.params.items() if is_plain(x)}
    return settings
