num_envs: 1024
iterations: 100
stagger: true
policy: {hidden_dims: [64], rnn_hidden_dim: 64, normalize_obs: true}
ppo: {entropy_coef: 0.005}
