"""Datasets as people have them: lazy, in parts, in several files, and growing while a collector draws."""

import json
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support import MODES, assert_same, device_of

import isaac_collect as ic


def state_of(row):
    return torch.tensor([row % 1000 / 1e4, 0.0, 0.0, 0.0])


def table(count, first=0):
    return {"state": torch.stack([state_of(row) for row in range(first, first + count)])}


class Lazy(torch.utils.data.Dataset):
    def __init__(self, count, broken=None):
        self.count, self.broken, self.reads = count, broken, []

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        self.reads.append(threading.current_thread() is threading.main_thread())
        return {"state": state_of(row) * (torch.nan if row == self.broken else 1)}


def collector_of(dataset, mode="eager", limit=2):
    env = ic.make("cartpole", 4, device_of(mode), max_episode_length=limit)
    return ic.Collector(env, lambda obs: 0 * obs[:, :1], 6, dataset, execution=mode)


def drawn(collector, rollouts=1):
    """The rows that episodes start from. Each must have given its own state."""
    rows = []
    for _ in range(rollouts):
        steps = collector.collect()["steps"].cpu()
        starts = steps["is_init"].T
        rows += (new := steps["reset_row"].T[starts].tolist())
        positions = steps["obs", "policy"][..., 0].T[starts] * 2.4
        assert positions.tolist() == pytest.approx([float(state_of(row)[0]) for row in new], abs=1e-6)
    return rows


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", ["shuffle", "sequential", "uniform", "failures"])
def test_a_lazy_dataset_draws_as_one_in_memory_does(order, mode):
    lazy, whole = ic.ResetDataset(Lazy(37), order, seed=2), ic.ResetDataset(table(37), order, seed=2, storage="host")
    assert drawn(collector_of(lazy, mode), 4) == drawn(collector_of(whole, mode), 4)


def test_ten_million_lazy_rows_are_read_only_as_needed_and_in_the_background():
    source = Lazy(10**7)
    collector = collector_of(ic.ResetDataset(source))
    drawn(collector, 2)
    source.reads.clear()
    assert max(drawn(collector, 10)) > 10**6
    assert 100 <= len(source.reads) <= 140 and not any(source.reads)
    held = [x for owner in (collector._sampler, collector._sampler._order) for x in vars(owner).values()]
    assert sum(x.untyped_storage().nbytes() for x in held if isinstance(x, torch.Tensor)) < 8.1 * 10**7


def test_a_bad_lazy_row_is_named_by_its_number():
    with pytest.raises(ic.UsageError, match="'state' in row 31 is NaN"):
        drawn(collector_of(ic.ResetDataset(Lazy(99, broken=31), "sequential")), 3)


@dataclass
class Row:
    state: list
    name: str


