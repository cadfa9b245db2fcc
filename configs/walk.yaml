# For `make walk`: the quickest way that we have found to teach Go1 to walk on a CPU.
task: Mjlab-Velocity-Flat-Unitree-Go1
physics: c
num_envs: 256
iterations: 200
policy: {hidden_dims: [128, 128], init_std: 0.6}
ppo: {gamma: 0.97, desired_kl: 0.03}
# With the task's own weight of 2, the robot first learns to stand still, and stays at that for a long time.
env: {rewards: {track_linear_velocity: {weight: 5.0}}}
