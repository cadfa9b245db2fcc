# For Go1's walkthrough: short episodes, with pushes four times as hard as in training.
env:
  episode_length_s: 5
  events:
    push_robot:
      params:
        velocity_range: {x: [-2, 2], y: [-2, 2]}
