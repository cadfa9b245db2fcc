"""Whole episodes on disk, against a replay of their actions."""

import errno
import io
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from support import MODES, device_of, small_policy
from support.launcher import TINY, in_a_scratch_folder  # noqa: F401
from support.sims import run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.envs.builtin import Cartpole
from isaac_collect.utils.committed_file import CommittedFile

h5py = pytest.importorskip("h5py")


def demos(path):
    with h5py.File(path) as file:
        found = []
        for number in range(len(file["data"])):
            demo, arrays = file[f"data/demo_{number}"], {}
            demo.visititems(lambda name, x, a=arrays: a.update({name: x[()]}) if hasattr(x, "shape") else None)
            found.append(arrays | dict(demo.attrs))
        assert file["data"].attrs["total"] == sum(demo["num_samples"] for demo in found)
    return found


@pytest.mark.parametrize("mode", MODES)
def test_replaying_its_actions_from_its_start_gives_each_episode_again(mode):
    env = ic.wrap(Cartpole(5, device_of(mode), max_episode_length=14), clip_actions=0.7)
    collector = ic.Collector(env, small_policy(env, "gru"), 4, execution=mode, stagger=True)
    collector.collect()
    episodes = demos(ic.record(collector, "a b/x.hdf5", 12))
    assert len(episodes) == 12 and max(abs(demo["actions"]).max() for demo in episodes) == pytest.approx(0.7)
    starts = ic.ResetDataset("a b/x.hdf5")
    for number, demo in enumerate(episodes):
        task = Cartpole(1)
        task.reset(torch.ones(1, dtype=torch.bool), starts[[number]])
        for t, action in enumerate(demo["actions"]):
            np.testing.assert_allclose(task.observe()[0], demo["obs/policy"][t], atol=1e-5)
            reward, fallen = task.step(torch.tensor(action)[None])
            assert (float(reward), bool(fallen) or t == 13) == (demo["rewards"][t], demo["dones"][t])
        assert demo["dones"][-1] and abs(demo["initial_state/state"]).max() <= 0.05
    assert len(ic.ResetDataset("a b/x.hdf5", states="all")) == sum(len(demo["actions"]) for demo in episodes)
    assert collector.collect()["steps", "valid"].all() and os.listdir("a b") == ["x.hdf5"]


def short_and_long(num_envs=8):
    """Even rows fall at once, and odd ones last until the time limit."""
    rows = ic.ResetDataset({"state": [[0, 0, 0.3, 0], [0, 0, 0, 0]]}, "sequential")
    return ic.Collector(Cartpole(num_envs, max_episode_length=11), lambda obs: 0 * obs[:, :1], 3, rows)


@pytest.mark.parametrize("count", [4, 30])
def test_short_episodes_are_not_favoured(count):
    lengths = [demo["num_samples"] for demo in demos(ic.record(short_and_long(), "x.h5", count))]
    assert sorted(lengths) == [1] * (count // 2) + [11] * (count // 2)


def test_it_can_keep_only_successes():
    def survives(episode):
        return not episode["terminated"][-1]

    kept = demos(ic.record(short_and_long(), "x.h5", 9, only_successes=True, success=survives))
    assert [(demo["reset_row"], demo["success"]) for demo in kept] == [(1, True)] * 9
    with pytest.raises(ic.UsageError, match="no termination term"):
        ic.record(short_and_long(), "y.h5", 9, only_successes=True)
    with pytest.raises(ic.UsageError, match="exists"):
        ic.record(short_and_long(), "x.h5", 1)
    assert len(demos("x.h5")) == 9 and not Path("y.h5").exists()


def test_gymnasiums_step_for_the_reset_is_no_part_of_an_episode():
    env = gymnasium.make_vec("Pendulum-v1", 2, vectorization_mode="sync", max_episode_steps=3)
    episodes = demos(ic.record(ic.Collector(env, None, 4), "x.h5", 7))
    assert [demo["dones"].tolist() for demo in episodes] == [[False, False, True]] * 7
    assert all((demo["rewards"] < 0).all() for demo in episodes)


def test_a_full_disk_leaves_a_file_that_opens(monkeypatch):
    usage, room = shutil.disk_usage("."), iter([2**30] * 5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=next(room, 0)))
    with pytest.raises(OSError) as error:
        ic.record(short_and_long(), "x.h5", 30)
    assert error.value.errno == errno.ENOSPC and len(demos("x.h5")) == 5


def record_until_it_ends(how):
    def at_the_fortieth(episode):
        if how == "kill" and next(count) == 40:
            os.kill(os.getpid(), signal.SIGKILL)

    import resource

    count = iter(range(10**6))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000 if how == "limit" else 2**30, -1))
    ic.record(short_and_long(), "x.h5", 1000, success=at_the_fortieth)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", "limit"])
