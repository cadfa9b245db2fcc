"""Replays of code that picks envs, and so computes with counts. Each test compares with the same code run plainly."""

import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import GRAPH_MODES, device_of
from support.regions import frozen, load_module, plainly, region_for

from isaac_collect.cli.meter import Meter
from isaac_collect.graphs.step.device import stretch

NUM_ENVS = 7


def new_env(device):
    torch.manual_seed(0)
    env = SimpleNamespace(device=device, steps=0, log={}, kept=None, total=0)
    env.position = torch.rand(NUM_ENVS, 3, device=device)
    env.timer = torch.rand(NUM_ENVS, device=device)
    env.stamp = torch.zeros(NUM_ENVS, dtype=torch.int32, device=device)
    return env


def play(
    event,
    call,
    device,
    steps=60,
    counts=(0, 1, 1, 2, 2, 3, 3, NUM_ENVS),
    grad_mode=torch.inference_mode,
    first_counts=(),
):
    """All that the event changes, after each step. An error that it raises counts as its result."""
    env, rng, seen = new_env(device), random.Random(1), []
    with grad_mode():
        for step in range(steps):
            count = first_counts[step] if step < len(first_counts) else rng.choice(counts)
            ids = torch.tensor(sorted(rng.sample(range(NUM_ENVS), count)), dtype=torch.long, device=device)
            env.steps += 1
            env.log = {}
            try:
                result = call(event, env, ids)
            except (RuntimeError, IndexError, ZeroDivisionError, ValueError, TypeError) as error:
                result = type(error)
            seen.append(frozen([result, vars(env), ids, torch.rand(1, device=device)]))
    return seen


def assert_replays_exactly(event, mode, **options):
    region = region_for(mode)
    found, expected = (play(event, call, device_of(mode), **options) for call in (region, plainly))
    for step, (a, b) in enumerate(zip(found, expected)):
        assert a == b, step
    return region


def random_event(rng):
    def count():
        usual = ["n", "len(ids)", "ids.numel()", "x.shape[0]", "x.size(0)", "n + 1", "max(n - 1, 0)", "n // 2", "k"]
        rare = ["len(picked)", "env.steps % 3", "int((x > 0.5).sum())", "min(n, 2)", "-(-n // 3)", "sum([n, 1])"]
        rare += ["x.numel() // 3", "len(x.squeeze().shape)", "max(x.shape)", "[1, 2, 0][n % 3]", "int(f'{n}')"]
        return rng.choice(usual * 2 + rare)

    def number():
        forms = ["0.5", f"({count()})", f"1 / ({count()} + 1)", f"math.sqrt({count()})", f"0.1 * ({count()})"]
        return rng.choice([*forms, "env.steps / 100", "env.timer.mean().item()", f"min({count()}, 1.5)"])

    def condition():
        forms = [f"{count()} > 1", f"{count()} == 2", count(), f"not {count()}", "(x > 0.8).any()", "env.steps > 30"]
        return rng.choice([*forms, f"0 < {count()} < 3", "x.shape == (2, 3)", f"{count()} in (1, 3)", "x is y"])

    simple = [
        lambda: f"x = x * {number()}",
        lambda: f"x += {number()}",
        lambda: "x = x + torch.rand(x.shape, device=env.device)",
        lambda: "x = x + torch.empty(len(x), 1, device=env.device).uniform_(-1, 1)",
        lambda: "x = torch.stack(x.unbind(-1)[::-1], 1)",
        lambda: "y = x.t().contiguous(); y += 1; y = y.t()",
        lambda: "y = x[:, :1].contiguous(); y *= 2",
        lambda: "y = x.contiguous()",
        lambda: "env.position[ids] = x",
        lambda: f"env.position[ids[: {count()}], 1] = {number()}",
        lambda: f"env.timer[picked] = {number()}",
        lambda: f"env.timer[env.timer > 0.7] = {number()}",
        lambda: f"env.timer[: {count()}] += 0.125",
        lambda: "env.stamp[ids] = env.steps",
        lambda: "env.stamp.index_fill_(0, picked, env.steps // 2)",
        lambda: "env.timer[ids] = torch.rand(n, device=env.device)",
        lambda: "picked = ids[env.timer[ids] > 0.5]",
        lambda: "picked = (env.timer < 0.3).nonzero().flatten()",
        lambda: "picked = torch.where(env.position[:, 0] > 0.5)[0]",
        lambda: "picked = torch.unique(ids // 2)",
        lambda: f"picked = torch.arange({count()}, device=env.device) % 7",
        lambda: f"k = {count()}",
        lambda: f"k += {count()}",
        lambda: f"env.total += {count()}",
        lambda: f"env.log['n'] = {count()}, [{number()}], x.shape",
        lambda: "env.log['mean'] = env.timer[ids].sum().item()",
        lambda: "env.log['rows'] = x[1:], picked",
        lambda: "env.kept = ids",
        lambda: "env.kept = picked[:1]",
        lambda: "env.timer[ids if env.kept is None else env.kept] *= 0.5",
        lambda: f"env.timer[0] = torch.tensor([{number()}, 2.0], device=env.device).mean()",
        lambda: "env.timer[1] = x[1, 0]",  # an error for a count below two
        lambda: "ids %= 5",
    ]

    def statement():
        inner = rng.choice(simple)()
        loops = [f"for i in range({count()})", "for row in x", "for i, part in enumerate(x.split(2))"]
        forms = [inner] * 6 + [f"if {condition()}: {inner}"] * 3 + [f"if {condition()}: return k"]
        return rng.choice([*forms, f"{rng.choice(loops)}: env.timer[2] += 0.25; k += 1"])

    body = "\n    ".join(statement() for _ in range(rng.randint(3, 8)))
    return f"""
import math
import torch
def event(env, ids):
    n, k, picked = len(ids), 1, ids
    y = x = env.position[ids]
    {body}
    return x, y, k, picked
"""


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("seed", range(4))
def test_small_random_reset_events_stay_exact(seed, mode, tmp_path):
    rng = random.Random(seed)
    shares = []
    for number in range(10 if mode == "emulated" else 3):
        source = random_event(rng)
        print(source)
        event = load_module(tmp_path / f"event_{number}.py", source).event
        region = assert_replays_exactly(event, mode, grad_mode=(torch.inference_mode, torch.no_grad)[number % 2])
        assert "were recorded" not in str(region.refusal)  # An audit has raised no false alarm.
        shares.append(region.counts["replays"] / region.counts["calls"])
    assert sum(shares) / len(shares) > 0.4


