"""Unpacks the wheels that this interpreter lacks into a folder: python unpack_wheels.py <wheels> <folder>.

It needs no pip, and leaves the interpreter's own packages as they are.
"""

import importlib.metadata
import re
import shutil
import sys
import zipfile
from pathlib import Path


def canonical(name):
    return re.sub(r"[-_.]+", "_", name).lower()


if __name__ == "__main__":
    wheels, folder = sorted(Path(sys.argv[1]).glob("*.whl")), Path(sys.argv[2])
    if not wheels:
        sys.exit(f"There are no wheels in {sys.argv[1]}. Run `make wheels` on a machine with a network.")
    shutil.rmtree(folder, ignore_errors=True)
    installed = {canonical(package.name) for package in importlib.metadata.distributions()}
    for wheel in wheels:
        if canonical(wheel.name.split("-")[0]) not in installed:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
