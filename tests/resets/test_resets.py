import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GRAPH_MODES, MODES, Walk, assert_same, device_of, small_policy, starts

import isaac_collect as ic


def drawn_rows(collector, windows):
    """In the order of drawing: by time, then by env. Checks that each episode starts from its row."""
    rows = []
    for _ in range(windows):
        steps = collector.collect()["steps"]
        assert torch.equal(steps["obs", "start"][..., 0].long(), steps["reset_row"])
        rows += steps["reset_row"].T[steps["is_init"].T].tolist()
    return rows


def collector_for(dataset, mode="eager", num_steps=5, **task_options):
    task = Walk(device=device_of(mode), **task_options)
    return ic.Collector(task, small_policy(task), num_steps, dataset, execution=mode)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 6), st.floats(0, 1), st.sampled_from(["device", "host"]))
def test_shuffle_gives_each_row_once_per_pass(rows, num_envs, num_steps, rate, storage):
    dataset = ic.ResetDataset(starts(rows), storage=storage)
    drawn = drawn_rows(collector_for(dataset, num_steps=num_steps, num_envs=num_envs, rate=rate), 8)
    for begin in range(0, len(drawn), rows):
        assert len(set(drawn[begin : begin + rows])) == len(drawn[begin : begin + rows])


def test_passes_differ_and_sequential_counts_up():
    shuffled = drawn_rows(collector_for(ic.ResetDataset(starts(20))), 6)
    assert shuffled[:20] != shuffled[20:40] and shuffled[:20] != sorted(shuffled[:20])
    counted = drawn_rows(collector_for(ic.ResetDataset(starts(4), "sequential")), 3)
    assert counted == [i % 4 for i in range(len(counted))]


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("storage", ["device", "host"])
@pytest.mark.parametrize("order", ["shuffle", "sequential", "uniform", "weighted", "failures"])
def test_graphs_draw_the_rows_that_eager_draws(mode, order, storage):
    weights = torch.arange(13) if order == "weighted" else None
    dataset, runs = ic.ResetDataset(starts(13), order, weights=weights, storage=storage), []
    for execution in ("eager", mode):
        task = Walk(device=device_of(mode))
        collector = ic.Collector(task, small_policy(task), 3, dataset, execution=execution)
        runs.append(drawn_rows(collector, 5))
    assert runs[0] == runs[1] and list(collector.executor.graphs) == ["whole_rollout"]


def frequencies(dataset, **task_options):
    collector = collector_for(dataset, num_envs=500, limit=1, **task_options)
    drawn_rows(collector, 3)
    counts = torch.tensor(drawn_rows(collector, 4)).bincount(minlength=len(dataset))
    return counts / counts.sum()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"order": "uniform"}, [0.25] * 4),
        ({"order": "weighted", "weights": [0, 1, 3, 0]}, [0, 0.25, 0.75, 0]),
        ({"order": "weighted", "weights": "w"}, [0.1, 0.2, 0.3, 0.4]),
        (
            {"order": "failures", "floor": 0.2, "failed": lambda e: e["obs", "start"][:, 0] == 2},
            [0.05, 0.05, 0.85, 0.05],
        ),
        ({"order": "failures", "failed": lambda e: e["episode_length"] > 1}, [0.25] * 4),
    ],
)
def test_random_orders_have_their_probabilities(options, expected):
    found = frequencies(ic.ResetDataset(starts(4) | {"w": [1, 2, 3, 4]}, **options))
    torch.testing.assert_close(found, torch.tensor(expected), atol=0.02, rtol=0)
    assert (found == 0).tolist() == [p == 0 for p in expected]


def test_failures_means_terminated_by_default_and_follows_recent_episodes():
    class Cliff(Walk):
        deadly = 1

        def step(self, action):
            return super().step(action)[0], self.state["start"][:, 0] == self.deadly

    task = Cliff(200, limit=2)
    collector = ic.Collector(task, small_policy(task), 4, ic.ResetDataset(starts(10), "failures"))
    for task.deadly in (1, 7):
        drawn_rows(collector, 6)
        assert (collector.episodes()["reset_row"] == task.deadly).float().mean() > 0.8


@pytest.mark.parametrize("order", ["shuffle", "failures"])
def test_shards_are_disjoint_and_cover_the_dataset(order):
    shards = [ic.ResetDataset(starts(11), order, shard=(rank, 3)) for rank in range(3)]
    seen = [set(drawn_rows(collector_for(shard), 8)) for shard in shards]
    assert sorted(row for rows in seen for row in rows) == list(range(11)) and len(shards[1]) == 11


@pytest.mark.parametrize("order", ["shuffle", "uniform", "failures"])
def test_the_sampler_resumes(order):
    dataset = ic.ResetDataset(starts(50), order)
    first, second = collector_for(dataset), collector_for(dataset)
    drawn_rows(first, 2)
    second.load_state_dict(first.state_dict())
    assert drawn_rows(first, 6) == drawn_rows(second, 6)