def test_so_does_a_kill_or_a_write_that_fails(how):
    process = multiprocessing.get_context("spawn").Process(target=record_until_it_ends, args=[how])
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if how == "kill" else 1)
    assert demos("x.h5") and all(demo["dones"][-1] for demo in demos("x.h5"))
    assert len(demos(ic.record(short_and_long(), "x.h5", 1000))) == 1000


def test_the_command_writes_a_file_that_a_run_starts_from(capsys):
    run("train", *TINY, "iterations=1", "run_dir=a")
    run("collect", "run=a", "out=x.hdf5", "episodes=11")
    assert len(demos("x.hdf5")) == 11
    run("train", *TINY, "iterations=1", "resets.path=[x.hdf5,starts.npz]")
    assert main(["collect", "run=a", "episodes=3"]) == 2 and "ends in .hdf5" in capsys.readouterr().err


@pytest.mark.parametrize("final_obs", ["all", "early", "off"])
def test_the_last_rows_are_the_true_final_observation_and_state(final_obs):
    collector = ic.Collector(Cartpole(3, max_episode_length=6), None, 4, final_obs=final_obs)
    for demo in demos(ic.record(collector, "x.h5", 7)):
        task = Cartpole(1)
        task.reset(torch.ones(1, dtype=torch.bool), {"state": torch.tensor(demo["initial_state/state"])})
        for t, action in enumerate(demo["actions"]):
            task.step(torch.tensor(action)[None])
            np.testing.assert_allclose(demo["next_obs/policy"][t], task.observe()[0], atol=1e-6)
            np.testing.assert_allclose(demo["states/state"][t], task.state["state"][0], atol=1e-6)


class Patchy(Cartpole):
    """A group that the policy does not read has NaN, and so has the reward of the first env's time-outs."""

    def observe(self):
        return {"policy": {"pole": super().observe()}, "depth": torch.full((self.num_envs, 1), torch.nan)}

    def step(self, action):
        reward, terminated = super().step(action)
        return reward.float().index_fill(0, torch.tensor([0]), torch.nan), terminated


@pytest.mark.filterwarnings("ignore")
def test_no_nan_is_stored_as_zero_and_the_policys_terms_are_in_obs():
    collector = ic.Collector(Patchy(64, max_episode_length=1), lambda obs: obs["pole"][:, :1], 2)
    with h5py.File(ic.record(collector, "x.h5", 5)) as file:
        for demo in file["data"].values():
            assert demo["rewards"][0] == 1 and np.isnan(demo["obs/depth"][0]) and np.isnan(demo["next_obs/depth"][0])
            assert demo["obs/pole"] == demo["obs/policy/pole"]  # the same object


def test_the_same_command_runs_again_after_a_failure_and_no_other():
    def fails(episode):
        return 1 / next(count)

    count = iter([1, 1, 0])
    with pytest.raises(ZeroDivisionError):
        ic.record(short_and_long(), "x.h5", 9, success=fails)
    with pytest.raises(ic.UsageError, match="exists"):
        ic.record(short_and_long(), "x.h5", 8)
    with pytest.raises(ic.UsageError, match="exists"):
        ic.record(ic.Collector(ic.make("recall", 2), None, 3), "x.h5", 9)
    assert len(demos("x.h5")) == 2 and len(demos(ic.record(short_and_long(), "x.h5", 9))) == 9
    with pytest.raises(ic.UsageError, match="exists"):
        ic.record(short_and_long(), "x.h5", 9)


def test_a_recording_of_format_1_still_gives_start_states():
    path = Path(__file__).parents[1] / "fixtures" / "recording_format_1.hdf5"
    rows = ic.ResetDataset(path, states="all")
    expected = np.concatenate([demo[f"{x}/state"] for demo in demos(path) for x in ("initial_state", "states")])
    np.testing.assert_array_equal(rows[torch.arange(len(rows))]["state"], expected)


def test_deterministic_demonstrations_have_no_noise():
    run("train", *TINY, "iterations=1", "run_dir=a")
    run("collect", "run=a", "out=x.hdf5", "episodes=2", "deterministic=true")
    demo = demos("x.hdf5")[0]
    action = ic.load_policy("a").actor.step(torch.tensor(demo["obs/policy"]), None)[0]
    np.testing.assert_allclose(demo["actions"], action.detach().clamp(-1, 1), atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_a_committed_file_reads_as_written_and_keeps_its_last_commit_on_disk(seed):
    rng, expected, committed = np.random.default_rng(seed), io.BytesIO(), b""
    with open("f", "w+b", buffering=0) as raw:
        file = CommittedFile(raw)
        for _ in range(60):
            offset, data = int(rng.integers(len(expected.getvalue()) + 1)), rng.bytes(int(rng.integers(1, 9000)))
            for stream in (file, expected):
                stream.seek(offset)
                stream.write(data)
                stream.seek(offset // 2)
            assert file.read(11_000) == expected.read(11_000) and Path("f").read_bytes().startswith(committed)
            if rng.random() < 0.2:
                file.commit()
                committed = expected.getvalue()
                assert Path("f").read_bytes() == committed
