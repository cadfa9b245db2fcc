import pickle
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_same, small_policy
from tensordict import TensorDict

import isaac_collect as ic
from isaac_collect.resets.table import reorder_quaternions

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


def values(source, field, **options):
    dataset = ic.ResetDataset(source, **options)
    return [(x.tolist() if isinstance(x := dataset[row][field], torch.Tensor) else x) for row in range(len(dataset))]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="a.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def test_with_fields_nothing_else_in_a_source_matters(tmp_path, saved):
    odd = {"fps": 50, "joints": ["hip", "knee"], "ragged": [[1], [1, 2], []], "mixed": [1, "a", None]}
    torch.save(odd | {"q": torch.from_numpy(STATE)}, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", q=STATE, fps=50, joints=odd["joints"], code=np.array([Touch(tmp_path / "ran")]))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["q"], file["fps"], file["data/joints"] = STATE, 50, odd["joints"]
    pd.DataFrame({"q": list(STATE), "ragged": odd["ragged"], "gap": np.nan}).to_parquet(tmp_path / "a.parquet")
    TensorDict(q=STATE, batch_size=[3]).set_non_tensor("code", Touch(tmp_path / "ran")).memmap(str(tmp_path / "map"))
    saved('q,n,n,,note\n"[0.5, -1.25]","1,5",2.5,7,a\n"[2, 0.125]",x,1\n"[1e-3, 4]",,,,b\n')
    twice = pd.concat([pd.DataFrame({"q": list(STATE)}), frame(), frame()], axis=1)
    records = [{"q": row, f"only_{i}": i} for i, row in enumerate(STATE)]
    for source in (odd | {"q": STATE}, twice, records, *tmp_path.iterdir()):
        check(ic.ResetDataset(source, fields={"state": "q"}), names=False)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ic.UsageError, match="different numbers of rows.*with fields="):
        ic.ResetDataset(tmp_path / "a.h5")


def test_a_name_picks_its_own_column_only(saved):
    for source in (saved("X,x.err,y\n1.5,9,2\n"), pd.DataFrame({"x.err": [9], "x": [1.5], "y": [2]})):
        assert values(source, "p", fields={"p": ["x", "y"]}) == [[1.5, 2]]
        assert (values(source, "x"), values(source, "x.err")) == ([1.5], [9])


@pytest.mark.parametrize(
    "text",
    [
        "7,0.5,-1.25\n7,2,0.125\n7,1e-3,4\n",
        "a;0,5;-1,25\nb;2;0,125\nc;0,001;4\n",
        "Walk\n7,0.5,-1.25\n7,2,0.125\n7,1e-3,4\n",
        "  7   0.5 -1.25\n  7   2\t0.125\n  7 1e-3  4 \n",
        "7 0,5 -1,25\n7 2 0,125\n7 0,001 4\n",
        "7, 0.5, -1.25\n7, 2, 0.125\n7, 1e-3, 4\n",
        "0,1,2\n7.0,0.5,-1.25\n7.0,2,0.125\n7.0,1e-3,4\n",
        "time,1,2\n7,0.5,-1.25\n7,2,0.125\n7,1e-3,4\n",
        "t,x,y\n7,0.5,-1.25\n7,2,0.125\n7,1e-3,4\n",
        '# made at 50 Hz, "take 2\n7,0.5,-1.25\n#7,1,1\n7,2,0.125\n% 1,2,3\n7,1e-3,4\n// end\n',
    ],
)
@pytest.mark.parametrize("columns", [[1, 2], range(1, 3), "1:", ["1:2", 2]])
def test_columns_are_picked_by_number(text, columns, saved):
    check(ic.ResetDataset(saved(text), fields={"state": columns}), names=False)


