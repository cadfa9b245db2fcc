import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the bottom. Parts on one line may not import each other.
LAYERS = [
    ["errors", "version", "tensors"],
    ["devices"],
    ["graphs"],
    ["envs"],
    ["policy", "resets", "batch"],
    ["collect", "learn"],
    ["algorithms"],
    ["compat"],
    ["tasks"],
    ["training"],
    ["cli"],
    ["rsl_rl"],
    ["__init__", "__main__"],
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def test_imports_point_down():
    for path in (ROOT / "isaac_collect").rglob("*.py"):
        part = path.relative_to(ROOT / "isaac_collect").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            names = [a.name for a in node.names] if isinstance(node, ast.Import) else []
            for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
                package, _, rest = name.partition(".")
                assert package not in ("hydra", "omegaconf") or part == "cli", (path, name)
                if package == "isaac_collect" and (other := rest.split(".")[0] or "__init__") != part:
                    assert LEVEL[other] < LEVEL[part], (path, name)
