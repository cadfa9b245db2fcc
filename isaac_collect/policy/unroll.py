"""Runs networks over stored observations, with gradients. Every learner gets its outputs here.

`compile=true` leaves the recurrent scan out, so that compile time does not grow with the rollout. A user's whole
network is compiled only for acting.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isaac_collect.graphs.executor import compiled
from isaac_collect.policy.network import Network, StockNetwork
from isaac_collect.policy.rnn.recurrent import Recurrent, unroll_together
from isaac_collect.policy.rnn.scan import Loop, StepwiseLoop
from isaac_collect.policy.user_modules import Extras
from isaac_collect.utils.devices import rows_per_pass
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Leaves, below, copy_into, dotted, flatten, snapshot


class Unrolled(NamedTuple):
    """What one network gives over a batch of sequences."""

    output: Tensor  # [B, T, width]: the distribution's parameters, or the value
    extras: Extras  # what the user's modules hand to the loss
    memory: Leaves  # after the last step, if it was asked for


def _trunk_owners(networks: Mapping[str, Network]) -> dict[str, str]:
    """Maps the name of each network that shares another one's trunk to the name of that owner."""
    owners = {}
    for name, network in networks.items():
        for other_name, other in networks.items():
            if isinstance(network, StockNetwork) and network.trunk_owner is other:
                owners[name] = other_name
    return owners


def recurrent_cores(networks: Mapping[str, Network]) -> dict[str, Recurrent]:
    """Returns the built-in recurrent layers by network name. Shared ones appear once, under their owner."""
    owners = _trunk_owners(networks)
    return {
        name: network.rnn
        for name, network in networks.items()
        if name not in owners and isinstance(network, StockNetwork) and network.rnn is not None
    }


class Unroller:
    """Runs networks over sequences. It encodes all steps at once, scans the RNNs side by side, and decodes at once."""

    def __init__(self, loop: Loop, compile: bool) -> None:
        self.loop = loop
        self._encode = compiled(_encode, compile)
        self._decode = compiled(_decode, compile)

    def __call__(
        self, networks: Mapping[str, Network], obs: Any, memory: Any, is_init: Tensor, last_memory: bool = False
    ) -> dict[str, Unrolled]:
        """Returns each network's results, for the arguments of `unroll`. The last memory is optional, to save work."""
        obs = flatten(obs)
        memory = flatten(memory)
        cores = recurrent_cores(networks)
        owners = _trunk_owners(networks)
        stock = {name: network for name, network in networks.items() if isinstance(network, StockNetwork)}
        has_time = is_init.dim() == 2
        if has_time:  # Inside, time comes first, so that each step is contiguous.
            obs = {key: x.transpose(0, 1) for key, x in obs.items()}
            is_init = is_init.T.contiguous()
        for name, network in networks.items():
            if network.recurrent and name not in owners and not (has_time and below(memory, name)):
                raise UsageError(f"The {name} is recurrent. Give sequences [B, T], and its memory under {name!r}.")

        trunks = {name: network for name, network in stock.items() if name not in owners}
        # Each trunk's observations and extra memory after `before_layers`, which is where a state estimator runs.
        fronts = {name: network.before_layers(obs, below(memory, name), is_init) for name, network in trunks.items()}
        features, extras = self._encode(trunks, {name: front_obs for name, (front_obs, _) in fronts.items()})
        last: dict[str, Leaves] = {}
        if cores:
            inputs = [features[name] for name in cores]
            first = [below(memory, name) for name in cores]
            outputs, memories = unroll_together(list(cores.values()), inputs, first, is_init, self.loop, last_memory)
            features = features | dict(zip(cores, outputs))
            last = dict(zip(cores, memories))
        decoded = self._decode(stock, features, owners)

        results = {}
        for name, network in networks.items():
            if name in stock:
                trunk = owners.get(name, name)
                output, head_extras = decoded[name]
                _, front_memory = fronts[trunk]
                result = Unrolled(output, extras[trunk] | head_extras, last.get(trunk, {}) | front_memory)
            else:
                result = _step_by_step(network, obs, below(memory, name), is_init)
            if has_time:
                result = _envs_first(result)
            results[name] = result
        return results


def unroll(networks: Mapping[str, Network], obs: Any, memory: Any, is_init: Tensor) -> dict[str, Unrolled]:
    """Run named networks over raw observations [B, T, ...], with gradients.

    `memory[name]` is a network's hidden state before the first step, [B, ...]. It is cleared wherever `is_init` [B, T]
    is set. Each result has `output`, `extras` and the last `memory`. For an MLP, [B, ...] and [B] will do.
    """
    leaves = flatten(memory)
    for name, network in networks.items():
        if not below(leaves, name):
            continue
        for key, fresh in network.fresh_memory(1).items():
            x = leaves.get((name, *key))
            shape = (len(is_init), *fresh.shape[1:])
            if x is None or x.shape != shape:
                raise UsageError(
                    f"The {name}'s memory {dotted(key)!r} must be {list(shape)}, for the "
                    'first step alone. In an extra loss, pass minibatch["memory"][:, 0].'
                )
    return Unroller(StepwiseLoop(), compile=False)(networks, obs, memory, is_init, last_memory=True)


