"""What the tests of step graphs' recorder share."""

import importlib.util

import torch

from isaac_collect.graphs.cuda import CudaCapturer
from isaac_collect.graphs.step.region import Backend, Region
from support import device_of


def region_for(mode, compile=False, **options):
    device = torch.empty(0, device=device_of(mode)).device
    capturer = CudaCapturer(device) if mode == "cuda_graph" else None
    return Region("the term", Backend(device, capturer, compile, **options))


def plainly(function, *args):
    return function(*args)


def load_module(path, source):
    """The recorder reads a function's source, so it must come from a file."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def frozen(value):
    """A copy that compares with `==` bit for bit, in types and shapes too."""
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.cpu().numpy().tobytes()
    if isinstance(value, dict):
        return {key: frozen(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [frozen(x) for x in value]
    return type(value), repr(value)
