"""Warp stays on the CPU, under the name cuda:0, and shares its arrays with torch as CUDA tensors.

As on a GPU, a torch capture records a Warp launch only within `wp.ScopedStream(wp.stream_from_torch(...))`.
"""

import contextlib
import functools
import os

import standin

_in_physics = False
_streams = [None]  # torch streams; None is Warp's own


def _launch(work, stream=None):
    import torch

    if _in_physics:
        return work()
    stream = stream or _streams[-1]
    standin.runtime.standin_charge(stream and stream.cuda_stream, 1, 0, 0, 1)
    if stream is None:
        return _as_one_launch(work)
    with torch.cuda.stream(stream):
        return standin.enqueue(lambda: _as_one_launch(work))


def _as_one_launch(work):
    global _in_physics
    _in_physics = True
    try:
        return work()
    finally:
        _in_physics = False


def patch_warp(warp):
    _alias_device(warp._src.context.Runtime)
    to_torch, from_torch, launch = warp.to_torch, warp.from_torch, warp.launch

    def to_cuda_tensor(array, requires_grad=None):
        import torch

        from standin.torch_ops import alias, unseen

        with standin.off_the_clock(), unseen():
            tensor = alias(to_torch(array, requires_grad), torch.device("cuda", torch.cuda.current_device()))
            tensor.untyped_storage().owner = array
        return tensor

    def from_cuda_tensor(tensor, *args, **kwargs):
        from standin.torch_ops import alias

        with standin.off_the_clock():
            on_host = alias(tensor, "cpu")
            on_host.owner = tensor
        return from_torch(on_host, *args, **kwargs)

    def counted_launch(kernel, dim, inputs=(), outputs=(), *args, stream=None, **kwargs):
        import torch

        from standin.torch_ops import alias, unseen

        def run():
            with unseen():
                return launch(kernel, dim, inputs, outputs, *args, **kwargs)

        inputs, outputs = (
            [alias(x, "cpu") if isinstance(x, torch.Tensor) else x for x in xs or ()] for xs in (inputs, outputs)
        )
        return run() if kwargs.get("record_cmd") else _launch(run, stream)

    def counted(function):
        """For a cached launch, a copy and a fill, each of which is one launch."""
        return functools.wraps(function)(lambda *args, **kwargs: _launch(lambda: function(*args, **kwargs)))

    def stream_from_torch(stream_or_device=None):
        import torch

        is_stream = isinstance(stream_or_device, torch.cuda.Stream)
        return stream_or_device if is_stream else torch.cuda.current_stream(stream_or_device)

    @contextlib.contextmanager
    def scoped_stream(stream, *args, **kwargs):
        _streams.append(stream)
        try:
            yield stream
        finally:
            _streams.pop()

    warp.to_torch, warp.from_torch, warp.launch = to_cuda_tensor, from_cuda_tensor, counted_launch
    warp.Launch.launch, warp.copy = counted(warp.Launch.launch), counted(warp.copy)
    warp.array.zero_, warp.array.fill_ = counted(warp.array.zero_), counted(warp.array.fill_)
    warp.stream_from_torch, warp.ScopedStream = stream_from_torch, scoped_stream
    warp.capture_launch = lambda graph, *args, **kwargs: graph()


def _alias_device(runtime):
    start, get_device = runtime.__init__, runtime.get_device

    def start_and_alias(self):
        start(self)
        self.device_map |= {name: self.cpu_device for name in ("cuda:0", "cuda:1")}

    runtime.__init__ = start_and_alias
    runtime.get_device = lambda self, name=None: get_device(
        self, "cpu" if isinstance(name, str) and name == "cuda" else name
    )


def _as_graph(physics, share=1):
    """A physics call counts as the one graph launch that it is on a GPU, and its time on the CPU is left out."""

    def call(*args, **kwargs):
        global _in_physics
        if _in_physics:
            return physics(*args, **kwargs)
        standin.runtime.standin_charge_graph(0, share * float(os.environ.get("STANDIN_PHYSICS_MS", 0)) / 1e3)
        if not standin.exact:
            return None
        _in_physics = True
        try:
            with standin.off_the_clock():
                return physics(*args, **kwargs)
        finally:
            _in_physics = False

    return call


def patch_newton(module):
    module.NewtonQueries.capture_graph = staticmethod(lambda device, physics, relaxed=False: _as_graph(physics))


def patch_mjlab(module):
    import torch
    from mjlab.sim.sim_data import TorchArray

    for name, share in (("step", 1), ("forward", 1), ("reset_data", 0)):
        setattr(module.mjwarp, name, _as_graph(getattr(module.mjwarp, name), share))
    warp_stream, start = functools.cache(torch.cuda.Stream), TorchArray.__init__

    def write_on_warps_stream(self, *args, **kwargs):
        start(self, *args, **kwargs)
        self._tensor = self._tensor.cuda()  # An empty array's tensor is made on the CPU.
        self._is_cuda, self._torch_stream = True, warp_stream()

    TorchArray.__init__ = write_on_warps_stream
