"""TorchRL's own LSTMModule and ClipPPOLoss, on our collector: python scripts/torchrl_ppo.py [iterations]."""

import itertools
import sys

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MLP, IndependentNormal, LSTMModule, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

import isaac_collect as ic

torch.manual_seed(0)
env = ic.make("cartpole", num_envs=256, hide_velocity=True)
lstm = LSTMModule(input_size=2, hidden_size=32, in_key="policy", out_key="features")
head = TensorDictModule(
    nn.Sequential(MLP(32, 2, num_cells=[32]), NormalParamExtractor()), ["features"], ["loc", "scale"]
)
actor = ProbabilisticActor(
    TensorDictSequential(lstm, head),
    in_keys=["loc", "scale"],
    distribution_class=IndependentNormal,
    return_log_prob=True,
)
critic = TensorDictSequential(lstm, TensorDictModule(MLP(32, 1, num_cells=[32]), ["features"], ["state_value"]))

collector = ic.Collector(env, actor, num_steps=32, final_obs="all", stagger=True)
loss = ClipPPOLoss(actor, critic, entropy_bonus=False, normalize_advantage=True, functional=False)
parameters = list(nn.ModuleList([actor, critic]).parameters())
optimizer = torch.optim.Adam(parameters, lr=3e-3)


@torch.no_grad()
def add_advantages(batch, data):
    """Each step has its own hidden state, so the critic values all of them, and what follows them, at once."""
    steps = batch["steps"]
    steps["value"], steps["next_value"] = (critic(x.clone())["state_value"][..., 0] for x in (data, data["next"]))
    advantage, target = ic.shifted_gae(batch, gamma=0.97, lam=0.95, reward_scale=0.1)
    data.update({"advantage": advantage[..., None], "value_target": target[..., None]})


for iteration, batch in enumerate(itertools.islice(collector, int(sys.argv[1]) if sys.argv[1:] else 60), start=1):
    data = ic.to_torchrl(batch)
    add_advantages(batch, data)
    for _ in range(4):
        for envs in torch.randperm(env.num_envs).chunk(4):  # A minibatch holds whole sequences.
            terms = loss(data[envs])
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"]).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
    episodes = collector.episodes()
    returns = episodes["episode_return"][~episodes["cut_short"]]
    print(f"iteration {iteration:3d}   return {returns.mean():7.2f}   policy version {batch['policy_version'][0]}")
