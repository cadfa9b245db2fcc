import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_same, small_policy
from tensordict import TensorDict

import isaac_collect as ic
from isaac_collect.envs.scene_state import reorder_quaternions

STATE = np.array([[0.5, -1.25], [2.0, 0.125], [1e-3, 4.0]])
NAMES = ["a", "b, c", "é"]
JOINED = {"state": ["x", "joint_angle"], "name": "name"}


def check(dataset, names=True):
    assert len(dataset) == 3
    assert_same(dataset[torch.arange(3)]["state"], torch.from_numpy(STATE).float())
    assert not names or [dataset[row]["name"] for row in range(3)] == NAMES


def frame():
    return pd.DataFrame({"x": STATE[:, 0], "joint_angle": STATE[:, 1], "name": NAMES})


def test_sources_in_memory():
    check(ic.ResetDataset({"state": STATE, "name": NAMES}))
    check(ic.ResetDataset([{"state": s.tolist(), "name": n} for s, n in zip(STATE, NAMES)]))
    check(ic.ResetDataset(frame(), fields=JOINED))
    check(ic.ResetDataset(pd.DataFrame({"state": list(STATE), "name": NAMES})))
    check(ic.ResetDataset(TensorDict(state=STATE, other=STATE, batch_size=[3]), fields=["state"]), names=False)
    check(ic.ResetDataset(torch.stack([TensorDict(state=s, name=n) for s, n in zip(STATE, NAMES)])))


def test_files(tmp_path):
    torch.save({"state": torch.from_numpy(STATE), "name": NAMES}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", state=STATE.astype(">f8"), name=NAMES)
    pd.DataFrame({"state": list(STATE), "name": NAMES}).to_parquet(tmp_path / "a.parquet")
    frame().to_csv(tmp_path / "a.CSV")
    mapped = TensorDict(state=STATE, nested={"x": STATE}, batch_size=[3]).memmap(str(tmp_path / "map"))
    for name in ("a.pt", "a.npz", "a.parquet"):
        check(ic.ResetDataset(tmp_path / name))
    check(ic.ResetDataset(str(tmp_path / "a.CSV"), fields=JOINED))
    check(ic.ResetDataset(mapped), names=False)
    check(ic.ResetDataset(tmp_path / "map", fields={"state": "nested.x"}), names=False)


CLEAN = 'x,joint_angle,name\n0.5,-1.25,a\n2,0.125,"b, c"\n1e-3,4,é\n'
GERMAN = "x;joint_angle;name\n0,5;-1,25;a\n2;0,125;b, c\n1E-03;4;é\n"
CSV_VARIANTS = {
    "semicolons and decimal commas": GERMAN.encode(),
    "tabs": GERMAN.replace(";", "\t").encode(),
    "quoted decimal commas": 'x,joint_angle,name\n"0,5","-1,25",a\n2,"0,125","b, c"\n"0,001",4,é\n'.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "utf-16": GERMAN.replace(";", "\t").encode("utf-16"),
    "windows": GERMAN.encode("cp1252"),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n\n,,\n")).encode(),
    "title": ("Start states, second try\n\n" + CLEAN).encode(),
    "padded title": ("Start states 2026;;\n;;\n" + GERMAN).encode(),
    "excel's hint": ("sep=;\r\n" + GERMAN).encode(),
    "names": CLEAN.replace("x,joint_angle,name", " X , Joint Angle,NAME ").encode(),
    "trailing delimiters": CLEAN.replace("\n", ",\n").encode(),
    "minus sign": CLEAN.replace("-1.25", "\u22121.25").encode(),
    "numpy's header": ("# " + CLEAN).encode(),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_as_people_save_it(variant, tmp_path):
    (tmp_path / "a.csv").write_bytes(CSV_VARIANTS[variant])
    check(ic.ResetDataset(tmp_path / "a.csv", fields=JOINED))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("x,y\n", "only a header"),
        ("1,2\n3,4\n", "Add a header"),
        ("x,y\n1,2\n3\n5,6\n", r"row 1 \(line 3\) has 1 cells.*'y'"),
        ("x,y\n1,2\n3,4,5\n5,6\n", "row 1 .* has 3 cells"),
        ("x,y\n1,2\n\n3,\n5,6\n", r"'y' in row 1 \(line 4\)"),
        ("x,y\n1,2\n3,nan\n", "'y' in row 1 .* NaN"),
        ("x,y\n1,2\n3,4o\n", "'y' in row 1 .*'4o'"),
        ("x;y\n1,234;2\n", "ambiguous"),
        ("x;y\n1,5;2.5\n", "one mark"),
        ("x,X\n1,2\n", "two columns"),
    ],
)
def test_a_bad_csv_is_named(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ic.UsageError, match=f"a.csv.*{message}"):
        ic.ResetDataset(tmp_path / "a.csv")


