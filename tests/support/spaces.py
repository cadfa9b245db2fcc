"""Gymnasium envs with chosen spaces."""

import gymnasium as gym
from gymnasium import spaces


def vector(observations, actions=None):
    class Env(gym.Env):
        observation_space, action_space = observations, actions or spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.t = 0
            return observations.sample(), {}

        def step(self, action):
            assert self.action_space.contains(action)
            self.t += 1
            return observations.sample(), 1.0, False, self.t > 2, {}

    return gym.vector.SyncVectorEnv([Env] * 4, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
