"""A mirror function, and the settings that name it."""

import torch

SIGNS = (-1.0, 0.5)  # The second copy is no true mirror, so that mixing up the copies shows.


def mirror(env, obs, actions):
    def copies(x):
        return torch.cat([x, *(sign * x.flip(1) for sign in SIGNS)])

    assert env.unwrapped.num_envs == env.num_envs and env.num_actions == 2
    return None if obs is None else obs.apply(copies, batch_size=[3 * len(obs)]), copies(actions)


SYMMETRY = {
    "data_augmentation_func": mirror,
    "use_data_augmentation": True,
    "use_mirror_loss": True,
    "mirror_loss_coeff": 0.4,
}
