"""Eager, CUDA-graph and emulated execution behind one interface.

Start with `executor`, which captures a function and checks the result. `cuda` does the capture on a GPU, and
`emulator` does the like on any device. `rules` says what cannot be captured, `journal` undoes the warm-up runs, and
`fingerprint` notices when a graph has gone stale. `step/` is a separate recorder, for a simulator's own step.
"""
