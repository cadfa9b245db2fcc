"""LSTM and GRU layers: their equations, the scan over a rollout, and its Triton kernels."""
