"""TorchRL's less tidy habits, key by key against its own collector."""

import pytest
import torch
from support import MODES, device_of
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

import isaac_collect as ic

pytest.importorskip("torchrl")
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, InitTracker, Transform, TransformedEnv
from torchrl.modules import GRUModule, OrnsteinUhlenbeckProcessModule

N, T = 3, 11


class Counting(EnvBase):
    """Env i ends after 3 + i steps, the first by a time-out. With `hides_its_end`, the last observation is NaN."""

    def __init__(self, hides_its_end=False):
        super().__init__(batch_size=[N])
        self.observation_spec = Composite(policy=Unbounded((N, 1)), shape=[N])
        self.action_spec, self.reward_spec = Unbounded((N, 1)), Unbounded((N, 1))
        flags = {name: Categorical(2, (N, 1), dtype=torch.bool) for name in ("done", "terminated", "truncated")}
        self.done_spec = Composite(flags, shape=[N])
        self.hides_its_end = hides_its_end

    def _reset(self, data, **options):
        return TensorDict(policy=torch.zeros(N, 1), batch_size=[N])

    def _step(self, data):
        age, envs = data["policy"] + 1, torch.arange(N)[:, None]
        done = age >= 3 + envs
        flags = {"done": done, "terminated": done & (envs > 0), "truncated": done & (envs == 0)}
        return TensorDict(
            policy=age.masked_fill(done & self.hides_its_end, torch.nan), reward=data["action"], **flags, batch_size=[N]
        )

    def _set_seed(self, seed):
        pass


class PaysForFeatures(Transform):
    def _step(self, before, after):
        return after.set("reward", after["reward"] + before.get("x", torch.zeros(N, 1)).sum(-1, keepdim=True))


def features():
    return TensorDictModule(nn.Linear(1, 2), ["policy"], ["x"])


def head():
    return TensorDictModule(nn.Linear(2, 1), ["x"], ["action"])


def smooths(data):
    """A plain function, which reads its own last output without saying so."""
    data["x"] = data["policy"] + 0.5 * data.get("x", torch.zeros(N, 1)) * ~data["is_init"]
    return data.set("action", data["x"].tanh())


POLICIES = {
    "noise": lambda env: TensorDictSequential(
        features(), head(), OrnsteinUhlenbeckProcessModule(env.action_spec, safe=False)
    ),
    "gru": lambda env: TensorDictSequential(GRUModule(1, 2, in_key="policy", out_key="x"), head()),
    "compiled": lambda env: torch.compile(TensorDictSequential(features(), head()), backend="eager"),
    "function": lambda env: smooths,
}


@pytest.mark.parametrize("name", POLICIES)
def test_each_key_is_as_under_torchrls_collector(name):
    def build():
        env = TransformedEnv(Counting(), InitTracker()).append_transform(PaysForFeatures())
        torch.manual_seed(0)
        policy = POLICIES[name](env)
        if name == "gru":
            env.append_transform(policy[0].make_tensordict_primer())
        return env, policy

    theirs = Collector(*build(), frames_per_batch=N * T, trust_policy=True)
    torch.manual_seed(1)
    expected = next(iter(theirs))
    ours = ic.Collector(*build(), num_steps=T, final_obs="all")
    torch.manual_seed(1)
    found = ic.to_torchrl(ours.collect())
    keys = [key for key in expected.keys(True, True) if "collector" not in key]
    assert {"x", "action", ("next", "reward")} <= set(keys)
    for key in keys:
        torch.testing.assert_close(found[key], expected[key], msg=str(key))


def test_an_unknown_last_observation_keeps_a_termination_and_leaves_out_a_time_out(recwarn):
    steps = ic.Collector(Counting(hides_its_end=True), nn.Linear(1, 1), T, final_obs="all").collect()["steps"]
    assert steps["terminated"].sum() == 4 and steps["truncated"].sum() == 3
    assert torch.equal(steps["valid"], ~steps["truncated"]) and not [x for x in recwarn if "NaN" in str(x.message)]


class Remembers(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.weight = kind, nn.Parameter(torch.tensor(0.5))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, obs, last=None):
        x = obs[:, :1] + (0 if last is None else self.weight * last)
        if self.kind == "rare chance":
            x = x + (torch.rand_like(x) < 0.02)
        if self.kind == "own state":
            x = x + self.calls.add_(0.01)
        return x, x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["plain", "rare chance", "own state"])
def test_memory_is_stored_only_if_no_later_pass_could_reproduce_it(kind, mode):
    policy = TensorDictModule(Remembers(kind).to(device_of(mode)), ["policy", "last"], ["action", ("next", "last")])
    collector = ic.Collector(ic.make("cartpole", 9, device_of(mode), max_episode_length=7), policy, 20, execution=mode)
    batch = collector.collect().clone()
    policy.module.weight.data.add_(1)
    data = ic.to_torchrl(batch)
    assert ("next_memory" in batch["steps"]) == (kind != "plain")
    torch.testing.assert_close(data["next", "last"], data["action"])
    torch.testing.assert_close(data["last"][:, 1:], data["action"][:, :-1] * ~data["is_init"][:, 1:])


@pytest.mark.parametrize("declares_it", [True, False])
def test_a_carried_action_that_has_no_effect_yet_is_still_carried(declares_it):
    weight = torch.zeros(())

    def add(obs, last=None):
        return 0.1 + weight * (0 * obs[:, :1] if last is None else last)

    def undeclared(data):
        return data.set("action", add(data["policy"], data.get("action", None)))

    policy = TensorDictModule(add, ["policy", "action"], ["action"]) if declares_it else undeclared
    collector = ic.Collector(ic.make("cartpole", 2), policy, 3)
    weight += 1
    assert collector.collect()["steps", "action"][0, :, 0].tolist() == pytest.approx([0.1, 0.2, 0.3])
