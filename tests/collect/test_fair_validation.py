"""Validation is a fair sample of the envs and of the episodes, and changes nothing else."""

import numpy as np
import pytest
import torch
from support import MODES, Walk, device_of, small_policy, starts
from tensordict.nn import TensorDictModule

import isaac_collect as ic


class Numbered(Walk):
    def observe(self):
        return super().observe() | {"env": torch.arange(self.num_envs, device=self.device)[:, None].float()}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("num_envs", "count"), [(64, 4), (97, 13), (5, 1)])
def test_each_stretch_of_the_envs_gives_one_and_the_batch_has_the_others(num_envs, count, mode):
    env = Numbered(num_envs, device_of(mode), limit=3)
    options = {"validation": ic.ResetDataset(starts(7)), "validation_envs": count, "execution": mode}
    collector = ic.Collector(env, small_policy(env), 6, **options)
    trained = collector.collect()["steps", "obs", "env"][:, 0, 0].long().tolist()
    held_out = collector.validation_episodes()["env"].unique().tolist()
    assert trained == collector.training_envs.tolist()
    assert sorted(trained + held_out) == list(range(num_envs))
    assert all(i * num_envs // count <= env < -(-(i + 1) * num_envs // count) for i, env in enumerate(held_out))


def test_the_policy_is_called_once_a_step():
    def calls(**options):
        seen = []
        layer = torch.nn.Linear(2, 2)
        collector = ic.Collector(Walk(), TensorDictModule(layer, ["policy"], ["action"]), 5, **options)
        collector.collect()
        layer.register_forward_hook(lambda *_: seen.append(1))
        collector.collect()
        return len(seen)

    assert calls(validation=ic.ResetDataset(starts(3)), validation_envs=2) == calls() == 5


@pytest.mark.parametrize("source", ["column", "files"])
def test_whole_clips_are_held_out(source, tmp_path):
    clips = np.repeat(np.arange(8), [3, 9, 4, 7, 5, 6, 8, 2])
    start = np.stack([clips, np.arange(len(clips))], 1).astype("f")
    if source == "column":
        paths = tmp_path / "rows.npz"
        np.savez(paths, start=start, clip=clips)
    else:
        paths = [tmp_path / f"{clip}.npz" for clip in range(8)]
        for clip, path in enumerate(paths):
            np.savez(path, start=start[clips == clip])
    dataset = ic.ResetDataset(paths, fields=["start"])

    def clips_of(part):
        return set(clips[part.shard_row_numbers()].tolist())

    training, held_out = dataset.split(0.7)
    assert len(training) + len(held_out) == len(clips)
    assert clips_of(held_out) and not clips_of(training) & clips_of(held_out)
    assert set.intersection(*map(clips_of, dataset.split(0.7, by="rows")))


class Overtrained(Walk):
    """Each rollout is one episode, whose return peaks in iteration 9."""

    capturable = False
    iteration = 1

    def step(self, action):
        skill = self.iteration / 9 if self.iteration <= 9 else 1 - (self.iteration - 9) / 100
        return torch.full((self.num_envs,), skill), torch.zeros(self.num_envs, dtype=torch.bool)


def test_the_best_checkpoint_follows_recent_episodes(tmp_path):
    def tick(trainer, metrics):
        trainer.env.unwrapped.iteration += 1

    torch.save(starts(8), tmp_path / "rows.pt")
    words = f"resets.path={tmp_path}/rows.pt validation.fraction=0.25 validation.num_envs=2 num_steps_per_env=3"
    words += " save_interval=1 iterations=24 policy.hidden_dims=[4] ppo.num_learning_epochs=1 ppo.num_mini_batches=1"
    run = ic.train(*words.split(), f"run_dir={tmp_path}/a", env=Overtrained(limit=3), callbacks=[tick])
    assert 9 <= ic.load_policy(run, "best").version <= 13
