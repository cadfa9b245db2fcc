"""The layout's promises: who may know whom, and how much of the code one iteration goes through."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import isaac_collect as ic

PACKAGE = Path(__file__).parents[1] / "isaac_collect"
ADAPTERS = ["sims", "interop"]
# From the bottom. Parts on one line may not import each other.
LAYERS = [
    ["utils"],
    ["graphs"],
    ["envs"],
    ["policy", "resets"],
    ["batch", "guards"],
    ["collect", "learn"],
    ["algorithms"],
    ADAPTERS,
    ["run"],
    ["deploy", "score"],
    ["cli"],
    ["rsl_rl"],
    ["__init__", "__main__"],
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
ALGORITHM = re.compile(r"(?i)(?<![a-z])(ppo|sac|amp|rnd|distillation)(?![a-z]|_state)")
# These convert other libraries' settings, metrics and objects, or migrate what a release has stored.
MAY_NAME_ALGORITHMS = ("algorithms/", "interop/", "rsl_rl/", "run/migrations.py", "__init__.py")


def sources():
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        yield name, name.partition("/")[0].removesuffix(".py"), ast.parse(path.read_text())


def imports_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.names[0].name != "__version__":
            yield node.module


def test_imports_point_down():
    for name, part, tree in sources():
        for module in imports_in(tree):
            package, _, rest = module.partition(".")
            assert package != "hydra" or part == "cli", (name, module)
            if package == "isaac_collect" and (other := rest.split(".")[0] or "__init__") != part:
                assert LEVEL[other] < LEVEL[part], (name, module)


def named_in(tree):
    """The modules of strings such as "isaac_collect.sims.mjlab:MjlabEnv", which are imported when they are used."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and re.fullmatch(r"isaac_collect(\.\w+)+(:\w+)?", str(node.value)):
            yield node.value.partition(":")[0]


def test_a_name_in_a_string_points_down_or_to_an_adapter():
    for name, part, tree in sources():
        for other in (module.split(".")[1] for module in named_in(tree)):
            assert other in (part, *ADAPTERS) or LEVEL[other] < LEVEL[part], (name, other)


def test_no_imports_form_a_circle_also_within_a_folder_or_through_strings():
    trees = {f"isaac_collect.{name[:-3].replace('/', '.')}".removesuffix(".__init__"): x for name, _, x in sources()}
    graph = {}
    for module, tree in trees.items():
        imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            for name in (f"{node.module}.{alias.name}" for alias in node.names if alias.name != "__version__"):
                imported.add(name if name in trees else node.module)
        graph[module] = {*imported, *named_in(tree)} & trees.keys() - {module}
    graphlib.TopologicalSorter(graph).prepare()  # It raises with the circle.


def test_no_test_imports_a_test():
    for path in Path(__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_text())
        assert [module for module in imports_in(tree) if module.startswith("test_")] == [], path


def test_the_core_imports_no_simulator_and_no_peer():
    foreign = ("isaaclab", "isaacsim", "mjlab", "warp", "rsl_rl", "rl_games", "skrl", "torchrl")
    core = [(name, tree) for name, part, tree in sources() if LEVEL[part] < LEVEL["sims"]]
    assert [(name, module) for name, tree in core for module in imports_in(tree) if module.startswith(foreign)] == []


def test_only_the_algorithms_know_their_names():
    found = []
    for name, _, tree in sources():
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            words = [getattr(node, field, None) for field in ("id", "attr", "name", "arg", "value")]
            is_named = any(ALGORITHM.search(word) for word in words if isinstance(word, str))
            if is_named and node not in docstrings and not name.startswith(MAY_NAME_ALGORITHMS):
                found.append((name, getattr(node, "value", ast.unparse(node))))
    other_libraries_names = ["Loss/rnd", "Rnd/weight", "rnd/loss", "rnd/weight", "skrl_amp"]
    assert sorted(text for _, text in found) == other_libraries_names, found


@pytest.mark.parametrize(("policy", "most"), [("mlp", 30), ("lstm", 33)])
def test_an_iteration_enters_few_files(policy, most, tmp_path):
    entered = set()

    def trace_the_third(trainer, metrics):
        is_next = metrics["iteration"] == 2
        sys.setprofile((lambda frame, *_: entered.add(Path(frame.f_code.co_filename))) if is_next else None)

    ic.train(
        "num_envs=8",
        "iterations=3",
        "device=cpu",
        f"policy={policy}",
        f"run_dir={tmp_path}",
        callbacks=[trace_the_third],
    )
    ours = {path.relative_to(PACKAGE).as_posix() for path in entered if path.is_relative_to(PACKAGE)}
    main_path = "run/trainer collect/collector collect/rollout collect/values learn/learner algorithms/ppo/ppo"
    assert {f"{name}.py" for name in main_path.split()} <= ours
    assert len(ours) <= most, sorted(ours)


@pytest.mark.slow
def test_a_run_on_a_built_in_task_imports_no_adapter(tmp_path):
    code = "import sys, isaac_collect as ic; ic.train('num_envs=4', 'iterations=1', 'device=cpu'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stdout.split()
    assert "isaac_collect.algorithms.ppo.ppo" in modules
    assert [name for name in modules if name.startswith(tuple(f"isaac_collect.{part}" for part in ADAPTERS))] == []
