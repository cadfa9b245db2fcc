# For Go1's walkthrough: short episodes, with pushes four times as hard as in training.
env:
  episode_length_s: 5
  events:
    push_robot:
      interval_range_s: [1.0, 3.0]  # as Go1's task has it. Others push too seldom for such short episodes.
      params:
        velocity_range: {x: [-2, 2], y: [-2, 2]}
