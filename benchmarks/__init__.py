"""Measurements beside rsl_rl and TorchRL. Run each from the checkout: python -m benchmarks.<name>."""

import importlib.util
import sys
from types import SimpleNamespace

# rsl_rl imports TensorBoard for its loggers, which no benchmark uses. Its wheels would double what gpu-check carries.
if importlib.util.find_spec("tensorboard") is None:
    sys.modules["torch.utils.tensorboard"] = SimpleNamespace(SummaryWriter=type("SummaryWriter", (), {}))
