import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KINDS, MODES, ScriptedEnv, SlowNetwork, Walk, assert_same, device_of, slow_gae, small_policy, starts

import isaac_collect as ic
from isaac_collect.envs.base import EnvLog

T = 11  # more than one block of the scan


def hard_flags(windows=3):
    """Envs: none; first step; last step; several; every step; with a termination; terminations only."""
    terminated, truncated = torch.zeros(2, windows * T, 7, dtype=torch.bool)
    truncated[::T, 1] = truncated[T - 1 :: T, 2] = truncated[2::3, 3] = truncated[:, 4] = truncated[3::4, 5] = True
    terminated[3::8, 5] = terminated[4::5, 6] = True
    return terminated, truncated


def check_against_reference(env, policy, collector, windows, final_obs="bootstrap"):
    actor, critic = SlowNetwork(policy.actor, "policy"), SlowNetwork(policy.critic, "critic")
    memory = [[None, None] for _ in range(env.num_envs)]
    for window in range(windows):
        batch = collector.collect()
        steps = batch["steps"]
        value, next_value, log_prob = torch.zeros(3, *steps.shape)
        for t in range(collector.num_steps):
            time = window * collector.num_steps + t
            obs = {group: x[:, t] for group, x in steps["obs"].items()}
            for n in range(env.num_envs):
                terminated, truncated = (bool(flag[time, n]) for flag in env.flags)
                assert steps["is_init"][n, t] == (
                    time == 0 or bool(env.flags[0][time - 1, n] | env.flags[1][time - 1, n])
                )
                mean, memory[n][0] = actor(obs, n, memory[n][0])
                log_prob[n, t] = torch.distributions.Normal(mean, 1.0).log_prob(steps["action"][n, t].cpu()).sum()
                value[n, t], memory[n][1] = critic(obs, n, memory[n][1])
                if truncated and not terminated and final_obs in ("off", "early"):
                    next_value[n, t] = value[n, t]
                elif not terminated:
                    next_value[n, t] = critic(env.history[time]["successor"], n, memory[n][1])[0]
                if terminated or truncated:
                    memory[n] = [None, None]
        expected = steps.clone().update({"value": value, "next_value": next_value, "log_prob": log_prob})
        for key in ("value", "next_value", "log_prob"):
            torch.testing.assert_close(steps[key], expected[key], atol=1e-5, rtol=0)
        advantage, target = ic.shifted_gae(batch, 0.9, 0.8)
        torch.testing.assert_close(advantage, slow_gae(expected, 0.9, 0.8), atol=1e-5, rtol=0)
        torch.testing.assert_close(target, advantage + steps["value"])
        assert torch.equal(steps["valid"], ~steps["truncated"]) if final_obs == "early" else steps["valid"].all()
        assert not (steps["terminated"] & steps["truncated"]).any()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rnn", KINDS)
@pytest.mark.parametrize("final_obs", ["bootstrap", "all", "off", "early"])
def test_values_and_advantages_match_a_slow_reference(mode, rnn, final_obs):
    env = ScriptedEnv(*hard_flags(), device_of(mode))
    policy = small_policy(env, rnn, rnn_num_layers=2, normalize_obs=True)
    collector = ic.Collector(env, policy, T, final_obs=final_obs, execution=mode)
    check_against_reference(env, policy, collector, 3, final_obs)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 5), st.integers(1, 18), st.floats(0, 1), st.sampled_from(KINDS), st.integers(0, 99))
def test_values_match_the_reference_for_any_pattern_of_resets(num_envs, num_steps, rate, rnn, seed):
    env = ScriptedEnv.random(num_envs, 2 * num_steps, rate, seed)
    policy = small_policy(env, rnn, seed)
    check_against_reference(env, policy, ic.Collector(env, policy, num_steps), 2)


