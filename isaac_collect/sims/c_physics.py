"""Steps an mjlab task with MuJoCo's C engine, which on a CPU is much faster than MuJoCo Warp.

The mjbatch package runs the engine for all envs on a thread pool.
The task still reads and writes Warp's arrays, and each physics call copies them to the engine and back. Ray casts and
cameras stay with Warp.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isaac_collect.sims.internals import internal
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import class_names, require
from isaac_collect.utils.patching import replaced

# The fields of mjData that a physics call reads. They are copied both ways.
_STATE = """time qpos qvel act history qacc_warmstart ctrl qfrc_applied xfrc_applied eq_active mocap_pos mocap_quat
    userdata""".split()  # noqa: SIM905
# The fields that are only copied back. Those in neither list are laid out differently in the two engines, as the
# contacts are, or computed only for a sensor.
_RESULTS = """qacc act_dot sensordata xpos xquat xmat xipos ximat xanchor xaxis geom_xpos geom_xmat site_xpos site_xmat
    cam_xpos cam_xmat light_xpos light_xdir flexvert_xpos subtree_com cdof cdof_dot cinert cvel ten_length ten_velocity
    actuator_length actuator_velocity actuator_force qfrc_actuator qfrc_bias qfrc_spring qfrc_damper qfrc_gravcomp
    qfrc_fluid qfrc_passive qfrc_smooth qacc_smooth qfrc_constraint""".split()  # noqa: SIM905
# The C engine's midphase skips collisions by boxes around each body's geoms. It computes them once, from these and
# body_ipos, so the midphase is turned off if a task changes one of these.
_BOUNDING_BOX_FIELDS = {"geom_pos", "geom_quat", "geom_size", "geom_margin", "geom_gap", "body_iquat"}
_USE_WARP = "Use physics=auto."


@contextmanager
def c_physics(env: Any) -> Iterator[None]:
    """Runs the physics of mjlab's `env` in the C engine within this context, on as many threads as torch has."""
    if "ManagerBasedRlEnv" not in class_names(env):
        raise UsageError(f"physics=c is for mjlab's tasks, and {type(env).__name__} is none. {_USE_WARP}")
    if str(env.device) != "cpu":
        raise UsageError(f"physics=c runs on the CPU, and this env is on {env.device}. {_USE_WARP}")
    engine = _Engine(env.sim)
    with ExitStack() as stack:
        for method in ("step", "forward", "reset", "recompute_constants", "create_graph"):
            stack.enter_context(replaced(env.sim, method, getattr(engine, method)))
        yield


