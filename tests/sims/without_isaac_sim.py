"""Runs a command on Isaac Lab 2.3's real wheel, with stand-ins for Isaac Sim and for what only comes with it."""

import importlib.abc
import importlib.machinery
import json
import os
import sys
import tomllib
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

STUBBED = {
    "isaacsim",
    "carb",
    "omni",
    "pxr",
    "usdrt",
    "warp",
    "Semantics",
    "trimesh",
    "prettytable",
    "toml",
    "flatdict",
}
STUBBED |= {"torchvision", "transformers", "einops", "hid", "scipy", "cv2", "numba", "pyglet", "pynvml", "psutil"}


class Anything(type):
    """A class whose every attribute is such a class too, so that it can be called, derived from or used as a type."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return anything(name)

    def __int__(cls):
        return 0


def anything(name):
    methods = {"__init__": lambda *_, **__: None, "__call__": lambda *_, **__: MagicMock()}
    return Anything(name, (), methods | {"__getattr__": lambda _, name: getattr(MagicMock(), name)})


class Stub(ModuleType):
    __path__ = []

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, anything(name))
        return getattr(self, name)


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] in STUBBED else None

    def create_module(self, spec):
        return Stub(spec.name)

    def exec_module(self, module):
        pass


class SimulationApp(MagicMock):
    """As with Kit, starting it makes Isaac Lab's packages importable, and closing it ends the process."""

    def __init__(self, config=None, experience=None, **options):
        super().__init__(**options)
        if config is not None:
            print("Kit started with", json.dumps(config, default=str), file=sys.stderr)
            sources = Path(PACKAGE.__file__).parent / "source"
            sys.path[:0] = map(str, sources.iterdir())
            PACKAGE.__path__.append(str(sources / "isaaclab" / "isaaclab"))

    def close(self):
        print("Kit closed", flush=True)
        os._exit(0)


if __name__ == "__main__":
    import torch

    from isaac_collect.cli.main import main

    sys.meta_path.append(Stubs())
    isaacsim = importlib.import_module("isaacsim")
    isaacsim.SimulationApp, isaacsim.__file__, os.environ["EXP_PATH"] = SimulationApp, __file__, os.getcwd()
    importlib.import_module("toml").load = lambda path: tomllib.loads(Path(path).read_text())
    PACKAGE = importlib.import_module("isaaclab")
    if gpus := int(os.environ.get("PRETEND_GPUS", 0)):
        torch.cuda.is_available, torch.cuda.device_count, torch.cuda.current_device = lambda: True, lambda: gpus, int
    sys.exit(main(sys.argv[1:]))