def test_arrays_and_numpys_text(tmp_path):
    np.save(tmp_path / "state.npy", STATE)
    np.save(tmp_path / "named.npy", frame().to_records(index=False, column_dtypes={"name": "U4"}))
    np.savetxt(tmp_path / "a.txt", STATE, header="50 Hz, take 2\nx joint_angle")
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["state"], file["name"] = STATE, NAMES
    check(ic.ResetDataset(tmp_path / "a.hdf5"))
    check(ic.ResetDataset(tmp_path / "named.npy", fields=JOINED))
    check(ic.ResetDataset(tmp_path / "state.npy"), names=False)
    check(ic.ResetDataset(tmp_path / "a.txt", fields={"state": JOINED["state"]}), names=False)
    for source in (STATE, tmp_path / "state.npy"):
        check(ic.ResetDataset(source, fields={"state": [0, 1]}), names=False)
        with pytest.raises(ic.UsageError, match="no column 2"):
            ic.ResetDataset(source, fields={"state": [1, 2]})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x y\n1 250\n2 300\n", [1, 2]),
        ("x;y\n1 250;1\n950;2\n", [1250, 950]),
        ("x;y\n1\u00a0250;1\n2\u00a0950;2\n", [1250, 2950]),
        ("x\n0,5\n1,5\n", [0.5, 1.5]),
        ("x\npick up 2\npush it 3\n", ["pick up 2", "push it 3"]),
        ("x,y\n#1,1\n#2,2\n", ["#1", "#2"]),
        ('x,y\n"[1, 2]",1\n"(3,4)",2\n', [[1, 2], [3, 4]]),
        ("x,y\n[ 0.5 -2. ],1\n[1.e+00 2.],2\n", [[0.5, -2], [1, 2]]),
        ('x,y\n0.5 -1,1\n"1.5,2",2\n3;4,3\n', [[0.5, -1], [1.5, 2], [3, 4]]),
        ("x,y\n16777217.0,1\n3.0,2\n", [16777217, 3]),
        ("x,y\n9223372036854775807,1\n3,2\n", [2**63 - 1, 3]),
        ("x,y\n123456789012345678901,1\n3,2\n", [123456789012345678901, 3]),
        ("x\n0\n1\n2\n3\n", [0, 1, 2, 3]),
    ],
)
def test_cells_are_read_as_they_were_meant(text, expected, saved):
    assert values(saved(text), "x") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x\n1 250\n2 300\n", "ambiguous"),
        ("x,y\n1 250,1\n2 300,2\n", "ambiguous"),
        ('x,y\n"1,2",1\n"3,4",2\n', "ambiguous"),
        ('x,y\n"[1, 2]",1\n[3],2\n', "row 1 .* has 1 numbers"),
        ('x,y\n"[1, 2]",1\n,2\n', "row 1 .* not a list"),
        ("x,y\n1.5,2\n2,7\n4,1\n7.5,10\n", "line 5.* sum of the rows above"),
        ('{\n"Poses":\n[\n[1, 2],\n[3, 4]\n]\n}\n', "JSON"),
    ],
)
def test_what_could_be_misread_is_refused(text, message, saved):
    with pytest.raises(ic.UsageError, match=message):
        ic.ResetDataset(saved(text))


@pytest.mark.parametrize("fields", [None, ["x"]])
def test_a_labelled_row_of_totals_is_left_out(fields, saved):
    with pytest.warns(UserWarning, match="from line 5 on are left out"):
        assert values(saved("name,x\na,1\nb,4\n\nTotal:,5\nMean,2.5\n"), "x", fields=fields) == [1, 4]


def test_an_id_is_never_rounded():
    for ids in ([2**24 + 1.0, 1.0], np.array([2**64 - 1, 1], np.uint64), [2**63 + 1, 1], [2**70 + 1, 1]):
        assert values({"id": ids}, "id") == [int(x) for x in ids]
    with pytest.raises(ic.UsageError, match="'id' in row 1 is 16777217, which float32 would round"):
        ic.ResetDataset({"id": [1, 2**24 + 1], "x": [0.5, 1]}, fields={"both": ["id", "x"]})


@pytest.mark.slow
def test_reading_a_csv_takes_a_few_times_its_size(tmp_path):
    np.savetxt(tmp_path / "a.csv", np.random.default_rng(0).normal(size=(30_000, 12)), "%.6f", ",")
    tracemalloc.start()
    ic.ResetDataset(tmp_path / "a.csv", fields={"all": "0:"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * (tmp_path / "a.csv").stat().st_size


@pytest.mark.parametrize("cell", ["about 1", "#DIV/0!", "#N/A"])
def test_a_damaged_first_row_is_not_taken_for_a_header_or_a_comment(cell, saved):
    with pytest.raises(ic.UsageError, match=f"row 0 .*'{cell}'"):
        ic.ResetDataset(saved(cell + ",0.5,2\n2,1.5,3\n3,1,1\n"), fields={"x": "0:"})
