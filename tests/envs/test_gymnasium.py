import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import NumpyToTorch
from support import MODES, SlowNetwork, device_of, slow_gae, small_policy

import isaac_collect as ic


class Counting(gym.Env):
    """Shows (start, time, length). Even episodes time out and odd ones terminate, after `length` steps."""

    observation_space = Dict(policy=Box(-99, 99, (3,), np.float64))
    action_space = Box(-0.5, 0.5, (1,))

    def __init__(self, length):
        self.length, self.episode = length, 0

    def observe(self):
        return {"policy": np.array([self.start, self.time, self.length], np.float64)}

    def reset(self, seed=None, options=None):
        self.time, self.start = 0, (options or {}).get("start", 0.0)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        ends = self.time == self.length
        self.episode += ends
        return self.observe(), float(self.time), ends and self.episode % 2 == 0, ends and self.episode % 2 == 1, {}


def counting(autoreset, **options):
    return SyncVectorEnv([lambda n=n: Counting(n) for n in (1, 2, 3, 7)], autoreset_mode=autoreset, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rnn", [None, "lstm"])
@pytest.mark.parametrize("autoreset", list(AutoresetMode))
def test_every_autoreset_mode_gives_the_advantages_of_the_real_episodes(mode, rnn, autoreset):
    env = ic.wrap(counting(autoreset, copy=False), device=device_of(mode))
    policy = small_policy(env, rnn)
    collector, critic = ic.Collector(env, policy, 9, execution=mode), SlowNetwork(policy.critic, "policy")
    for _ in range(3):
        batch = collector.collect()
        steps = batch["steps"].cpu()
        expected, time, length = steps.clone(), steps["obs", "policy"][..., 1], steps["obs", "policy"][..., 2]
        assert torch.equal(steps["valid"], time < length) and torch.equal(steps["is_init"], time == 0)
        assert steps["valid"].all() == (autoreset != AutoresetMode.NEXT_STEP)
        for n, t in steps["valid"].nonzero().tolist():
            values, state = [], None
            for k in range(int(time[n, t]) + 2):  # the whole episode so far, and the true successor
                value, state = critic({"policy": torch.tensor([[0, k, length[n, t]]])}, 0, state)
                values.append(float(value))
            expected["value"][n, t], expected["reward"][n, t] = values[-2], time[n, t] + 1
            expected["next_value"][n, t] = 0 if steps["terminated"][n, t] else values[-1]
        torch.testing.assert_close(
            ic.shifted_gae(batch, 0.9, 0.8)[0].cpu(), slow_gae(expected, 0.9, 0.8), atol=1e-5, rtol=0
        )
        records = collector.episodes().cpu()
        lengths = torch.tensor([1, 2, 3, 7])[records["env"]]
        assert torch.equal(records["episode_length"], lengths)
        assert torch.equal(records["episode_return"], lengths * (lengths + 1) / 2)
    assert collector.guard.dropped_steps == 0


@pytest.mark.parametrize("autoreset", list(AutoresetMode))
def test_reset_inputs_arrive_as_options(autoreset):
    env, dataset = counting(autoreset), ic.ResetDataset({"start": np.arange(10.0)})
    policy = small_policy(env)
    steps = ic.Collector(env, policy, 9, dataset).collect()["steps"]
    assert steps["valid"].all() and torch.equal(steps["obs", "policy"][..., 0].long(), steps["reset_row"])
    assert ic.evaluate(env, policy, dataset)["obs", "policy"][:, 0].tolist() == list(range(10))


class InTorch(NumpyToTorch):
    """Gymnasium's wrapper cannot convert `final_obs`, an array of objects. A torch env gives it for all rows."""

    def step(self, actions):
        obs, *results, info = self.env.step(actions.numpy())
        finals = [x or {"policy": np.zeros(3)} for x in info.get("final_obs", [None] * self.num_envs)]
        final = {"policy": torch.tensor(np.array([x["policy"] for x in finals]))}
        return {"policy": torch.tensor(obs["policy"])}, *map(torch.tensor, results), {"final_obs": final}


@pytest.mark.parametrize("autoreset", list(AutoresetMode))
def test_a_torch_vector_env_gives_what_its_numpy_form_gives(autoreset):
    envs = [counting(autoreset), InTorch(counting(autoreset))]
    plain, wrapped = (ic.Collector(env, small_policy(env), 6).collect() for env in envs)
    assert (plain == wrapped).all()


def test_a_vector_env_without_partial_resets_refuses_inputs():
    env = gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")
    assert not ic.Collector(env, small_policy(env), 60).collect()["steps", "valid"].all()
    with pytest.raises(ic.UsageError, match="vectorization_mode='sync'"):
        ic.Collector(env, small_policy(env), 4, {"low": 0.0})


def test_the_built_in_cartpole_has_gymnasiums_physics():
    task, theirs = ic.make("cartpole", 1, discrete=True).unwrapped, gym.make("CartPole-v1").unwrapped
    task.state["state"][0] = torch.from_numpy(theirs.reset(seed=0)[0])
    for action in [0, 1] * 5 + [1] * 30:
        _, _, ended, _, _ = theirs.step(action)
        assert task.step(torch.tensor([action]))[1] == ended
        np.testing.assert_allclose(task.state["state"][0], theirs.state, atol=1e-5)
        if ended:
            break
    assert ended
