"""What a release offered and stored still works. The fixtures were written by that release's own code."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.sims import metrics, run
from surface import public_surface
from tensordict import TensorDict

import isaac_collect as ic

FIXTURES = Path(__file__).parent / "fixtures"


def test_the_released_surface_is_a_subset_of_todays():
    today, released = public_surface(), json.loads((FIXTURES / "public_surface.json").read_text())
    assert [
        (name, sorted({*old} - {*today.get(name, ())}))
        for name, old in released.items()
        if name not in today or {*old} - {*today[name]}
    ] == []


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("run_format_*")))
def old_run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(FIXTURES / request.param, "old"))


def test_a_run_folder_of_each_format_opens_whole(old_run):
    expected, policy = json.loads((old_run / "expected.json").read_text()), ic.load_policy(old_run)
    action, _ = policy.actor.step(torch.tensor(expected["obs"]), policy.actor.initial_memory(1))
    torch.testing.assert_close(action, torch.tensor(expected["action"]))


@pytest.mark.slow
def test_it_exports(old_run):
    run("export", f"run={old_run}")
    assert (old_run / "policy.onnx").exists()


def test_collected_data_of_format_1_opens():
    assert ic.to_torchrl(TensorDict.load_memmap(FIXTURES / "run_format_1/data/window_000000")).shape == (4, 4)


@pytest.mark.parametrize("execution", ["eager", pytest.param("emulated", marks=pytest.mark.slow)])
def test_it_resumes_to_the_weights_that_its_release_reached(old_run, execution):
    """Format 1 stores Adam's moments as one vector, so this also pins the order of the parameters."""
    moved = [f"amp.motions={path}" for path in old_run.glob("motion.csv")]
    run("train", f"resume={old_run}", "iterations=3", f"execution={execution}", *moved)
    assert [line["iteration"] for line in metrics(old_run)] == [1, 2, 3]
    expected = json.loads((old_run / "weights_after_iteration_3.json").read_text())
    found = ic.load_policy(old_run).state_dict()
    torch.testing.assert_close(found, {name: torch.tensor(x) for name, x in expected.items()}, atol=2e-5, rtol=0)


def test_a_run_with_held_out_and_added_rows_keeps_both(tmp_path):
    """Its release split by rows, although the file has a column `episode`."""
    folder = Path(shutil.copytree(FIXTURES / "validated_run", tmp_path / "old"))
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace("/home/user/project", str(folder)))
    rows = []
    ic.train(
        f"resume={folder}", "iterations=3", callbacks=[lambda run, _: rows.extend(run.dataset.shard_row_numbers())]
    )
    assert rows == json.loads((folder / "expected.json").read_text())["training_rows"]


def test_every_exported_name_is_pinned():
    assert set(ic.__all__) <= set(json.loads((FIXTURES / "public_surface.json").read_text()))
