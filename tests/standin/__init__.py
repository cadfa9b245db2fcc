"""What a program can ask of the stand-in GPU: its counts, and its clock."""

import contextlib
import ctypes
import itertools
import os
from ctypes import c_double, c_uint64, c_void_p

runtime = ctypes.CDLL(os.path.join(os.environ["STANDIN_BUILD"], "libcuda.so.1"))
runtime.standin_pause.restype = c_void_p
runtime.standin_resume.argtypes = [c_void_p]
runtime.standin_charge.argtypes = [c_void_p, c_double, c_double, c_double, c_double]
runtime.standin_charge_graph.argtypes = [c_double, c_double]

FIELDS = [
    "launches",
    "graph_launches",
    "graph_kernels",
    "syncs",
    "uploads",
    "cpu_seconds",
    "device_seconds",
    "forecast_seconds",
    "with_host_seconds",
]
exact = True


def counts():
    """Totals since the process began. device.h says what each means."""
    values = (c_double * len(FIELDS))()
    runtime.standin_counts(values)
    return dict(zip(FIELDS, values))


@contextlib.contextmanager
def measured():
    """Yields a dict that holds, afterwards, the counts of the block. The device is idle at both ends."""
    runtime.cudaDeviceSynchronize()
    result, before = {}, counts()
    yield result
    result.update({name: value - before[name] for name, value in counts().items()})


@contextlib.contextmanager
def off_the_clock():
    """For work that a real host would leave to the device."""
    pause = runtime.standin_pause()
    try:
        yield
    finally:
        runtime.standin_resume(pause)


def set_exact(value):
    """With False, matmuls and large Triton kernels give zeros, and physics stands still. The counts stay."""
    global exact
    exact = value
    ctypes.CDLL(os.path.join(os.environ["STANDIN_BUILD"], "values.so")).standin_skip_matmuls(not value)


@contextlib.contextmanager
def capturing_only(*, cost=False, work=False):
    """A capture takes only the cost of the block's kernels, or only their work. So one form can stand for another."""
    runtime.standin_capture_only(cost, work)
    try:
        yield
    finally:
        runtime.standin_capture_only(True, True)


_work, _keys = {}, itertools.count()


@ctypes.CFUNCTYPE(None, c_uint64)
def _run(key):
    work, recorded = _work[key]
    if not recorded:
        del _work[key]
    try:
        work()
    except BaseException:  # It cannot pass through C.
        import traceback

        traceback.print_exc()
        os._exit(70)


def enqueue(work):
    """Runs `work` as a kernel of torch's current stream would: now, or at each replay if the stream is capturing."""
    import torch

    _work[key := next(_keys)] = work, torch.cuda.is_current_stream_capturing()
    runtime.standin_enqueue(c_void_p(torch.cuda.current_stream().cuda_stream), _run, c_uint64(key))
