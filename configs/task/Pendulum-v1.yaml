iterations: 100
ppo: {gamma: 0.9}
