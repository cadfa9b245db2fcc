"""The adapters of Isaac Lab and mjlab. Only these files know the simulators' internals.

Start with `simulator.py`, the base class of the adapters in `isaac_lab.py` and `mjlab.py`. It takes final observations
with `final_obs.py`, writes start states with `scene_state.py`, saves curricula with `curriculum.py`, and handles the
user's wrappers with `wrappers.py`. `internals.py` and `isaac_versions.py` deal with the simulators' versions.

`step_graphs.py` and `c_physics.py` are options that speed up a simulator's step.
"""