def shorter_episodes(env, policy, steps, last_obs, gamma, lam):
    """Advantages, one env at a time, of episodes that end one step before their time-out. No `valid` flag is read."""
    critic, (envs, length) = SlowNetwork(policy.critic, "critic"), steps.shape
    advantage = torch.zeros(envs, length)
    for n in range(envs):
        values, memory = [], None
        for t in range(length):
            value, memory = critic(steps["obs"][:, t], n, memory)
            values.append(float(value))
            memory = None if env.flags[0][t, n] or env.flags[1][t, n] else memory
        values.append(float(critic(last_obs, n, memory)[0]))
        tail = 0.0
        for t in reversed(range(length)):
            reward = float(steps["reward"][n, t])
            if env.flags[0][t, n]:
                tail = reward - values[t]
            elif env.flags[1][t, n]:
                tail = 0.0  # Its observation is the final one of the step before.
            else:
                tail = reward + gamma * values[t + 1] - values[t] + gamma * lam * tail
            advantage[n, t] = tail
    return advantage


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rnn", KINDS)
@pytest.mark.parametrize("seed", [None, 1, 2])
def test_early_gives_the_exact_advantages_of_episodes_that_are_one_step_shorter(mode, rnn, seed, caplog):
    options = {"device": device_of(mode), "with_final": False}
    env = ScriptedEnv(*hard_flags(), **options) if seed is None else ScriptedEnv.random(rate=0.3, seed=seed, **options)
    policy = small_policy(env, rnn)
    collector = ic.Collector(env, policy, 2 * T, final_obs="early", execution=mode)
    batch = collector.collect()
    expected = shorter_episodes(env, policy, batch["steps"], batch["last_obs"], 0.9, 0.8)
    torch.testing.assert_close(ic.shifted_gae(batch, 0.9, 0.8)[0].cpu(), expected, atol=1e-5, rtol=0)
    assert collector._final_obs_buffer is None and not collector._request.final_keys
    assert collector.guard.dropped_steps == 0 and not caplog.text  # A step that is left out is no broken one.
    assert len(collector.episodes()) == (env.flags[0] | env.flags[1])[: 2 * T].sum()


@pytest.mark.parametrize("mode", MODES)
def test_early_learns_nothing_from_the_step_of_a_time_out(mode):
    policies = []
    for change in (0.0, 50.0):
        task = Walk(device=device_of(mode), limit=4)
        policies.append(small_policy(task, "lstm"))
        collector = ic.Collector(task, policies[-1], T, final_obs="early", execution=mode)
        batch = collector.collect()
        assert torch.equal(batch["steps", "valid"], ~batch["steps", "truncated"]) and batch["steps", "truncated"].any()
        batch["steps", "reward"] += change * batch["steps", "truncated"]
        ic.PPO(policies[-1], collector.fake_tensordict(), execution=mode, num_learning_epochs=1).update(batch)
    torch.testing.assert_close(policies[0].state_dict(), policies[1].state_dict())


@pytest.mark.parametrize(
    ("costly", "limit", "reset_inputs", "chosen"),
    [
        (True, 100, None, "early"),
        (True, 99, None, "bootstrap"),
        (True, None, None, "bootstrap"),
        (False, 1000, None, "bootstrap"),
        (True, 1000, lambda ended: {"start": ended["obs", "start"]}, "bootstrap"),
    ],
)
def test_auto_picks_early_where_it_saves_time_and_episodes_are_long(costly, limit, reset_inputs, chosen):
    env = ic.wrap(Walk(limit=limit))
    env.final_obs_is_costly = costly
    assert ic.Collector(env, small_policy(env), 2, reset_inputs, final_obs="auto").final_obs == chosen


def test_early_is_refused_if_it_leaves_nothing():
    with pytest.raises(ic.UsageError, match="nothing to learn"):
        ic.Collector(Walk(limit=1), small_policy(Walk()), 2, final_obs="early")


@pytest.mark.parametrize("mode", MODES)
def test_slots_for_images_grow_as_they_are_needed(mode):
    batches = []
    for execution in ("eager", mode):
        env = ScriptedEnv(*hard_flags(), device_of(mode), image=True)
        policy = small_policy(env, obs_groups={"critic": ["critic", "camera"]})
        collector = ic.Collector(env, policy, T, execution=execution)
        assert collector._final_obs_buffer.capacity == 2
        batches.append(collector.collect()["steps"])
    expected = torch.stack([policy.critic.step(step["successor"], None)[0] for step in env.history], 1)
    torch.testing.assert_close(batches[1]["next_value"], expected * ~batches[1]["terminated"], atol=1e-3, rtol=0)
    assert_same(batches[0]["obs"], batches[1]["obs"])


@pytest.mark.parametrize("rnn", KINDS)
def test_the_value_pass_gives_the_same_in_chunks(rnn, monkeypatch):
    monkeypatch.setattr("isaac_collect.collect.values.rows_per_pass", lambda *_: 16)
    env = ScriptedEnv(*hard_flags())
    policy = small_policy(env, rnn)
    check_against_reference(env, policy, ic.Collector(env, policy, T), 2)


@pytest.mark.parametrize("mode", MODES)
def test_slots_grow_when_time_outs_become_frequent(mode):
    truncated = torch.zeros(3 * T, 3, dtype=torch.bool)
    truncated[5, 0] = truncated[T::4, 1] = truncated[2 * T :, :] = True
    env = ScriptedEnv(torch.zeros_like(truncated), truncated, device_of(mode))
    policy = small_policy(env, "lstm")
    check_against_reference(env, policy, ic.Collector(env, policy, T, execution=mode), 3)


