"""Triton kernels are really compiled and loaded. Triton's interpreter then computes their results."""

import contextlib
import math
from unittest import mock

import standin

_SMALL = 4096  # Without `standin.exact`, kernels over more elements than this are not interpreted.


def patch_jit(triton):
    launch = triton.JITFunction.run

    def run(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            _interpret_later(self, grid, args, kwargs, elements=math.inf, outputs=())
        return kernel

    triton.JITFunction.run = run


def patch_inductor(heuristics):
    tuner = heuristics.CachingAutotuner
    launch = tuner.run

    def run(self, *args, stream, benchmark_run=False, **kwargs):
        result = launch(self, *args, stream=stream, benchmark_run=benchmark_run, **kwargs)
        with standin.off_the_clock():
            config = self.launchers[0].config
            args, grid = self._interpret_args_grid(args, config)
            named, changed = dict(zip(self.fn.arg_names, args)), self.inductor_meta.get("mutated_arg_names", ())
            tensors = {name: x for name, x in named.items() if hasattr(x, "data_ptr")}
            sizes = [x for name, x in named.items() if name.endswith("numel")]
            elements = math.prod(sizes) if sizes else max(x.numel() for x in tensors.values())
            moved = sum(min(x.numel(), elements) * x.element_size() * (1 + ("in_out" in n)) for n, x in tensors.items())
            standin.runtime.standin_charge(stream, 0, moved, 0, 1)
            outputs = [
                i for i, name in enumerate(named) if name.startswith(("out_ptr", "ws_ptr")) and name not in changed
            ]
        _interpret_later(self.fn, grid, args, kwargs | config.kwargs, elements, outputs)
        return result

    def take_the_first(self, *args, **kwargs):
        self.launchers = self.launchers[:1]

    tuner.run, tuner.autotune_to_one_config = run, take_the_first


def _interpret_later(function, grid, args, kwargs, elements, outputs):
    import torch

    from standin.torch_ops import alias, unseen

    with standin.off_the_clock():
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if any(not x.is_cuda for x in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        on_host = lambda x: alias(x, "cpu") if isinstance(x, torch.Tensor) else x  # noqa: E731
        args, kwargs = [on_host(x) for x in args], {name: on_host(x) for name, x in kwargs.items()}

        def work():
            if standin.exact or elements <= _SMALL:
                return _interpret(function, grid, args, kwargs)
            with unseen():
                for index in outputs:
                    args[index].zero_()

        standin.enqueue(work)


def _interpret(function, grid, args, kwargs):
    import numpy as np
    from triton import JITFunction
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    from standin.torch_ops import unseen

    def rewritten(jitted):
        return interpreter.InterpretedFunction(jitted.fn).rewrite()

    def from_numpy(numpy_function):
        def call(*xs):
            xs = [interpreter.interpreter_semantic.to_tensor(x) for x in xs]
            data = numpy_function(*(x.handle.data for x in xs))
            dtype = interpreter.tl.int1 if data.dtype == bool else xs[0].dtype
            handle = interpreter.TensorHandle(
                data if data.dtype == bool else data.astype(xs[0].handle.data.dtype), dtype
            )
            return interpreter.tl.tensor(
                handle,
                interpreter.tl.block_type(dtype, list(data.shape)) if any(x.type.is_block() for x in xs) else dtype,
            )

        return call

    same = "exp expm1 log log1p log2 exp2 tanh sqrt floor ceil trunc isnan isinf sin cos tan fmod signbit copysign"
    functions = {name: getattr(np, name) for name in same.split()}
    functions |= dict(mul_rn=np.multiply, asin=np.arcsin, acos=np.arccos, atan=np.arctan, finitef=np.isfinite)
    functions |= dict(pow=np.power, atan2=np.arctan2, atanh=np.arctanh, nearbyint=np.rint, rsqrt=lambda x: x**-0.5)
    functions |= {name: np.vectorize(getattr(math, name)) for name in ("erf", "lgamma")}
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_for_numpy_2(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with contextlib.ExitStack() as stack, unseen(), np.errstate(all="ignore"):
        stack.enter_context(mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor_for_numpy_2))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", lambda self, *a, **k: rewritten(self)(*a, **k)))
        stack.enter_context(
            mock.patch.multiple(libdevice, create=True, **{n: from_numpy(f) for n, f in functions.items()})
        )
        stack.callback(interpreter._patch_lang(interpreter.tl.standard.sigmoid.fn).restore)
        interpreter.GridExecutor(rewritten(function), function.arg_names, grid)(*args, **kwargs)
