num_envs: 512
iterations: 80
stagger: true
policy: {hidden_dims: [64], rnn_hidden_dim: 64, normalize_obs: true}
# Values reach 33, and one that may move by 0.2 per update would lag far behind them.
ppo: {gamma: 0.97, entropy_coef: 0.0, use_clipped_value_loss: false}
