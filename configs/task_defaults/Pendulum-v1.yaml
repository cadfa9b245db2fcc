num_steps_per_env: 200
iterations: 90
# With the normaliser and the adaptive schedule, the swing-up is learned and then partly lost.
policy: {normalize_obs: false, activation: tanh}
ppo: {gamma: 0.95, schedule: fixed}
