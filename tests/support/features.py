"""Every feature as the words that switch it on, and one task on which all of them run."""

import numpy as np
import torch
from gymnasium.spaces import Box

import isaac_collect as ic
from isaac_collect.envs.task import TaskEnv

# A new feature joins the test of pairs with one line. `{algorithm}` is the section of the algorithm that runs.
FEATURES = {
    "rnn": "policy=gru policy.rnn_hidden_dim=6",
    "start_states": "resets.path=starts.npz resets.order=failures stagger=true",
    "validation": "validation.path=held_out.npz validation.num_envs=3",
    "symmetry": "{algorithm}.symmetry_cfg.data_augmentation_func=support.features:mirror "
    "{algorithm}.symmetry_cfg.use_data_augmentation=true",
    "estimator": "estimator.target=velocity estimator.hidden_dims=[7] estimator.history=3",
    "reward_groups": "reward_groups.task=[nearness] reward_groups.style=rest",
    "smoothness": "ppo.smoothness.form=l2c2",
    "gradient_penalty": "ppo.smoothness.form=gradient",
    "teacher": "teacher=teacher ppo.imitation_coef=0.7 ppo.imitation_decay_iterations=3",
    "rnd": "ppo.rnd_cfg.weight=0.3 ppo.rnd_cfg.state_normalization=true ppo.rnd_cfg.reward_normalization=true",
    "amp": "amp.motions=starts.npz amp.obs_group=policy amp.hidden_dims=[8] amp.save_replay_buffer=true "
    "amp.replay_buffer_capacity=99 amp.num_learning_epochs=1",
    "separate_critic": "ppo.critic_cfg.learning_rate=0.003 ppo.critic_cfg.num_learning_epochs=1",
    "sac": "algorithm=sac sac.batch_size=16 sac.num_warmup_transitions=32 sac.replay_buffer_capacity=999 "
    "sac.num_updates=2 sac.save_replay_buffer=true log_interval=1",
    "graphs": "execution=emulated",
    "early": "final_obs=early",
    "normalisers": "policy.normalize_obs=true",
    "clip": "clip_actions=0.37",
}


def words_for(*features):
    algorithm = "sac" if "sac" in features else "ppo"
    small = [] if algorithm == "sac" else ["ppo.num_learning_epochs=1", "ppo.num_mini_batches=2"]
    return small + [word for name in features for word in FEATURES[name].format(algorithm=algorithm).split()]


def write_files():
    random = np.random.default_rng(0)
    np.savez("starts.npz", position=random.uniform(-1, 1, (23, 2)).astype("float32"))
    np.savez("held_out.npz", position=random.uniform(-1, 1, (5, 2)).astype("float32"))


def mirror(env, obs, actions):
    twice = None if obs is None else torch.cat([obs, obs.apply(torch.neg)])
    return twice, None if actions is None else torch.cat([actions, -actions])


class Puck(ic.Task):
    """It slides towards the origin. The actor does not see its velocity, and a curriculum raises the cost of effort."""

    capturable = True

    def __init__(self, num_envs, device, seed):
        super().__init__(num_envs, Box(-1, 1, (2,)), 7, device, seed)
        for name in ("position", "velocity", "terms"):
            self.state[name] = torch.zeros(num_envs, 2, device=device)
        self.effort_weight = torch.zeros((), device=device)

    def reset(self, mask, inputs):
        start = torch.rand(self.num_envs, 2, generator=self.generator, device=self.device) - 0.5
        position = self.state["position"]
        position.copy_(torch.where(mask[:, None], start if inputs is None else inputs["position"], position))
        self.state["velocity"].masked_fill_(mask[:, None], 0.0)

    def step(self, action):
        self.effort_weight.add_(0.01)
        position = self.state["position"].add_(self.state["velocity"].add_(0.1 * action))
        terms = torch.stack([1 - position.norm(dim=1), -self.effort_weight * action.square().sum(1)], 1)
        return self.state["terms"].copy_(terms).sum(1), position.abs().amax(1) > 1.1

    def observe(self):
        position, velocity = self.state["position"], self.state["velocity"]
        return {"policy": position, "velocity": velocity, "critic": torch.cat([position, velocity], 1)}


class WithRewardTerms(TaskEnv):
    """As a simulator's reward manager has them. Only a Task goes on in mid-episode after a resume."""

    has_extras = True

    def _reset(self, inputs):
        return self.extra_groups.added_to(super()._reset(inputs), {})

    def step(self, action, request):
        step = super().step(action, request)
        obs = self.extra_groups.added_to(step.obs, {})
        return step._replace(obs=obs, final_obs=self.extra_groups.added_to_final(step.final_obs))

    def reward_term_names(self):
        return ["nearness", "effort"]

    def reward_terms(self):
        return self.unwrapped.state["terms"]


def puck(num_envs, device, seed):
    return WithRewardTerms(Puck(num_envs, device, seed))
