import os

import pytest
import torch

os.environ["WANDB_MODE"] = "offline"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for subprocesses: the tests run side by side
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def few_interpreted_kernels(request, monkeypatch):
    """The stand-in interprets our Triton kernels, which takes a minute for a test. Two files are enough for those."""
    if "STANDIN_BUILD" in os.environ and request.path.stem not in ("test_scan", "test_cuda"):
        from isaac_collect.policy.rnn.scan import StepwiseLoop

        monkeypatch.setattr("isaac_collect.learn.learner.choose_loop", lambda *_: StepwiseLoop())