def test_an_ambiguous_csv_takes_an_option(tmp_path):
    (tmp_path / "a.csv").write_text("x;y\n1,250;2\n")
    assert [ic.ResetDataset(tmp_path / "a.csv", decimal=mark)[0]["x"] for mark in ",."] == [1.25, 1250]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {}, "empty"),
        ({"a": np.zeros((0, 2))}, {}, "empty"),
        ({"a": [1, 2], "b": [1]}, {}, "different numbers of rows"),
        ([{"a": 1}, {"a": 2}, {"b": 3}], {}, "in row [02] is missing"),
        ([{"a": [1, 2]}, {"a": [1]}, {"a": [3, 4]}], {}, r"'a' in row 1 has shape \[1\]"),
        ([{"a": 1}, {"a": "one"}], {}, "'a' in row 1 is 'one'"),
        ({"a": {"b": [[0, 1.0], [np.inf, 0]]}}, {}, "'a.b' in row 1 is NaN"),
        ({"root_pose": [[0, 0, 0, 0, 0, 0, 1.0], [0, 0, 0, 0, 0, 0, 2]]}, {}, "row 1 has a quaternion of length 2"),
        ({"root_pose": [[0, 0, 0, 0, 0, 0, 0]]}, {}, "row 0 has a quaternion of length 0"),
        ({"angle": [1]}, {"fields": ["angel"]}, "Did you mean 'angle'"),
        ({"a": [1, 2]}, {"order": "weighted", "weights": [1, -1]}, "row 1 is -1"),
        ({"a": [1, 2]}, {"order": "weighted", "weights": [0, 0]}, "are zero"),
        ({"a": [1, 2]}, {"order": "weighted", "weights": [1]}, "each of the 2 rows"),
        ({"a": [1, 2]}, {"order": "weighted"}, "go together"),
        ({"a": [1, 2]}, {"shard": (2, 2)}, "rank < world_size"),
        ({"a": [1, 2]}, {"shard": (0, 3)}, "too few"),
        ("nowhere.csv", {}, "does not exist"),
    ],
)
def test_a_bad_dataset_is_named(source, options, message):
    with pytest.raises(ic.UsageError, match=message):
        ic.ResetDataset(source, **options)


def test_a_task_checks_its_fields_before_training(tmp_path):
    np.savez(tmp_path / "a.npz", state=np.zeros((2, 3)))
    env = ic.make("cartpole", 2)
    with pytest.raises(ic.UsageError, match=r"a.npz.*'state', of shape \[4\]"):
        ic.Collector(env, small_policy(env), 2, ic.ResetDataset(tmp_path / "a.npz"))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_loading_runs_no_code_and_names_damaged_files(tmp_path):
    payload = Touch(tmp_path / "ran")
    torch.save({"a": payload}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", a=np.array([payload]))
    (tmp_path / "b.pt").write_bytes(pickle.dumps(payload, protocol=2))
    TensorDict(x=torch.zeros(1), batch_size=[1]).set_non_tensor("a", payload).memmap(str(tmp_path / "map"))
    for suffix in ("pt", "npz", "parquet", "hdf5"):
        (tmp_path / f"damaged.{suffix}").write_bytes(b"not that kind of file")
    for path in list(tmp_path.iterdir()):
        with pytest.raises(ic.UsageError, match=path.name):
            ic.ResetDataset(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("version", "stored"), [(1, [0, 0, 0.6, 0.8]), (None, [0.8, 0, 0, 0.6])])
def test_recorder_files_in_both_quaternion_orders(version, stored, tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        if version:
            file.attrs["format_version"] = version
        for demo in range(12):
            for part, rows in (("initial_state", 1), ("states", 2)):
                file[f"data/demo_{demo}/{part}/articulation/robot/root_pose"] = [[demo, 0, 0, *stored]] * rows
    dataset, key = ic.ResetDataset(tmp_path / "a.hdf5"), ("articulation", "robot", "root_pose")
    poses = reorder_quaternions({key: dataset[torch.arange(12)][key]}, dataset.quaternions, "xyzw")[key]
    assert_same(poses, torch.tensor([[demo, 0, 0, 0, 0, 0.6, 0.8] for demo in range(12)]))
    assert len(ic.ResetDataset(tmp_path / "a.hdf5", states="all")) == 36