@pytest.mark.parametrize("mode", MODES)
def test_a_task_bootstraps_from_its_state_before_the_reset(mode):
    task = Walk(device=device_of(mode), limit=3)
    policy = small_policy(task)
    collector = ic.Collector(task, policy, T, final_obs="all", execution=mode)
    for limit in (3, 1):  # as a curriculum would
        task.max_episode_length = limit
        steps = collector.collect()["steps"]
        successor = steps["obs", "policy"] + 0.1 * steps["action"].clamp(-1, 1)
        torch.testing.assert_close(steps["next_obs", "policy"], successor)
        value = policy.critic.step(successor.flatten(0, 1), policy.critic.initial_memory(6 * T))[0].view(6, T)
        torch.testing.assert_close(steps["next_value"], value * ~steps["terminated"])
        assert steps["truncated"].any() and (steps["action"].abs() > 1).any()
    assert (steps["terminated"] | steps["truncated"]).all()


def test_truncation_can_win():
    both = torch.ones(4, 2, dtype=torch.bool)
    env = ic.wrap(ScriptedEnv(both, both), truncation_wins=True)
    steps = ic.Collector(env, small_policy(env), 4).collect()["steps"]
    assert steps["truncated"].all() and not steps["terminated"].any() and (steps["next_value"] != 0).all()


@pytest.mark.parametrize("mode", MODES)
def test_episode_records_and_trajectory_ids(mode):
    env = ScriptedEnv(*hard_flags(), device_of(mode))
    collector = ic.Collector(env, small_policy(env), T, traj_ids=True, execution=mode)
    running, owners = [[] for _ in range(7)], {}
    for window in range(3):
        steps, expected = collector.collect()["steps"], []
        for t in range(T):
            for n in range(7):
                running[n].append(float(steps["reward"][n, t]))
                began = (n, window * T + t - len(running[n]))
                assert owners.setdefault(int(steps["traj_id"][n, t]), began) == began
                if steps["terminated"][n, t] or steps["truncated"][n, t]:
                    expected.append([n, sum(running[n]), len(running[n]), float(steps["terminated"][n, t])])
                    running[n] = []
        records = collector.episodes()
        found = torch.stack([records[k].float() for k in ("env", "episode_return", "episode_length", "terminated")], 1)
        torch.testing.assert_close(found.cpu(), torch.tensor(expected))
    assert len(set(owners.values())) == len(owners)


def test_staggered_episodes_are_marked_as_cut_short():
    task = Walk(50, limit=8, rate=0.0)
    collector = ic.Collector(task, small_policy(task), 20, stagger=True)
    collector.collect()
    records = collector.episodes()
    assert records["cut_short"].sum() == 50 and len(records["episode_length"][records["cut_short"]].unique()) > 4
    assert (records["episode_length"][~records["cut_short"]] == 8).all()


def add_bonus(batch):
    batch["steps", "bonus"] = 1 + torch.rand_like(batch["steps", "reward"])
    return batch


def structure(batch):
    leaves = {key: (x.shape, x.dtype, x.device) for key, x in batch.items(True, True)}
    return leaves, {key: (x.batch_size, x.names) for key, x in batch.items(True) if not isinstance(x, torch.Tensor)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"final_obs": "all", "traj_ids": True},
        {"final_obs": "off", "postproc": add_bonus},
        {"reset_inputs": ic.ResetDataset(starts(9))},
    ],
)
@pytest.mark.parametrize(
    ("rnn", "space"), [(None, Box(-1, 1, (2, 1))), ("lstm", Discrete(3)), ("gru", MultiDiscrete([2, 3]))]
)
def test_the_fake_batch_matches_a_real_one_and_changes_nothing(options, rnn, space):
    runs = []
    for ask in (False, True):
        task = Walk(action_space=space, image=True)
        collector = ic.Collector(task, small_policy(task, rnn), 4, **options)
        collector.collect()
        fake = collector.fake_tensordict() if ask else None
        runs.append(collector.collect().clone())
    assert_same(*runs)
    assert structure(fake) == structure(runs[0])
    assert not any(x.any() for x in fake.values(True, True))
    assert fake["steps"].names == [None, "time"] and fake.batch_size == (6,)
    assert fake["steps", "action"].shape == (6, 4, *space.shape) and fake["steps", "obs", "camera"].dtype == torch.uint8


def test_the_critic_does_not_run_while_stepping():
    env = ScriptedEnv.random()
    policy, calls = small_policy(env), []
    policy.critic.mlp.register_forward_hook(lambda *_: calls.append(env.time))
    ic.Collector(env, policy, 5).collect()
    assert set(calls) == {5}


