"""`symmetry_cfg`: PPO learns from mirrored copies of its samples, or to act alike on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from isaac_collect.algorithms.ppo.config import PPOConfig
from isaac_collect.algorithms.ppo.losses import probability_ratio, surrogate_loss, value_loss
from isaac_collect.algorithms.symmetry import Mirror, MirrorLoss, SymmetryConfig
from isaac_collect.batch import source_of
from isaac_collect.learn.extension import Entries, Extension
from isaac_collect.learn.minibatches import Minibatch, Minibatches
from isaac_collect.learn.update import Statistics
from isaac_collect.policy.actor_critic import ROLES, Policy, inputs_of
from isaac_collect.policy.network import Network
from isaac_collect.policy.unroll import RecurrentReplayer, Unroller
from isaac_collect.utils.tensors import Leaves, below, copy_into, flatten, snapshot


class MirroredBatch(NamedTuple):
    """The mirrored copies of a minibatch, each [copies, B, ...]."""

    action: Tensor
    outputs: dict[str, Tensor]  # by role


class Symmetry(Extension):
    """Runs the networks on the mirrored copies of each minibatch, for data augmentation and the mirror loss.

    For an RNN, each copy is a trajectory of its own. Its hidden state is neither the original's nor zero, so it is
    carried between rollouts.

    networks: those that PPO's loss runs, by role.
    critic_roles: those of them that have a value loss.
    """

    _not_captured = ("_mirror", "_minibatches", "_unroller")

    def __init__(
        self,
        ppo_config: PPOConfig,
        policy: Policy,
        networks: dict[str, Network],
        critic_roles: list[str],
        fake_batch: TensorDict,
        minibatches: Minibatches,
        unroller: Unroller,
    ) -> None:
        self._unroller = unroller
        self._ppo_config = ppo_config
        self._policy = policy
        self._critic_roles = critic_roles
        self._by_group = bool(policy.spec.reward_groups)
        config = SymmetryConfig.from_settings(ppo_config.symmetry_cfg)
        steps = fake_batch["steps"]
        env = source_of(fake_batch).env if config.env is None else config.env
        self._mirror = mirror = Mirror(config.data_augmentation_func, env, steps, list(inputs_of(policy)))
        self._augments = config.use_data_augmentation
        self._distribution = policy.actor.distribution
        self._mirror_loss = MirrorLoss(config, mirror)
        self._networks = networks if self._augments else {"actor": policy.actor}
        self._minibatches = minibatches
        obs = flatten(steps["obs"])
        copies = mirror.copies
        self._obs = {key: obs[key].new_zeros(copies, *obs[key].shape) for key in inputs_of(policy)}
        self._action = steps["action"].new_zeros(copies, *steps["action"].shape)
        recurrent = {role: n for role, n in self._networks.items() if n.recurrent and role in ROLES}
        self._replayers = {role: RecurrentReplayer(n, copies * len(steps)) for role, n in recurrent.items()}
        sequences = copies * steps.numel() // minibatches.length
        # The hidden state at the start of each sequence of each copy.
        self._first_memory = snapshot(flatten({role: n.fresh_memory(sequences) for role, n in recurrent.items()}))

    def _carried_memory(self) -> Leaves:
        return flatten({role: replayer.memory for role, replayer in self._replayers.items()})

    def before_update(self, batch: TensorDict) -> None:
        """Mirrors the rollout outside the graphs, since users' functions build tensors and index with lists."""
        obs, action = self._mirror(batch["steps"])
        copy_into(self._obs, self._networks["actor"].screened(obs))
        self._action.copy_(action)

    def prepare(self, batch: TensorDict, entries: Entries) -> Entries:
        """Replays the copies' memory before the first gradient step, so that it comes from the weights that acted."""
        is_init = batch["steps", "is_init"]
        for role, replayer in self._replayers.items():
            obs = {key: x.flatten(0, 1) for key, x in self._obs.items()}
            starts = is_init.repeat(len(self._action), 1)
            copy_into(
                below(self._first_memory, role), replayer.sequence_start_memory(obs, starts, self._minibatches.length)
            )
        return entries

    def outputs(self, minibatch: Minibatch) -> dict[str, Any]:
        copies = len(self._action)
        ids = minibatch.ids

        def take(x: Tensor) -> Tensor:
            """Picks the minibatch's sequences, or single steps, from [copies, N, T, ...]."""
            unit = (self._minibatches.length,) if minibatch.recurrent else ()
            return x.view(copies, -1, *unit, *x.shape[3:]).index_select(1, ids)

        obs = {key: take(x).flatten(0, 1) for key, x in self._obs.items()}
        memory = {
            key: x.unflatten(0, (copies, -1)).index_select(1, ids).flatten(0, 1)
            for key, x in self._first_memory.items()
        }
        unrolled = self._unroller(self._networks, obs, memory, torch.cat([minibatch.is_init] * copies))
        outputs = {role: result.output.unflatten(0, (copies, -1)) for role, result in unrolled.items()}
        return {"mirrored": MirroredBatch(take(self._action), outputs)}

    def revise_terms(self, minibatch: Minibatch, outputs: dict[str, Any], terms: Statistics) -> Statistics:
        """Averages each term over a sample and its mirrored copies, if data augmentation is on."""
        if not self._augments:
            return terms
        mirrored = self._mirrored_terms(minibatch, outputs["mirrored"])
        return terms | {name: torch.cat([terms[name][None], x]).mean(0) for name, x in mirrored.items()}

    def _mirrored_terms(self, minibatch: Minibatch, mirrored: MirroredBatch) -> Statistics:
        """Returns PPO's surrogate and value losses on the copies, each [copies, B, ...]."""
        config = self._ppo_config
        log_prob = self._policy.actor.distribution.log_prob(mirrored.outputs["actor"], mirrored.action)
        ratio = probability_ratio(log_prob, minibatch)
        terms = {"surrogate_loss": surrogate_loss(ratio, minibatch.advantage, config)}
        errors = [
            value_loss(mirrored.outputs[role], minibatch, self._policy.critic, config, self._by_group)
            for role in self._critic_roles
        ]
        if errors:
            terms["value_loss"] = sum(errors[1:], errors[0])
        return terms

    def add_loss(self, minibatch: Minibatch, outputs: dict[str, Any], loss: Tensor) -> tuple[Tensor, Statistics]:
        actions = self._distribution.mode(outputs["actor"])
        mirrored_actions = self._distribution.mode(outputs["mirrored"].outputs["actor"])
        mirror_loss, statistics = self._mirror_loss(actions, mirrored_actions, minibatch.weight)
        return loss + mirror_loss, statistics

    def state_dict(self) -> dict[str, Any]:
        return {"memory": snapshot(self._carried_memory())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for role, replayer in self._replayers.items():
            replayer.load_state_dict(below(state.get("memory", {}), role))
