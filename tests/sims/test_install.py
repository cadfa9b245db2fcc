"""The manual's install line, against the real package index."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_install_line_keeps_an_old_torch(tmp_path):
    """pip reads only a package's metadata, so that much of torch 2.7 is enough."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    packages = next(tmp_path.glob("lib/*/site-packages"))
    for name in ("torch", "torch-2.7.0+cu128.dist-info"):
        (packages / name).mkdir()
    (packages / "torch/__init__.py").write_text("__version__ = '2.7.0+cu128'")
    (packages / name / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.7.0+cu128\n")
    line = re.search(r"^pip install \. .*$", (ROOT / "knowledge_base/simulators.md").read_text(), re.MULTILINE)[0]
    environment = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    subprocess.run(f"{line} -q --dry-run --report {tmp_path}/plan", shell=True, cwd=ROOT, env=environment, check=True)
    planned = {entry["metadata"]["name"] for entry in json.loads((tmp_path / "plan").read_text())["install"]}
    assert "tensordict" in planned and "torch" not in planned