def reset(env, ids):
    """As a simulator's: nested counts, a step counter, uploads and logs."""
    bounds = torch.tensor([[-1.0, 0.5], [0.0, 2.0], [3.0, 4.0]], device=env.device)
    env.position[ids] = bounds[:, 0] + bounds[:, 1] * torch.rand(len(ids), 3, device=env.device)
    env.log["timer"] = env.timer[ids].sum().item()
    env.timer[ids] = env.timer[ids].uniform_()
    slow = ids[env.timer[ids] < 0.5]
    if len(slow) > 0:
        env.position[slow, 1] = 0.0
    env.stamp[ids] = env.steps
    env.log["stamp"] = env.stamp.max().item()


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_reset_takes_a_few_launches_and_one_wait_for_each_count_and_for_all_logs(mode):
    region = assert_replays_exactly(reset, mode, steps=150)
    assert region.counts["recordings"] <= 7

    def cost(call):
        meter = Meter(region.backend.device)
        region.backend.launch = lambda launch: (meter.launch(), launch())
        env, ids = new_env(device_of(mode)), torch.tensor([1, 4, 5], device=device_of(mode))
        with torch.inference_mode():
            for _ in range(12):
                env.steps += 1
                torch.manual_seed(1)
                meter.costs.clear()
                with meter:
                    call(reset, env, ids)
        return meter.costs[""]

    plain, replayed = cost(plainly), cost(region)
    assert plain.waits in (4, 6) and replayed.waits <= 2  # Before torch 2.16, assigning a number waits too.
    assert replayed.launches <= 10 and plain.launches >= 18


def two_counts(env, ids):
    env.timer.uniform_()
    low = (env.timer < 0.5).nonzero().flatten()
    env.position[low] = env.position[low] * 0.5
    env.position[ids] = env.position[ids] + 1


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_graphs_add_up_over_counts_and_do_not_multiply(mode):
    region = assert_replays_exactly(two_counts, mode, steps=200, counts=range(NUM_ENVS + 1))
    assert NUM_ENVS < region.backend.num_graphs <= 1 + 2 * (NUM_ENVS + 1)


def branches_and_joins(env, ids):
    if (env.timer.uniform_() > 0.9).any():
        env.stamp += 1
    low = (env.timer < 0.5).nonzero().flatten()
    env.position[low] = env.position[low] * 0.5


def test_two_paths_share_the_graphs_of_what_follows_their_branch():
    first, second = assert_replays_exactly(branches_and_joins, "emulated").variants
    assert first.graph.pieces[-1].stretch is second.graph.pieces[-1].stretch is not None


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_the_number_of_graphs_is_bounded(mode, monkeypatch):
    monkeypatch.setattr(stretch, "MAX_GRAPHS", 5)
    region = assert_replays_exactly(two_counts, mode, steps=120, counts=range(NUM_ENVS + 1))
    assert 0 < region.backend.num_graphs <= 5
    assert region.counts["replays"] > 110


