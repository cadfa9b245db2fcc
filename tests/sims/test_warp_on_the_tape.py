"""Warp's launches, copies and fills within a replay, and PhysX's calls between its graphs. Each is compared with the
same code run plainly.

PhysX itself cannot run without Isaac Sim. Its test has Isaac Lab's own PhysX articulation, on a back end of ours.
"""

import importlib.util
import random
from types import SimpleNamespace

import pytest
import torch
from support.regions import frozen, plainly, region_for

from isaac_collect.cli.meter import Meter
from isaac_collect.graphs.step.device import stretch
from isaac_collect.sims.warp_calls import WarpCalls
from isaac_collect.sims.warp_launches import announcing_warps_work

wp = pytest.importorskip("warp")
MODE = "cuda_graph" if torch.cuda.is_available() else "emulated"
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
NUM_ENVS = 6
needs_isaac_lab = pytest.mark.skipif(not importlib.util.find_spec("isaaclab"), reason="needs Isaac Lab")


@wp.kernel
def add_to_rows(ids: wp.array(dtype=wp.int64), amounts: wp.array(dtype=float), total: wp.array(dtype=wp.vec3)):
    i = wp.tid()
    total[ids[i]] += wp.vec3(amounts[i], 1.0, -1.0)


@wp.kernel
def scale(x: wp.array(dtype=float), gain: float):
    i = wp.tid()
    x[i] = x[i] * gain + 1.0


@wp.kernel
def scale_with_an_id(x: wp.array(dtype=float), mesh: wp.uint64):
    x[wp.tid()] += 1.0


@wp.struct
class Gains:
    gain: float


@wp.kernel
def scale_by_a_struct(x: wp.array(dtype=float), gains: Gains):
    x[wp.tid()] *= gains.gain


def new_state():
    state = SimpleNamespace(time=0.0, before=0.0, gains=Gains(), kept=None)
    state.total = wp.zeros(NUM_ENVS, dtype=wp.vec3, device=DEVICE)
    state.x, state.y = (wp.ones(NUM_ENVS, dtype=float, device=DEVICE) for _ in range(2))
    state.command = wp.launch(scale, NUM_ENVS, [state.x, 0.5], device=DEVICE, record_cmd=True)
    return state


def sized_by_a_count(state, ids):
    amounts = torch.rand(len(ids), device=DEVICE)
    wp.launch(add_to_rows, dim=ids.shape[0], inputs=[ids, wp.from_torch(amounts)], outputs=[state.total], device=DEVICE)
    return wp.to_torch(state.total)[ids].sum(1)


def cached(state, ids):
    state.command.launch()
    return wp.to_torch(state.x) * 2


def copies_and_fills(state, ids):
    scratch = wp.zeros(len(ids), dtype=float, device=DEVICE)
    wp.launch(scale, scratch.shape[0], [scratch, 3.0], device=DEVICE)
    wp.to_torch(state.y)[ids] += wp.to_torch(scratch)
    state.x.assign(state.y)
    state.y[:2].fill_(0.25)
    state.y[: len(ids)].zero_()
    wp.copy(state.total, state.total)
    return wp.to_torch(state.x) + 1


def takes_the_time_since(state, ids):
    state.time += 0.02
    with wp.ScopedDevice(DEVICE):
        wp.launch(scale, NUM_ENVS, [state.x, state.time - state.before])
    state.before = state.time


def may_follow_a_pointer(state, ids):
    wp.launch(scale_with_an_id, NUM_ENVS, [state.x, 0], device=DEVICE)
    return wp.to_torch(state.x)[ids] + 1


def takes_a_struct(state, ids):
    wp.launch(scale_by_a_struct, NUM_ENVS, [state.x, state.gains], device=DEVICE)


def keeps_a_new_array(state, ids):
    state.kept = wp.from_torch(torch.rand(NUM_ENVS, device=DEVICE))
    state.x.assign(state.kept)


def reads_on_the_host(state, ids):
    return float(state.x.numpy()[0]) * ids


def random_ids(steps, dtype=torch.long):
    rng = random.Random(0)
    for _ in range(steps):
        yield torch.tensor(rng.sample(range(NUM_ENVS), rng.choice([0, 1, 2, 2, NUM_ENVS])), dtype=dtype, device=DEVICE)


@torch.inference_mode()
def play(function, call):
    torch.manual_seed(0)
    state, seen = new_state(), []
    for step, ids in enumerate(random_ids(50)):
        state.gains.gain = 1.0 + step // 20
        if step == 30:
            state.command.set_param_at_index_from_ctype(1, 0.25)
            state.y = wp.full(NUM_ENVS, 4.0, dtype=float, device=DEVICE)
        result = call(function, state, ids)
        seen.append(frozen([result, state.time, *map(wp.to_torch, (state.total, state.x, state.y))]))
    return seen


@pytest.mark.parametrize("function", [sized_by_a_count, cached, copies_and_fills, takes_the_time_since])
def test_warps_work_is_captured_with_torchs(function):
    region = region_for(MODE, library=WarpCalls)
    assert play(function, region) == play(function, plainly)
    assert region.refusal is None and region.counts["replays"] > 35
    assert [piece.stretch is not None for piece in region.variants[0].graph.pieces] == [True]
    assert region.backend.num_graphs > 0


def test_a_kernel_whose_writes_cannot_be_known_runs_between_the_graphs():
    region = region_for(MODE, library=WarpCalls)
    assert play(may_follow_a_pointer, region) == play(may_follow_a_pointer, plainly)
    assert [piece.stretch is not None for piece in region.variants[0].graph.pieces] == [False, True]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (takes_a_struct, "whose state we cannot see"),
        (keeps_a_new_array, "leaves a new array"),
        (reads_on_the_host, "numpy"),
    ],
)
def test_what_cannot_be_known_runs_as_it_is(function, reason):
    region = region_for(MODE, library=WarpCalls)
    assert play(function, region) == play(function, plainly)
    assert reason in region.refusal.reason


