"""What a user would write, outside the package and with public names only."""

import torch
from torch import nn

import isaac_collect as ic


class Reinforce(ic.Learner):
    """Policy gradients on discounted returns, with a running baseline in place of a critic."""

    def __init__(self, policy, fake_batch, discount=0.9, **settings):
        super().__init__(policy, fake_batch, **{"num_learning_epochs": 1, "num_mini_batches": 2} | settings)
        self.discount, self.baseline = discount, torch.zeros((), device=policy.version.device)

    def prepare(self, batch):
        steps, tail, returns = batch["steps"], 0.0, []
        for t in reversed(range(steps.shape[1])):
            goes_on = ~(steps["terminated"][:, t] | steps["truncated"][:, t])
            tail = steps["reward"][:, t] + self.discount * goes_on * tail
            returns.insert(0, tail)
        returns = torch.stack(returns, 1)
        self.baseline.lerp_(returns.mean(), 0.3)
        return {"advantage": returns - self.baseline, "baseline": self.baseline}

    def loss(self, minibatch):
        params = self.unroll(minibatch)["actor"].output
        log_prob = self.policy.actor.distribution.log_prob(params, minibatch.action)
        return -minibatch.mean(minibatch.advantage * log_prob), {"log_prob": minibatch.mean(log_prob)}

    def state_dict(self):
        return super().state_dict() | {"baseline": self.baseline.clone()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.baseline.copy_(state["baseline"])


class CautiousPPO(ic.PPO):
    def __init__(self, policy, fake_batch, penalty=0.0, **settings):
        super().__init__(policy, fake_batch, **settings)
        self.penalty = penalty

    def loss(self, minibatch):
        loss, statistics = super().loss(minibatch)
        effort = minibatch.mean(self.unroll(minibatch)["actor"].output.square().sum(-1))
        return loss + self.penalty * effort, statistics | {"effort": effort}


class Surprise(ic.Learner):
    """Rewards the error of a model that predicts the reward."""

    def __init__(self, policy, fake_batch, scale=1.0, **settings):
        super().__init__(policy, fake_batch, model=nn.Linear(4, 1), **settings)
        self.scale = scale

    def reward(self, batch):
        return self.scale * self.model(batch["steps", "obs", "policy"]).squeeze(-1).abs()

    def loss(self, minibatch):
        error = minibatch.mean(self.model(minibatch.obs["policy"]).squeeze(-1).square())
        return error, {"error": error, "reward": minibatch.mean(minibatch.reward)}


class Plain:
    """A learner that derives from nothing."""

    def __init__(self, policy, fake_batch, execution, compile, seed, start=0, unsaveable=False):
        self.count, self.unsaveable = start, unsaveable

    def update(self, batch):
        self.count += 1
        return {"count": self.count}

    def state_dict(self):
        return {"count": self if self.unsaveable else self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Encoder(nn.Module):
    def __init__(self, shapes, width=5):
        super().__init__()
        self.layer = nn.Linear(shapes["policy"][0], width)

    def forward(self, obs):
        code = self.layer(obs["policy"]).tanh()
        return code, {"code": code}


def two_terms(policy, minibatch):
    return {"code": minibatch["extras", "actor", "code"].square().mean(), "size": minibatch["new_action"].abs().mean()}


def no_reward(batch):
    batch["steps", "reward"].zero_()
    return batch