def test_other_forms_give_the_same_rows(tmp_path):
    expected = table(5)["state"]
    lines = [json.dumps({"state": x.tolist(), "name": "é"}, ensure_ascii=False) for x in expected]
    (tmp_path / "a.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    (tmp_path / "first.jsonl").write_text(json.dumps({"state": [0, 0, 0, 0]}))
    np.savez(tmp_path / "rest.npz", state=expected[1:])
    sources = [
        [Row(x.tolist(), "é") for x in expected],
        tmp_path / "a.jsonl",
        [tmp_path / "first.jsonl", tmp_path / "rest.npz"],
    ]
    for source in sources:
        assert torch.equal(ic.ResetDataset(source, fields=["state"])["state"], expected)
    assert ic.ResetDataset(tmp_path / "a.jsonl")[4]["name"] == "é"
    tuples = torch.utils.data.TensorDataset(torch.ones(5), expected)
    assert torch.equal(ic.ResetDataset(tuples, fields={"state": 1})["state"], expected)
    (tmp_path / "bad.jsonl").write_text(f"{lines[0]}\n{{oops")
    with pytest.raises(ic.UsageError, match="line 2 is not JSON"):
        ic.ResetDataset(tmp_path / "bad.jsonl")
    np.savez(tmp_path / "narrow.npz", state=expected[:, :3])
    with pytest.raises(ic.UsageError, match=r"narrow.npz has the fields .*\[3\]"):
        ic.ResetDataset([tmp_path / "rest.npz", tmp_path / "narrow.npz"])


@pytest.mark.parametrize("storage", ["device", "host"])
@pytest.mark.parametrize("order", ["shuffle", "failures"])
def test_parts_keep_their_rows_numbers_and_share_their_memory(storage, order):
    whole = ic.ResetDataset(table(20), order, storage=storage)
    first, rest = whole.split(0.35, seed=9)
    seen = [set(drawn(collector_of(part, limit=1), 12)) for part in (first, rest, whole[5:11:2])]
    assert (len(first), len(rest), len(seen[0])) == (7, 13, 7) and seen[0] | seen[1] == set(range(20))
    assert (
        seen[2] == {5, 7, 9}
        and first.table is whole.table
        and seen[0] != set(whole.split(0.35)[0].shard_row_numbers().tolist())
    )
    numbers = torch.tensor(sorted(seen[0]))
    assert torch.equal(first[numbers]["state"], whole[numbers]["state"])
    assert torch.equal(torch.stack([row["state"] for row in first]), first["state"])
    assert torch.equal(first[-1]["state"], whole[numbers[-1]]["state"])
    with pytest.raises(IndexError, match="keep the numbers"):
        first[min(seen[1])]
    for empty in (lambda: whole.split(0.01), lambda: whole.split(1.0), lambda: whole[30:]):
        with pytest.raises(ic.UsageError, match="no rows"):
            empty()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", ["shuffle", "sequential", "weighted", "failures"])
def test_added_rows_are_drawn_without_a_restart_and_a_resume_keeps_them(order, mode):
    def build():
        dataset = ic.ResetDataset(table(6), order, weights=[1] * 6 if order == "weighted" else None).split(0.5)[0]
        return dataset, collector_of(dataset, mode, limit=4)

    dataset, collector = build()
    drawn(collector)
    dataset.extend(table(2, first=6))
    assert not collector.collect()["steps", "is_init"][:, 0].any()
    graphs = dict(collector.executor.graphs)
    dataset.extend([{"state": state_of(8)}])
    assert set(drawn(collector, 8)) == {*dataset.shard_row_numbers().tolist()} >= {6, 7, 8} and len(dataset) == 6
    assert collector.executor.graphs == graphs
    fresh, resumed = build()
    resumed.load_state_dict(collector.state_dict())
    assert len(fresh) == 6
    assert_same(resumed.collect(), collector.collect())


def test_a_sequential_dataset_goes_on_where_it_was():
    dataset = ic.ResetDataset(table(40), "sequential")
    collector = collector_of(dataset)
    rows = drawn(collector)
    dataset.extend(table(3, first=40))
    assert (rows + drawn(collector, 3))[:45] == [*range(43), 0, 1]


@pytest.mark.parametrize(
    "rows", [{"state": torch.zeros(2, 3)}, {"other": torch.zeros(2, 4)}, {"state": [[np.nan] * 4]}]
)
def test_rows_that_do_not_fit_change_nothing(rows):
    dataset = ic.ResetDataset(table(4))
    with pytest.raises(ic.UsageError, match="The new rows"):
        dataset.extend(rows)
    assert len(dataset) == 4


@pytest.mark.parametrize("mode", MODES)
def test_new_weights_take_effect_in_the_next_rollout_and_are_saved(mode):
    def build():
        dataset = ic.ResetDataset(table(3), "weighted", weights=[1, 0, 0])
        return dataset, collector_of(dataset, mode)

    dataset, collector = build()
    assert set(drawn(collector)) == {0}
    dataset.weights = [0, 2, 0]
    assert set(drawn(collector)[4:]) == {1}  # The first four had started already.
    dataset.weights[:] = torch.tensor([0, 0, 5])
    assert set(drawn(collector)[4:]) == {2}
    _, resumed = build()
    resumed.load_state_dict(collector.state_dict())
    assert set(drawn(resumed, 6)) == {2}
    with pytest.raises(ic.UsageError, match="each of the 3 rows"):
        dataset.weights = [1, 1]
