"""The manual's install line, against the real package index."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def planned_by(pattern, installed, folder):
    """What the manual's line would install. pip reads only a package's metadata, so that much of each is enough."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for name, (version, requirements) in installed.items():
        info = packages / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirements}")
        (packages / f"{name}.py").write_text(f"__version__ = {version!r}")
    line = re.search(pattern, (ROOT / "knowledge_base/simulators.md").read_text(), re.MULTILINE)[0]
    environment = os.environ | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    subprocess.run(f"{line} -q --dry-run --report {folder}/plan", shell=True, cwd=ROOT, env=environment, check=True)
    return {entry["metadata"]["name"] for entry in json.loads((folder / "plan").read_text())["install"]}


def test_the_install_line_keeps_an_old_torch(tmp_path):
    planned = planned_by(r"^pip install \. .*$", {"torch": ("2.7.0+cu128", "")}, tmp_path)
    assert "tensordict" in planned and "torch" not in planned


def test_the_line_for_c_physics_keeps_mjlabs_mujoco(tmp_path):
    installed = {"torch": ("2.11.0", ""), "mujoco": ("3.11.0", ""), "mjlab": ("1.6.1", "Requires-Dist: mujoco~=3.11.0")}
    planned = planned_by(r'^pip install "\.\[c-physics.*$', installed, tmp_path)
    assert "mjbatch" in planned and not planned & installed.keys()
