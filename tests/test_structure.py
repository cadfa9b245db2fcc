import ast
import inspect
import re
from pathlib import Path

import pytest
from surface import config_keys

import isaac_collect as ic

ROOT = Path(__file__).parents[1]
# From the bottom. Parts on one line may not import each other.
LAYERS = [
    ["errors", "version", "tensors"],
    ["devices"],
    ["envs", "graphs"],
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


def test_the_config_reference_has_every_key():
    page = (ROOT / "knowledge_base/config.md").read_text()
    keys = [*config_keys(), *(f"policy.{name}" for name in list(inspect.signature(ic.ActorCritic).parameters)[1:])]
    for group, name in {"sac": "sac", "distillation": "sim_to_real"}.items():  # These have pages of their own.
        page += re.sub(r"`(\w+)`", rf"`{group}.\1`", (ROOT / f"knowledge_base/{name}.md").read_text())
    assert [key for key in keys if f"`{key}" not in page] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("knowledge_base/*.md"))], ids=lambda page: page.name
)
def test_the_manuals_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
