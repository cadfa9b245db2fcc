num_envs: 256
iterations: 50
policy: {hidden_dims: [32], rnn_hidden_dim: 32}