def adds_to_all(state, ids):
    wp.launch(scale, NUM_ENVS, [state.x, 1.0], device=DEVICE)


def test_the_audit_covers_what_a_kernel_writes(monkeypatch):
    captured = stretch._Captured
    monkeypatch.setattr(stretch, "_Captured", lambda launch, outputs: captured(lambda: (launch(), launch()), outputs))
    region = region_for(MODE, library=WarpCalls)
    assert play(adds_to_all, region) == play(adds_to_all, plainly)
    assert region.refusal.reason == "gives other values in a graph"


def test_the_profiler_counts_each_of_warps_operations_once():
    state = new_state()
    with announcing_warps_work(), Meter(torch.device(DEVICE)) as meter:
        wp.launch(scale, NUM_ENVS, [state.x, 3.0], device=DEVICE)
        wp.launch(scale, NUM_ENVS, [state.x, 3.0], device=DEVICE, record_cmd=True).launch()
        state.x.assign(state.y)
        state.y.fill_(2.0)
        state.y[::2].zero_()
    assert meter.costs[""].launches == 5


def distance_to_the_goal(state):
    return (wp.to_torch(state.goal) - 1).square()


@needs_isaac_lab
def test_a_replaced_proxy_array_is_read_anew():
    from isaaclab.utils.warp import ProxyArray

    region, state = region_for(MODE, library=WarpCalls), SimpleNamespace()
    for step in range(30):
        if step % 15 == 0:
            state.goal = ProxyArray(wp.full(3, float(step), device=DEVICE))
        assert region(distance_to_the_goal, state).tolist() == [(step // 15 * 15 - 1) ** 2] * 3
    assert region.counts["replays"] > 15


def physx_articulation(monkeypatch):
    """As in `omni.physics.tensors`, a getter fills and returns the same buffer, and the state lies elsewhere."""
    from isaaclab_physx.benchmark.assets import runtime

    runtime._load_runtime_symbols()

    class ArticulationView(runtime.MockArticulationViewWarp):
        __module__ = "omni.physics.tensors.impl.api"

        def __init__(self, **sizes):
            super().__init__(**sizes)
            widths = {"root_transforms": 7, "root_velocities": 6, "dof_positions": 3, "dof_velocities": 3}
            self.hidden = {name: torch.ones(NUM_ENVS, width) for name, width in widths.items()}
            self.buffers = {name: wp.zeros((NUM_ENVS, width), device=DEVICE) for name, width in widths.items()}
            self.calls = []

    def getter(name):
        def get(view):
            view.calls.append(f"get {name}")
            wp.to_torch(view.buffers[name]).copy_(view.hidden[name])
            return view.buffers[name]

        return get

    def setter(name):
        def put(view, data, indices):
            view.calls.append(f"set {name}")
            rows = wp.to_torch(indices).long().cpu()
            view.hidden[name][rows] = wp.to_torch(data).cpu()[rows]

        return put

    for name in ("root_transforms", "root_velocities", "dof_positions", "dof_velocities"):
        setattr(ArticulationView, f"get_{name}", getter(name))
        setattr(ArticulationView, f"set_{name}", setter(name))

    class Manager:
        kinematics_dirty = False

        @classmethod
        def invalidate_transforms(cls, *, kinematics=False):
            cls.kinematics_dirty |= kinematics

        @classmethod
        def get_physics_sim_view(cls):
            return SimpleNamespace(get_gravity=lambda: (0.0, 0.0, -9.81))

    for cls in (runtime.Articulation, runtime.ArticulationData):
        monkeypatch.setattr(importlib.import_module(cls.__module__), "SimulationManager", Manager)
    monkeypatch.setattr(runtime, "MockArticulationViewWarp", ArticulationView)
    monkeypatch.setattr(wp.get_device("cpu"), "pinned_allocator", wp.get_device("cpu").default_allocator)
    return runtime.create_test_articulation(NUM_ENVS, 3, 4, DEVICE)[:2]


def observe(robot):
    data = robot.data
    return torch.cat([data.projected_gravity_b.torch, data.root_lin_vel_b.torch, 2 * data.joint_pos.torch], 1)


def reset(robot, ids):
    if len(ids) > 0:
        pose = robot.data.root_link_pose_w.torch[ids] + torch.rand(len(ids), 7, device=DEVICE)
        robot.write_root_pose_to_sim_index(root_pose=pose, env_ids=ids)
        robot.write_joint_position_to_sim_index(position=torch.rand(len(ids), 3, device=DEVICE), env_ids=ids)


@needs_isaac_lab
def test_physxs_reads_and_writes_run_between_the_graphs_and_in_their_order(monkeypatch):
    @torch.inference_mode()
    def play_physx(observing, resetting):
        torch.manual_seed(0)
        (robot, view), seen = physx_articulation(monkeypatch), []
        for ids in random_ids(60, torch.int32):
            for hidden in view.hidden.values():
                hidden += 0.125
            robot.data.update(0.02)
            resetting(reset, robot, ids)
            seen.append(frozen([observing(observe, robot), view.hidden, view.calls]))
            view.calls.clear()
        return seen

    regions = [region_for(MODE, library=WarpCalls) for _ in range(2)]
    assert play_physx(*regions) == play_physx(plainly, plainly)
    assert [region.refusal for region in regions] == [None, None]
    assert min(region.counts["replays"] for region in regions) > 30
