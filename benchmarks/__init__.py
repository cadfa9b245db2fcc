"""Measurements beside rsl_rl and TorchRL. Run each from the checkout: python -m benchmarks.<name>."""