def loops_over_its_count(env, ids):
    for _ in range(int(env.timer.uniform_().sum() * 1000)):
        env.total = 1
    env.position[ids] += 1


def test_code_with_endless_branches_comes_to_run_as_it_is():
    region = assert_replays_exactly(loops_over_its_count, "emulated")
    assert region.refusal.reason == "keeps taking new branches"
    assert region.refusal.place.line.endswith(f":{loops_over_its_count.__code__.co_firstlineno + 1}")


def refused_on_a_rare_branch(env, ids):
    env.position[ids] += torch.rand(len(ids), 3, device=env.device)
    count = len(ids)
    if count == NUM_ENVS:
        env.log["ids"] = ids.tolist()
    env.kept = count


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_refusal_in_mid_call_repeats_no_op_and_leaves_plain_numbers(mode):
    region = assert_replays_exactly(refused_on_a_rare_branch, mode)
    assert "tolist" in region.refusal.reason and region.counts["replays"] > 5


def writes_one_buffer_by_two_ways(env, ids):
    env.row += 1
    if len(ids) > 2:
        env.position[ids] = 0


def test_a_sibling_does_not_lose_its_writes_to_a_buffer_that_the_first_path_only_views():
    def with_a_moving_view(call):
        def call_with_it(event, env, ids):
            env.row = env.position[env.steps % NUM_ENVS]
            return call(event, env, ids)

        return call_with_it

    region = region_for("emulated")
    found, expected = (play(writes_one_buffer_by_two_ways, with_a_moving_view(x), "cpu") for x in (region, plainly))
    assert found == expected and region.counts["replays"] > 40


WEIGHTS = np.float32([0.1, 0.2, 0.3])


class Robot:
    def __init__(self, position):
        self.position = position

    @functools.cached_property
    def height(self):
        return self.position[:, 2] * 2


def drops_out(env, ids):
    return torch.nn.functional.dropout(env.position[ids], 0.5) + 1


def broadcasts(env, ids):
    return torch.rand_like(torch.broadcast_tensors(env.timer[:1], env.timer[ids])[0])


def scales_a_numpy_array(env, ids):
    env.position[ids] = torch.as_tensor(WEIGHTS * env.timer.mean().item(), device=env.device)
    return np.float32(0.1) * len(ids)


def rounds_a_log(env, ids):
    env.log["mean"] = env.timer.uniform_().mean().item()
    env.log["mean"] = np.round(env.log["mean"], 1)


def appends_numbers(env, ids):
    env.kept = env.kept or [0.0]
    env.kept.append(env.timer.uniform_().mean().item())


def fills_a_host_tensor(env, ids):
    on_the_host = torch.zeros(2)
    on_the_host[0] = env.timer.uniform_().mean()
    return on_the_host


def draws_like_a_size(env, ids):
    return env.position.new(env.position.shape).normal_() + torch.numel(input=ids)


def catches_a_conversion(env, ids):
    try:
        return float(env.timer[ids])
    except ValueError:
        return 0.0


def squeezes_its_ids(env, ids):
    rows = env.position[(env.timer.uniform_() > 0.75).nonzero().squeeze()]
    env.stamp[env.timer < 0.5] += 1
    return rows * 2


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("first_count", [0, 1, 3])
@pytest.mark.parametrize(
    "event",
    [
        *(drops_out, broadcasts, scales_a_numpy_array, rounds_a_log, appends_numbers, fills_a_host_tensor),
        *(draws_like_a_size, catches_a_conversion, squeezes_its_ids),
    ],
)
def test_what_a_count_or_a_symbol_could_change_in_passing_stays_exact(event, first_count, mode):
    region = assert_replays_exactly(event, mode, steps=30, first_counts=[first_count] * 3)
    assert "were recorded" not in str(region.refusal)


def lifts_and_looks(robot):
    robot.position += 1
    return robot.height + 1


def test_a_guard_does_not_fill_a_cached_property_ahead_of_the_call():
    def results(call):
        robot = Robot(torch.zeros(2, 3))
        for step in range(30):
            if step % 10 == 9:
                del robot.height
            yield call(lifts_and_looks, robot).tolist()

    assert list(results(region_for("emulated"))) == list(results(plainly))


def ends_in_dropout(env, ids):
    env.kept = torch.nn.functional.dropout(env.position[ids], 0.5)


def test_a_call_that_gives_back_its_input_only_without_rows_passes_its_audit():
    assert_replays_exactly(ends_in_dropout, "emulated", steps=530, counts=(3,), first_counts=(0,) * 5)
