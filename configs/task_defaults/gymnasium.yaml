# For any Gymnasium id. They step one env at a time, so few envs and long windows suit them.
num_envs: 16
num_steps_per_env: 128
iterations: 150
policy: {hidden_dims: [64, 64], rnn_hidden_dim: 64, normalize_obs: true}
ppo: {entropy_coef: 0.0, num_learning_epochs: 10, num_mini_batches: 8, use_clipped_value_loss: false}