def test_a_pass_goes_on_with_another_env_count():
    dataset = ic.ResetDataset(starts(50))
    first, second = collector_for(dataset), collector_for(dataset, num_envs=2)
    before = drawn_rows(first, 2)
    before += first._sampler.row[first._rollout.is_init].tolist()  # drawn on the last step
    second.load_state_dict(first.state_dict())
    assert sorted((before + drawn_rows(second, 20))[:50]) == list(range(50))


@pytest.mark.parametrize("mode", MODES)
def test_a_fixed_input(mode):
    steps = collector_for({"start": [3.0, 4.0]}, mode).collect()["steps"]
    assert (steps["obs", "policy"][steps["is_init"]].cpu() == torch.tensor([3.0, 4.0])).all()


@pytest.mark.parametrize("mode", MODES)
def test_an_input_can_depend_on_the_episode_that_ended(mode):
    def from_ended(ended):
        signed = torch.where(ended["terminated"], -ended["episode_length"], ended["episode_length"])
        return {"start": torch.stack([ended["episode_return"] + ended["obs", "policy"][:, 0], signed], 1)}

    task = Walk(device=device_of(mode))
    collector = ic.Collector(task, small_policy(task), 12, from_ended, final_obs="all", execution=mode)
    batch, records = collector.collect(), collector.episodes()
    steps = batch["steps"]
    done = (steps["terminated"] | steps["truncated"]).T
    following = torch.cat([steps["obs", "start"][:, 1:], batch["last_obs", "start"][:, None]], 1).transpose(0, 1)[done]
    final = steps["next_obs", "policy"].transpose(0, 1)[done]
    torch.testing.assert_close(following[:, 0], records["episode_return"] + final[:, 0])
    assert torch.equal(following[:, 1].long(), records["episode_length"] * (1 - 2 * records["terminated"]))
    assert not steps["obs", "start"][:, 0].any()


@pytest.mark.parametrize("mode", MODES)
def test_objects_arrive_unchanged(mode):
    records = [
        {"start": [i, i], "about": {"name": f"row {i}", "parts": pytest.importorskip("pandas").DataFrame({"a": [i]})}}
        for i in range(5)
    ]
    seen = []

    class Reader(Walk):
        def reset(self, mask, inputs):
            seen.extend(inputs[int(i)] for i in mask.nonzero())
            super().reset(mask, {"start": inputs["start"].float()})

    task, dataset = Reader(device=device_of(mode)), ic.ResetDataset(records)
    drawn_rows(ic.Collector(task, small_policy(task), 5, dataset, execution=mode), 2)
    assert len(seen) > 10
    for inputs in [*seen, dataset[3]]:
        about = records[int(inputs["start"][0])]["about"]
        assert inputs["about", "name"] == about["name"] and inputs["about", "parts"] is about["parts"]


@pytest.mark.parametrize("rows", [2, 6, 23])
@pytest.mark.parametrize("rnn", [None, "lstm"])
def test_evaluate_runs_each_row_once_as_it_would_run_alone(rows, rnn):
    class Timed(Walk):
        def step(self, action):
            return super().step(action)[0], (self.state["position"] - self.state["start"]).norm(dim=1) > self.state[
                "start"
            ][:, 0] / 200

    policy = small_policy(Timed(), rnn)
    records = ic.evaluate(Timed(limit=4), policy, ic.ResetDataset(starts(rows)))
    assert records["reset_row"].tolist() == list(range(rows)) == records["obs", "start"][:, 0].tolist()
    for row in range(rows):
        task, memory, total = Timed(1), policy.actor.initial_memory(1), 0.0
        task.reset(torch.ones(1, dtype=torch.bool), {"start": torch.full((1, 2), float(row))})
        for length in range(1, 5):  # noqa: B007
            action, memory = policy.actor.step(task.observe(), memory)
            reward, ended = task.step(action.detach().clamp(-1, 1))
            total += reward.item()
            if ended:
                break
        assert (records["episode_length"][row], records["terminated"][row]) == (length, bool(ended))
        assert records["episode_return"][row].item() == pytest.approx(total, abs=1e-5)
        torch.testing.assert_close(records["obs", "policy"][row], task.observe()["policy"][0])


@pytest.mark.parametrize("mode", MODES)
def test_a_collector_restarts_after_evaluate(mode):
    collector = collector_for(ic.ResetDataset(starts(9)), mode, limit=50, rate=0.0)
    collector.collect()
    records = ic.evaluate(collector.env, collector.policy, ic.ResetDataset(starts(9), shard=(1, 2)))
    assert_same(records["reset_row"].cpu(), torch.tensor([1, 3, 5, 7]))
    assert len(drawn_rows(collector, 1)) == 6


def test_evaluate_gives_up_on_an_endless_episode():
    task = Walk(limit=None, rate=0.0)
    with pytest.raises(ic.UsageError, match="time limit"):
        ic.evaluate(task, small_policy(task), starts(2), max_steps=20)
