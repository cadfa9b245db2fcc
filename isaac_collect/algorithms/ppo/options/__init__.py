"""PPO's options beyond rsl_rl's plain update, with one file for each job.

Most are an `Extension`. `PPO._build_extensions` builds those that are switched on, and gives each only what it uses.
A plain iteration calls nothing in this folder, and nothing here imports `ppo.py`.
"""