def _encode(networks: dict[str, StockNetwork], obs: dict[str, Leaves]) -> tuple[dict[str, Tensor], dict[str, Extras]]:
    """Returns each network's features, and its encoder's extra outputs."""
    encoded = {name: network.encode(obs[name]) for name, network in networks.items()}
    return {name: x for name, (x, _) in encoded.items()}, {name: extras for name, (_, extras) in encoded.items()}


def _decode(
    networks: dict[str, Any], features: dict[str, Tensor], owners: dict[str, str]
) -> dict[str, tuple[Tensor, Extras]]:
    """Returns each network's output, and its head's extra outputs. A shared trunk runs once."""
    decoded: dict[str, tuple[Tensor, Extras]] = {}
    for critic, actor in owners.items():
        params, value = networks[critic].decode_with_owner(features[actor])
        decoded[actor] = (params, {})
        decoded[critic] = (value, {})
    decoded |= {name: network.decode(features[name]) for name, network in networks.items() if name not in decoded}
    return {name: (networks[name].in_reward_units(x.float(), False), extras) for name, (x, extras) in decoded.items()}


def _step_by_step(network: Network, obs: Leaves, memory: Leaves, is_init: Tensor) -> Unrolled:
    """Unrolls any network but a `StockNetwork`, over [T, B, ...]. One without memory takes all steps in one call."""
    if not network.recurrent:
        rows = {key: obs[key].flatten(0, is_init.dim() - 1) for key in network.inputs}
        output, _, extras = network.run(rows, {})
        extras = {name: x.unflatten(0, is_init.shape) for name, x in extras.items()}
        return Unrolled(network.in_reward_units(output.float(), False).unflatten(0, is_init.shape), extras, {})
    outputs = []
    all_extras = []
    for t in range(len(is_init)):
        step_obs = {key: obs[key][t] for key in network.inputs}
        output, memory, extras = network.run(step_obs, network.clear(memory, is_init[t]))
        outputs.append(output)
        all_extras.append(extras)
    extras = {name: torch.stack([step[name] for step in all_extras]) for name in extras}
    return Unrolled(network.in_reward_units(torch.stack(outputs).float(), False), extras, memory)


def _envs_first(result: Unrolled) -> Unrolled:
    extras = {name: x.transpose(0, 1) for name, x in result.extras.items()}
    return Unrolled(result.output.transpose(0, 1), extras, result.memory)


def env_chunks(network: Network, shape: Sequence[int], device: torch.device) -> list[slice]:
    """Splits a rollout of `shape` [N, T] into groups of envs whose steps can go through the network at once."""
    envs, steps = shape
    size = rows_per_pass(device, network.input_size * steps, envs * steps * network.image_bytes)
    return [slice(start, start + size) for start in range(0, envs, size)]


class RecurrentReplayer:
    """Runs a network, such as a teacher, over one stored rollout after another, and carries its memory between them."""

    def __init__(self, network: Network, num_envs: int) -> None:
        self.network = network
        self.memory = snapshot(network.fresh_memory(num_envs))

    @torch.no_grad()
    def __call__(self, obs: Any, is_init: Tensor) -> Tensor:
        """Returns the outputs [N, T, width] for the next rollout."""
        network = self.network
        obs = flatten(obs)
        outputs = []
        for envs in env_chunks(network, is_init.shape, is_init.device):
            memory = {key: x[envs] for key, x in self.memory.items()}
            inputs = network.screened({key: obs[key][envs] for key in network.inputs})
            result = unroll({"network": network}, inputs, {"network": memory}, is_init[envs])["network"]
            copy_into(memory, result.memory)
            outputs.append(result.output)
        return torch.cat(outputs)

    def sequence_start_memory(self, obs: Leaves, is_init: Tensor, length: int, run_to_end: bool = True) -> Leaves:
        """Runs the next rollout, and returns the memory before every `length` steps, [N * sequences, ...].

        Without `run_to_end` the last sequence is not run, so `self.memory` is not ready for the next rollout.
        """
        starts = []
        num_steps = is_init.shape[1]
        for start in range(0, num_steps, length):
            starts.append(snapshot(self.memory))
            if run_to_end or start + length < num_steps:
                steps = slice(start, start + length)
                self({key: obs[key][:, steps] for key in self.network.inputs}, is_init[:, steps])
        return {key: torch.stack([memory[key] for memory in starts], 1).flatten(0, 1) for key in self.memory}

    def state_dict(self) -> Leaves:
        return snapshot(self.memory)

    def load_state_dict(self, state: Leaves) -> None:
        """Loads the memory if it fits. With another env count every episode starts anew, so it is not needed."""
        for key, memory in self.memory.items():
            if key in state and state[key].shape == memory.shape:
                memory.copy_(state[key])
