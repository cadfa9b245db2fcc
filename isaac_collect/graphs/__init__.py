"""Eager, CUDA-graph and emulated execution behind one interface."""
