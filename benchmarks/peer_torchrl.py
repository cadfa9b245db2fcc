"""TorchRL's PPO, tuned: native autoreset, no trajectory ids, one reused batch, compact observations, shifted GAE."""

import torch
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, InitTracker, TransformedEnv
from torchrl.modules import MLP, GRUModule, IndependentNormal, LSTMModule, set_recurrent_mode
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE


class _Env(EnvBase):
    def __init__(self, env):
        n, device = env.num_envs, env.device
        super().__init__(device=device, batch_size=[n])
        self.__dict__["source"] = env
        self.observation_spec = Composite(observation=Unbounded((n, env.w.obs), device=device), shape=(n,))
        self.action_spec = Unbounded((n, env.w.act), device=device)
        self.reward_spec = Unbounded((n, 1), device=device)
        flags = {
            name: Categorical(2, (n, 1), dtype=torch.bool, device=device)
            for name in ("done", "terminated", "truncated")
        }
        self.full_done_spec = Composite(flags, shape=(n,))

    def _reset(self, tensordict, **kwargs):
        return TensorDict({"observation": self.source.reset()[0]["policy"]}, self.batch_size, self.device)

    def _step(self, tensordict):
        obs, reward, terminated, truncated, _ = self.source.step(tensordict["action"])
        columns = {"reward": reward, "terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        return TensorDict({"observation": obs["policy"]} | {k: v[:, None] for k, v in columns.items()}, self.batch_size)

    def _set_seed(self, seed):
        pass


class _WithScale(nn.Module):
    def __init__(self, mlp, size):
        super().__init__()
        self.mlp, self.std = mlp, nn.Parameter(torch.ones(size))

    def forward(self, x):
        mean = self.mlp(x)
        return mean, self.std.expand_as(mean)


class TorchRLTrainer:
    def __init__(self, env, steps, hidden_dims, rnn=None, rnn_hidden_dim=0):
        w, device = env.w, env.device
        wrapped, self.recurrent, networks = _Env(env), rnn is not None, {}
        if rnn:
            wrapped = TransformedEnv(wrapped, InitTracker())
        for role, outputs, out_keys in (("actor", w.act, ["loc", "scale"]), ("critic", 1, ["state_value"])):
            head = MLP(rnn_hidden_dim or w.obs, outputs, num_cells=list(hidden_dims), activation_class=nn.ELU)
            head, networks[role], features = _WithScale(head, outputs) if role == "actor" else head, [], "observation"
            if rnn:
                states, features = [f"{role}_{name}" for name in ("hc" if rnn == "lstm" else "h")], f"{role}_features"
                keys = {"in_keys": ["observation", *states], "out_keys": [features, *(("next", s) for s in states)]}
                kind = LSTMModule if rnn == "lstm" else GRUModule
                networks[role].append(kind(w.obs, rnn_hidden_dim, device=device, **keys))
                if role == "actor":  # The critic starts each rollout from zeros, which is cheaper than exact.
                    wrapped.append_transform(networks[role][0].make_tensordict_primer())
            networks[role].append(TensorDictModule(head, [features], out_keys))
        sampler = ProbabilisticTensorDictModule(
            ["loc", "scale"], ["action"], distribution_class=IndependentNormal, return_log_prob=True
        )
        self.actor = ProbabilisticTensorDictSequential(*networks["actor"], sampler).to(device)
        self.critic = TensorDictSequential(*networks["critic"]).to(device)
        wrapped._torchrl_native_autoreset = True  # as its Isaac Lab wrapper does with native_autoreset=True
        tuned = {"track_traj_ids": False, "return_same_td": True, "compact_obs": True}
        self.rollouts = iter(Collector(wrapped, self.actor, frames_per_batch=w.envs * steps, total_frames=-1, **tuned))
        self.gae = GAE(
            gamma=0.99,
            lmbda=0.95,
            value_network=self.critic,
            shifted=True,
            average_gae=True,
            deactivate_vmap=True,
            device=device,
        )
        self.loss = ClipPPOLoss(
            self.actor, self.critic, entropy_coeff=0.01, loss_critic_type="l2", clip_value=True, functional=False
        )
        self.optimizer = torch.optim.Adam(self.loss.parameters(), 1e-3, fused=device.type == "cuda")

    def collect(self):
        self.collected = next(self.rollouts)
        with torch.no_grad(), set_recurrent_mode(True):
            self.batch = self.gae(self.collected.copy())

    def update(self):
        units = self.batch if self.recurrent else self.batch.reshape(-1)
        order = torch.randperm(len(units), device=units.device).chunk(4)
        for _ in range(5):
            for ids in order:
                with set_recurrent_mode(True):
                    losses = self.loss(units[ids])
                self.optimizer.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
                for network in (self.actor, self.critic):
                    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                self.optimizer.step()

    def batch_bytes(self):
        return self.collected.bytes()