class _Engine:
    """MuJoCo's C engine, behind the methods of mjlab's `Simulation` that it replaces."""

    def __init__(self, sim: Any) -> None:
        mjbatch = require("mjbatch", "c-physics")
        import mujoco

        if sim.world_to_variant:
            raise UsageError(
                f"physics=c has no mesh variants, which {', '.join(sim.world_to_variant)} has. {_USE_WARP}"
            )
        if sim.mj_model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
            raise UsageError(f"physics=c has no sleeping bodies. Drop sleep from the enableflags. {_USE_WARP}")
        model = copy.copy(sim.mj_model)
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET  # It would hide NaN, in mid-episode.
        if model.opt.jacobian == mujoco.mjtJacobian.mjJAC_AUTO:
            model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE  # the same solution, found sooner
        self._disable_midphase = int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)
        self._sim = sim
        # Most tasks move a centre of mass once, at their start. Wider boxes cover that.
        self._box_margins = self._mass_centre_shifts()
        for first, count, margin in zip(model.body_bvhadr, model.body_bvhnum, self._box_margins):
            # A box is its centre, and then its three half-sizes.
            model.bvh_aabb[first : first + count, 3:] += margin
        self._batch = mjbatch.Batch(model, sim.num_envs, num_threads=torch.get_num_threads())
        self._sent: dict[str, np.ndarray] = {}  # each model field, as the engine last got it
        self.create_graph()
        for name, values in self._model.items():
            compiled = getattr(model, name, getattr(model.opt, name, values))
            self._sent[name] = np.array(compiled, values.dtype).reshape(1, *values.shape[1:])

    def create_graph(self) -> None:
        """Finds Warp's arrays, in place of capturing mjlab's CUDA graph. mjlab calls this after replacing one."""
        sim = self._sim
        self._state = self._bind(_STATE)
        self._results = self._bind(_RESULTS)
        # The model's fields that can differ by env, such as randomized masses, as views of Warp's arrays
        self._model = {
            name: array.numpy()
            for name, array in (vars(sim.wp_model) | vars(sim.wp_model.opt)).items()
            if (name in sim.expanded_fields or getattr(array, "_is_batched", False)) and array.size
        }

    def _bind(self, names: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each field as Warp's array and as the engine's, both in Warp's shape."""
        pairs = []
        for name in names:
            array = getattr(self._sim.wp_data, name)
            if array.size:
                in_warp = array.numpy()
                pairs.append((in_warp, self._batch.bind(name, in_warp.dtype).reshape(in_warp.shape)))
        return pairs

    def step(self) -> None:
        with self._sim.nan_guard.watch(self._sim.data):
            self._run(self._batch.step)

    def forward(self) -> None:
        self._run(self._batch.forward)

    def reset(self, env_ids: Tensor | None = None) -> None:
        """Resets the envs. As in Warp, the bodies' poses stay as they are until the next `forward`."""
        chosen = np.zeros(self._sim.num_envs, bool)
        chosen[slice(None) if env_ids is None else np.asarray(env_ids)] = True
        self._send_model()
        self._batch.reset(chosen)
        for in_warp, in_engine in self._state:
            in_warp[chosen] = in_engine[chosen]
        for in_warp, _ in self._bind(["qacc", "act_dot", "sensordata"]):
            in_warp[chosen] = 0.0

    def recompute_constants(self, level: Any) -> None:
        """Recomputes all constants of the changed envs, whichever `level` of them mjlab asks for."""
        self._send_model()

    def _run(self, physics: Callable[[], None]) -> None:
        """Copies the state to the engine, calls `physics`, and copies the state and the results back."""
        self._check_fields_read()
        self._send_model()
        for in_warp, in_engine in self._state:
            in_engine[:] = in_warp
        physics()
        for in_warp, in_engine in self._state + self._results:
            in_warp[:] = in_engine

    def _check_fields_read(self) -> None:
        """Raises if the task reads a field that is not copied back. `sim.data` remembers each that it was asked for."""
        missing = internal(self._sim.data, "_wrapped_cache").keys() - {*_STATE, *_RESULTS}
        if missing:
            raise UsageError(f"The task reads sim.data.{min(missing)}, which physics=c does not fill. {_USE_WARP}")

    def _send_model(self) -> None:
        """Gives the engine the model's fields that have changed, and Warp the constants that follow from them."""
        is_changed = np.zeros(self._sim.num_envs, bool)
        for name, values in self._model.items():
            sent = self._sent[name]
            if values.tobytes() == sent.tobytes():
                continue
            is_changed |= (values != sent).reshape(len(values), -1).any(1)
            self._per_env(name)[:] = values
            self._sent[name] = values.copy()
            leaves_box = name == "body_ipos" and any(self._mass_centre_shifts() > self._box_margins)
            if name in _BOUNDING_BOX_FIELDS or leaves_box:
                self._batch.expand("disableflags")[:] |= self._disable_midphase
        if not is_changed.any():
            return
        self._batch.set_const(is_changed)
        for name in self._sim.expanded_fields & self._model.keys():
            self._model[name][:] = self._per_env(name)
            self._sent[name] = self._model[name].copy()

    def _mass_centre_shifts(self) -> np.ndarray:
        """Returns the furthest that any env has moved each body's centre of mass."""
        shifts = self._sim.wp_model.body_ipos.numpy() - self._sim.mj_model.body_ipos.astype(np.float32)
        return np.linalg.norm(shifts, axis=-1).max(0)

    def _per_env(self, name: str) -> np.ndarray:
        """Returns the engine's copy of a model field, with one row for each env."""
        values = self._model[name]
        try:
            return self._batch.expand(name, values.dtype).reshape(-1, *values.shape[1:])
        except ValueError as error:
            raise UsageError(f"The task changes the model's {name}, which physics=c lacks. {_USE_WARP}") from error
