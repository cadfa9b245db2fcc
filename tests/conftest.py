import gc
import importlib
import inspect
import os

import pytest
import torch

os.environ["WANDB_MODE"] = "offline"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for subprocesses: the tests run side by side
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
torch.set_num_threads(1)


def pytest_collection_finish():
    """Otherwise Python searches the modules of torch and the peers for garbage again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    """Triton reports each frozen object of its own as a leak."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def few_interpreted_kernels(request, monkeypatch):
    """The stand-in interprets our Triton kernels, which takes a minute for a test. Two files are enough for those."""
    if "STANDIN_BUILD" in os.environ and request.path.stem not in ("test_scan", "test_cuda"):
        from isaac_collect.policy.rnn.scan import StepwiseLoop

        monkeypatch.setattr("isaac_collect.learn.learner.choose_loop", lambda *_: StepwiseLoop())


@pytest.fixture(autouse=True)
def curves_only_where_they_are_looked_at(request, monkeypatch):
    """Drawing them takes longer than most of these runs."""
    if "curves.png" not in inspect.getsource(request.function) and not request.node.get_closest_marker("slow"):
        importlib.import_module("isaac_collect.cli.train")  # first, so that it never keeps what is put in its place
        monkeypatch.setattr("isaac_collect.run.reporter.save_curves", lambda folder: None)