def test_equal_seeds_repeat_and_components_draw_apart():
    def first_window(seed):
        task = Walk()
        return ic.Collector(task, small_policy(task), 4, seed=seed), task

    (a, task), (b, _), (c, _) = first_window(0), first_window(0), first_window(1)
    assert a._generator.initial_seed() != task.generator.initial_seed()
    action = a.collect()["steps", "action"]
    assert torch.equal(action, b.collect()["steps", "action"]) and not torch.equal(
        action, c.collect()["steps", "action"]
    )


def test_a_time_out_without_a_final_observation_names_the_fix():
    env = ScriptedEnv(*hard_flags(), with_final=False)
    with pytest.raises(ic.UsageError, match='final_obs="off"'):
        ic.Collector(env, small_policy(env), T).collect()
    terminated, truncated = hard_flags()
    env = ScriptedEnv(terminated, truncated & terminated, with_final=False)
    assert ic.Collector(env, small_policy(env), T).collect()["steps", "terminated"].any()


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda env: env.obs.update(policy=torch.zeros(6, 1)), "'policy' changed"),
        (lambda env: env.obs.update(policy=torch.zeros(6, 3).double()), "'policy' changed"),
        (lambda env: env.obs.pop("critic"), "lacks the group 'critic'"),
        (lambda env: env.obs.update(extra=torch.zeros(6)), "gained"),
        (lambda env: setattr(env, "reward", torch.zeros(6, 2)), r"reward is \[6, 2\]"),
    ],
)
def test_an_env_whose_shapes_change_is_refused(tamper, message):
    env = ScriptedEnv.random()
    collector = ic.Collector(env, small_policy(env), 3)
    env.tamper = tamper
    with pytest.raises(ic.UsageError, match=message):
        collector.collect()


class Swapped(Walk):
    def step(self, action):
        return super().step(action)[::-1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ic.make("cartpol"), "Did you mean 'cartpole'"),
        (lambda: ic.make("cartpole", num_envs=0), "num_envs=0"),
        (lambda: ic.make("cartpole", hide_velocty=True), "hide_velocity"),
        (lambda: ic.make("cartpole", device="cuda:99"), "device=cuda:99"),
        (lambda: ic.wrap(object()), "Cannot wrap"),
        (lambda: ic.wrap(Walk), "instance"),
        (lambda: ic.Collector(Swapped(), small_policy(Walk()), 2).collect(), "in that order"),
        (lambda: ic.evaluate(Walk(), small_policy(Walk()), {"x": [1.0]}), r"cannot use the reset fields {'x': \[\]}"),
        (lambda: small_policy(Walk(), "gru").actor.step(torch.zeros(1, 2), None), "initial_memory"),
        (lambda: ic.Collector(Walk(), small_policy(Walk()), 2).load_state_dict({}), "not the state"),
        (lambda: ic.ActorCritic(Walk(), obs_groups={"critic": ["stat"]}), "'stat'.*'start'"),
        (lambda: ic.ActorCritic(Walk(), rnn="rnn"), "lstm, gru"),
        (lambda: ic.Collector(Walk(), small_policy(Walk()), 0), "num_steps=0"),
        (lambda: ic.Collector(Walk(), small_policy(ic.make("recall")), 4), "The policy reads"),
        (lambda: ic.Collector(Walk(), small_policy(Walk()), 4, execution="cuda_graph"), "needs a GPU"),
        (
            lambda: ic.Collector(ScriptedEnv.random(), small_policy(ScriptedEnv.random()), 4, {"a": 1}),
            "cannot take reset",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ic.UsageError, match=message):
        call()


def test_an_env_has_one_wrapper_until_it_is_closed():
    task = Walk()
    wrapper = ic.wrap(task)
    assert ic.wrap(task) is wrapper is ic.wrap(wrapper)
    wrapper.close()
    assert ic.wrap(task) is not wrapper


def test_a_log_tensor_that_is_written_unseen_by_torch_can_count_on_every_step():
    memory, log = np.zeros(1, np.float32), EnvLog()
    extras, log.always_new = {"log": {"term": torch.from_numpy(memory)}}, True
    for value in (1, 2, 6):
        memory[0] = value
        log.add(extras)
    assert log.means() == {"term": 3}


def test_log_terms_are_counted_once():
    class Logging(ScriptedEnv):
        log = {"tensor": torch.tensor(100.0), "number": 100.0}

        def reset(self):
            return self.obs, {"log": self.log}

        def step(self, action):
            *result, extras = super().step(action)
            if self.time in (2, 3):
                self.log = {"tensor": torch.tensor(float(self.time)), "number": 1.0 * self.time}
            return *result, extras | {"log": self.log}

    env = ic.wrap(Logging.random())
    ic.Collector(env, small_policy(env), 9).collect()
    assert env.log.means() == {"tensor": 2.5, "number": 2.5}
