# For `make walk`: the quickest way that we have found to teach Go1 to walk on a CPU.
task: Mjlab-Velocity-Flat-Unitree-Go1
physics: c
num_envs: 256
iterations: 480
policy: {hidden_dims: [128, 128, 128], init_std: 0.8}
ppo: {gamma: 0.97, lam: 0.9, desired_kl: 0.025, entropy_coef: 0.005}
env:
  rewards:
    # With the task's own weights, the robot first learns to stand still, and stays at that for a long time.
    track_linear_velocity: {weight: 8.0, params: {std: 0.7}}
    air_time: {weight: 0.5}
    action_rate_l2: {weight: -0.03}
    foot_clearance: {weight: 0.0}
    foot_swing_height: {weight: 0.0}
    # Otherwise it leans into its run, and a push tips it over.
    upright: {weight: 5.0, params: {std: 0.25}}
