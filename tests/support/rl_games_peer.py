"""rl_games as an oracle: its own rollout and update, on the observations and the weights of ours."""

import copy

import torch
from gymnasium.spaces import Box

from benchmarks.peer_rl_games import build_agent, our_trainer
from support import ScriptedEnv


def config_like_factorys(central=True, rnn="lstm", before_mlp=True, **changes):
    """Small, and with unusual values."""

    def network():
        layers = {"units": [7, 5], "activation": "elu", "initializer": {"name": "default"}}
        memory = {"name": rnn, "units": 6, "layers": 2, "before_mlp": before_mlp, "layer_norm": True}
        return {"name": "actor_critic", "mlp": layers} | ({"rnn": memory} if rnn else {})

    noise = {
        "mu_activation": "None",
        "sigma_activation": "None",
        "mu_init": {"name": "default"},
        "sigma_init": {"name": "const_initializer", "val": 0 if central else -0.4},
        "fixed_sigma": not central,
    }
    optimizer = {"normalize_input": True, "clip_value": True, "truncate_grads": True, "lr_schedule": "adaptive"}
    config = optimizer | {
        **{"name": "test", "env_name": "rlgpu", "horizon_length": 8, "seq_length": 4, "minibatch_size": 16},
        **{"mini_epochs": 3, "max_epochs": 4, "learning_rate": "3e-3", "kl_threshold": 0.0007, "grad_norm": 0.7},
        **{"gamma": 0.9, "tau": 0.8, "e_clip": 0.05, "critic_coef": 3, "entropy_coef": 0.02, "bounds_loss_coef": 0.4},
        **{"normalize_value": True, "normalize_advantage": True, "reward_shaper": {"scale_value": 6.0}},
        "schedule_type": "standard",
    }
    if central:
        own = {"minibatch_size": 24, "mini_epochs": 2, "learning_rate": 7e-3}
        config["central_value_config"] = optimizer | own | {"network": network() | {"central_value": True}}
    return {
        "params": {
            "seed": 3,
            "algo": {"name": "a2c_continuous"},
            "model": {"name": "continuous_a2c_logstd"},
            "env": {"clip_actions": 1.0, "clip_observations": 2.5},
            "network": network() | {"separate": False, "space": {"continuous": noise}},
            "config": config | changes,
        }
    }


class Replay:
    """Hands rl_games the steps of our batch, clipped as Isaac Lab's wrapper does."""

    def __init__(self, batch, limit):
        self.steps, self.t = batch["steps"], 0
        self.obs = torch.cat([self.steps["obs"], batch["last_obs"].unsqueeze(1)], 1).apply(
            lambda x: x.clamp(-limit, limit)
        )

    def get_env_info(self):
        spaces = {"observation_space": 3, "state_space": 5, "action_space": 2}
        return {name: Box(-1, 1, (width,)) for name, width in spaces.items()}

    def reset(self):
        return {"obs": self.obs["policy"][:, self.t].clone(), "states": self.obs["critic"][:, self.t].clone()}

    def step(self, action):
        self.t += 1
        return self.reset(), self.steps["reward"][:, self.t - 1].clone(), self.steps["terminated"][:, self.t - 1], {}

    def set_train_info(self, *arguments):
        pass


def pairs_of(policy, agent):
    """(ours, theirs) for each trained tensor."""

    def trunk(ours, theirs):
        layers = [x for part in (ours.stem or (), ours.mlp[:-1]) for x in part]
        yield from zip(
            (p for x in layers if type(x) is torch.nn.Linear for p in x.parameters()), theirs.actor_mlp.parameters()
        )
        if ours.rnn is not None:
            yield from zip(ours.rnn.parameters(), theirs.rnn.parameters())
        if ours.recurrent and ours.config.rnn_layer_norm:
            yield from zip(ours.mlp[0].parameters(), theirs.layer_norm.parameters())

    theirs, last = agent.model.a2c_network, policy.actor.mlp[-1]
    yield from trunk(policy.actor, theirs)
    yield from zip((x[:2] for x in last.parameters()), theirs.mu.parameters())
    if theirs.fixed_sigma:
        yield policy.actor.distribution.std_param, theirs.sigma
    else:
        yield from zip((x[2:] for x in last.parameters()), theirs.sigma.parameters())
    yield from zip((policy.auxiliary_critic or policy.critic).mlp[-1].parameters(), theirs.value.parameters())
    if agent.has_central_value:
        theirs = agent.central_value_net.model.a2c_network
        yield from trunk(policy.critic, theirs)
        yield from zip(policy.critic.mlp[-1].parameters(), theirs.value.parameters())


@torch.no_grad()
def _make_unusual(policy):
    policy.actor.mlp[-1].weight[2:].normal_(0, 0.05)
    policy.actor.mlp[-1].bias[0] = 1.3  # beyond the soft bound
    for network in (policy.actor, policy.critic):
        network.normalizer.mean.uniform_(-0.5, 0.5)
        network.normalizer.var.uniform_(0.05, 0.5)  # so that some inputs reach the clamp


@torch.no_grad()
def _copy(policy, agent):
    for ours, theirs in pairs_of(policy, agent):
        theirs.copy_(ours)
    models = [agent.model, *([agent.central_value_net.model] if agent.has_central_value else [])]
    for network, model in zip((policy.actor, policy.critic), models):
        model.running_mean_std.running_mean.copy_(network.normalizer.mean)
        model.running_mean_std.running_var.copy_(network.normalizer.var)
        model.running_mean_std.count.fill_(1e30)  # Theirs would move within the update, and ours move after it.


def assert_an_update_equals_rl_games(config, num_envs, folder, mode="eager", device="cpu", atol=2e-5):
    ends = torch.rand(300, num_envs, generator=torch.Generator().manual_seed(2)) < 0.12
    env = ScriptedEnv(ends, torch.zeros_like(ends), device)
    policy, collector, ppo = our_trainer(config, env, execution=mode)
    _make_unusual(policy)
    batch = collector.collect().clone()
    limit = config["params"]["env"].get("clip_observations", torch.inf)
    agent = build_agent(copy.deepcopy(config), Replay(batch, limit), num_envs, device, folder)
    _copy(policy, agent)
    agent.update_epoch()
    _, _, _, _, surrogates, values, bounds, entropies, *_ = agent.train_epoch()

    steps = batch["steps"]
    steps["action"] = agent.experience_buffer.tensor_dict["actions"].transpose(0, 1).contiguous()
    before = [ours.clone() for ours, _ in pairs_of(policy, agent)]
    steps["log_prob"] = policy.actor.distribution.log_prob(steps["action_params"], steps["action"]).detach()
    for learner in (ppo, *ppo._driven_learners()):  # rl_games does not shuffle.
        ids = learner._minibatches.ids
        learner._minibatches.shuffle = lambda _, ids=ids: ids.copy_(torch.arange(ids.numel()).view_as(ids))
    stats = ppo.update(batch)

    theirs = {"surrogate_loss": surrogates, "value_loss": values, "bounds_loss": bounds, "entropy": entropies}
    for name, history in theirs.items():
        torch.testing.assert_close(stats[name], float(torch.stack(history).mean().detach()), atol=atol, rtol=1e-4)
    assert stats["bounds_loss"] > 0 and stats["first_ratio_error"] < 1e-4
    torch.testing.assert_close(stats["learning_rate"], agent.last_lr)
    for old, (ours, theirs) in zip(before, pairs_of(policy, agent)):
        # Adam magnifies the rounding of a gradient that is next to zero, so single weights may differ.
        assert (ours - theirs).norm() < 0.01 * (ours - old).norm()
    return stats
