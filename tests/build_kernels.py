"""Builds the scan's kernels for a GPU that need not be there, and fails on a spill: python build_kernels.py 89"""

import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from isaac_collect.policy.rnn import kernels
from isaac_collect.policy.rnn.fused import launch_options

SHARED_MEMORY = 99 * 1024  # what sm_86, sm_89 and sm_120 give a program
MATMUL_OPERANDS = ("weight", "w_rec_t", "joined", "d_gates")
SIZES = [(1024, 256), (4, 1024), (1024, 64), (64, 32)]  # envs and units: one for each kind of tile
PRECISIONS = [("fp32", "tf32"), ("fp32", "tf32x3"), ("bf16", "tf32")]


def build(capability, backward, lstm, envs, hidden, dtype, precision):
    """Registers, spilled bytes and shared memory."""
    kernel = kernels.backward_steps if backward else kernels.forward_steps
    width = (4 if lstm else 3) * hidden if backward else hidden + 56
    constants = launch_options(backward, lstm, envs, hidden, width, precision)
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages")}
    types = dict.fromkeys(kernel.arg_names, "*fp32") | dict.fromkeys(MATMUL_OPERANDS, f"*{dtype}")
    types |= dict.fromkeys(("start", "stop", "T", "B"), "i32") | dict.fromkeys(constants, "constexpr")
    signature = {name: types[name] for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    built = triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.run([tool, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    return registers, stack + local, built.metadata.shared


if __name__ == "__main__":
    faults = 0
    for size, precision, backward, lstm in product(SIZES, PRECISIONS, (False, True), (True, False)):
        registers, spilled, shared = build(int(sys.argv[1]), backward, lstm, *size, *precision)
        faults += spilled > 0 or shared > SHARED_MEMORY
        print(f"{size} {precision} {backward=} {lstm=}: {registers=} {spilled=} {shared=}", flush=True)
    sys.exit(faults)
