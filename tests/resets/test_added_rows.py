"""Rows that are added while training, rows that are read lazily, and what an episode says about its row."""

import pytest
import torch
from support import MODES, Walk, device_of, starts

import isaac_collect as ic


def rows(first, count):
    return {"start": starts(first + count)["start"][first:]}


def started(collector):
    steps = collector.collect()["steps"]
    numbers = steps["reset_row"].T[steps["is_init"].T]
    assert steps["obs", "start"][..., 0].T[steps["is_init"].T].tolist() == numbers.tolist()
    return numbers.tolist()


@pytest.mark.parametrize("order", ["shuffle", "sequential", "uniform", "failures"])
@pytest.mark.parametrize("added_at_the_start", [0, 5])
def test_they_survive_a_load_and_the_run_goes_on_as_if_unbroken(order, added_at_the_start):
    def build():
        dataset = ic.ResetDataset(starts(11), order=order)
        if added_at_the_start:
            dataset.extend(rows(11, added_at_the_start))
        return dataset, ic.Collector(Walk(), None, 4, dataset)

    dataset, first = build()
    first.collect()
    dataset.extend(rows(len(dataset), 7))
    first.collect()
    loaded, second = build()
    second.load_state_dict(first.state_dict())
    assert len(loaded) == len(dataset)
    assert [started(second) for _ in range(6)] == [started(first) for _ in range(6)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", ["shuffle", "sequential"])
def test_the_pass_goes_on(order, mode):
    dataset = ic.ResetDataset(starts(300), order=order)
    collector = ic.Collector(Walk(7, device_of(mode), limit=2), None, 4, dataset, execution=mode)
    seen = []
    while len(seen) < 290:
        seen += started(collector)
        dataset.extend(rows(len(dataset), 1))
    assert len(set(seen[:290])) == 290
    for _ in range(45):
        seen += started(collector)
    assert set(seen) == set(range(len(dataset)))


def test_they_survive_a_fine_tune(tmp_path):
    torch.save(starts(9), tmp_path / "rows.pt")
    sizes = []

    def add(trainer, _):
        sizes.append(len(trainer.dataset))
        trainer.dataset.extend(rows(len(trainer.dataset), 2))

    words = "task=support:Walk", "num_envs=6", "policy.hidden_dims=[4]", f"resets.path={tmp_path}/rows.pt"
    ic.train(*words, "iterations=2", f"run_dir={tmp_path}/a", callbacks=[add])
    ic.train(f"init_from={tmp_path}/a", "iterations=1", f"run_dir={tmp_path}/b", callbacks=[add])
    assert sizes == [9, 11, 13]


class Counted(torch.utils.data.Dataset):
    reads = 0

    def __len__(self):
        return 100_000

    def __getitem__(self, row):
        self.reads += 1
        return {"start": torch.full((2,), float(row))}


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("order", ["shuffle", "sequential", "uniform"])
def test_a_lazy_dataset_reads_about_as_many_rows_as_it_plays(order, adds):
    source = Counted()
    dataset = ic.ResetDataset(source, order=order)
    collector = ic.Collector(Walk(64, limit=90, rate=0.02), None, 17, dataset)
    collector.collect()
    collector.collect()
    source.reads = played = 0
    for _ in range(6):
        if adds:
            dataset.extend(rows(len(dataset), 1))
        played += len(started(collector))
    assert 0 < source.reads < 2 * played


class Doomed(Walk):
    """It falls on step 8 of 10."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, limit=10)
        self.state["age"] = torch.zeros(num_envs, device=device)

    def reset(self, mask, inputs):
        self.state["age"].masked_fill_(mask, 0)

    def step(self, action):
        return torch.ones_like(self.state["age"]), self.state["age"].add_(1) >= 8


@pytest.mark.parametrize("mode", MODES)
def test_an_episode_that_staggering_cut_short_says_nothing_about_its_row(mode):
    dataset = ic.ResetDataset(starts(13), order="failures")
    collector = ic.Collector(Doomed(40, device_of(mode)), None, 3, dataset, stagger=True, execution=mode)
    cut_short = 0
    for _ in range(5):
        collector.collect()
        cut_short += collector.episodes()["cut_short"].sum()
        assert (collector.state_dict()["sampler"]["order"]["failure_rate"] == 1).all()
    assert cut_short > 10
