"""LSTM and GRU layers. Start at `recurrent.py`, which has the module and chooses how to unroll it.

`cells.py` has each cell's equations, and `scan.py` the loop over a rollout with its hand-written backward pass.
`fused.py` and `kernels.py` are that loop in Triton. The kernels do a step's matmul, gates and reset in one launch, and
all steps in one launch for a width of up to 64. Their tile sizes are not tuned. They build without spills for sm_86,
89, 90 and 120 with the simulators' Triton, and Triton 3.8 spills on sm_120.
"""
