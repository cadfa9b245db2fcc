"""What the tests on Isaac Lab and on mjlab share."""

import json
import os
import re
import subprocess
import sys
from collections import deque
from functools import reduce

import pytest
import torch
from gymnasium.spaces import Box

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.envs.spec import EnvSpec, Field
from isaac_collect.run.assembly import check_learners
from isaac_collect.run.config.schema import TrainConfig
from support import Meter, small_policy

LIMIT = 5  # the step on which half of the envs time out
INTERNALS = [
    "observation_manager._group_obs_term_history_buffer",
    "observation_manager._group_obs_term_delay_buffer",
    "_sim_step_counter",
]


def windows_with_and_without_a_time_out(build, rnn="lstm", **options):
    """Twins with one seed. In the first, the even envs time out on step LIMIT; in the second nothing does."""
    results = []
    for times_out in (True, False):
        with build() as env:
            policy = small_policy(env, rnn)
            collector = ic.Collector(env, policy, 2, **options)
            collector.collect()
            if times_out:
                env.unwrapped.episode_length_buf[::2] = env.unwrapped.max_episode_length - (LIMIT - 2)
            results.append(torch.cat([collector.collect()["steps"].clone() for _ in range(3)], 1))
    short, long = results
    t = LIMIT - 3
    assert (
        short["truncated"][::2, t].all() and short["truncated"].sum() == len(short) // 2 and not long["truncated"].any()
    )
    return short, long, t


def assert_final_obs_match_a_twin(build, atol=0.0):
    short, long, t = windows_with_and_without_a_time_out(build, final_obs="all")
    for key, final in short["next_obs"].items(True, True):
        torch.testing.assert_close(final[:, t], long["obs"][key][:, t + 1], atol=atol, rtol=0)
        assert not torch.equal(final[::2, t], short["obs"][key][::2, t + 1])
    bootstrapped = windows_with_and_without_a_time_out(build)[0]
    torch.testing.assert_close(bootstrapped["next_value"][:, t], long["value"][:, t + 1], atol=1e-5, rtol=0)


def assert_wrapping_changes_no_trajectory(build):
    with build() as env:
        collector = ic.Collector(env, small_policy(env), 1, final_obs="all")
        torch.manual_seed(3)
        steps = [collector.collect()["steps"].clone()]
        env.unwrapped.episode_length_buf += env.unwrapped.max_episode_length - 3 - torch.arange(env.num_envs) * 2
        steps = torch.cat(steps + [collector.collect()["steps"].clone() for _ in range(15)], 1)
        assert steps["truncated"].any(0).sum() > 3
    with build() as env:
        raw = env.unwrapped
        env.close()
        assert "_reset_idx" not in vars(raw)
        torch.manual_seed(3)
        obs, _ = raw.reset()
        for t in range(16):
            for group, x in obs.items():
                assert torch.equal(x, steps["obs", group][:, t]), (group, t)
            obs, reward, *_ = raw.step(steps["action"][:, t].clone())
            assert torch.equal(reward, steps["reward"][:, t])
            if t == 0:
                raw.episode_length_buf += raw.max_episode_length - 3 - torch.arange(raw.num_envs) * 2


def assert_episodes_start_from_their_rows(build, dataset, first_obs, group="policy"):
    """`first_obs(rows)` is the observation that those rows must give."""
    runs = []
    for resets in (True, False):
        with build() as env:
            collector = ic.Collector(env, small_policy(env), 4, reset_inputs=dataset)
            first = collector.collect()["steps"].clone()
            if resets:
                env.unwrapped.episode_length_buf[::2] = env.unwrapped.max_episode_length - 2
            runs.append(torch.cat([first, collector.collect()["steps"]], 1))
    steps, untouched = runs
    began = steps["is_init"]
    assert began.sum() == 12
    torch.testing.assert_close(
        steps["obs", group][began], first_obs(dataset[steps["reset_row"][began]]), atol=1e-6, rtol=0
    )
    assert torch.equal(steps["obs", group][1::2], untouched["obs", group][1::2])


def added_host_reads(build, final_obs, ending):
    """Host reads in a window of 6 steps, beyond those of the same simulator stepped directly. Nothing is paused.

    `ending(raw)` arranges for episodes to end.
    """
    with build() as env:
        collector = ic.Collector(env, small_policy(env), 6, final_obs=final_obs, execution="emulated")
        torch.manual_seed(3)
        actions = [collector.collect()["steps", "action"].clone()]
        ending(env.unwrapped)
        with Meter() as ours:
            steps = collector.collect()["steps"]
        actions.append(steps["action"])
    with build() as env, torch.inference_mode():
        raw = env.unwrapped
        torch.manual_seed(3)
        raw.reset()
        for window in actions:
            with Meter() as theirs:
                for action in window.unbind(1):
                    raw.step(action.clone())
            ending(raw)
    return ours.reads - theirs.reads, steps


def a_time_out_on_every_step(raw):
    raw.episode_length_buf[:6] = raw.max_episode_length - 1 - torch.arange(6)


def assert_steps_under_inference_mode_and_stays_usable(build):
    with build() as env:
        raw, modes = env.unwrapped, []
        step = raw.step

        def keeps_a_tensor(action):
            modes.append(torch.is_inference_mode_enabled())
            raw.kept = raw.alias = action * 2
            raw.view, raw.recent = raw.kept[:, 0], (deque([action + 1]),)
            if env._outer is not raw:
                env._outer.total = action + 2
            return step(action)

        raw.step = keeps_a_tensor
        collector = ic.Collector(env, small_policy(env), 3, stagger=True)
        collector.collect()
        assert modes == [True] * 3
        raw.kept[0] = 7.0  # The user's own code, as between iterations or after training
        assert raw.alias is raw.kept and raw.view[0] == 7
        assert not raw.recent[0][0].is_inference() and not getattr(env._outer, "total", raw.kept).is_inference()
        assert not any(x.is_inference() for x in env.reset().values())
        collector.load_state_dict(collector.state_dict())
        collector.collect()
        raw.reset()
        raw.episode_length_buf[:] = raw.max_episode_length
        assert raw.step(torch.zeros(env.num_envs, *env.spec.action.shape))[3].all()


def assert_a_renamed_internal_is_refused(build, path):
    with build() as env:
        env.close()
        *parents, name = path.split(".")
        owner = reduce(getattr, parents, env.unwrapped)
        value = vars(owner).pop(name)
        with pytest.raises(ic.UsageError, match=f"has no {name}.*tested"):
            ic.wrap(env.unwrapped)
        setattr(owner, name, value)


def run(command, *words):
    assert main([command, *map(str, words)]) == 0


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def build_from(settings):
    """Converted settings must make a real config, and real policies."""
    defaults = TrainConfig().to_dict()
    config = TrainConfig.from_dict(
        defaults | {k: defaults[k] | x if isinstance(x, dict) else x for k, x in settings.items()}
    )
    check_learners(config)
    for policy in filter(None, (config.policy, config.teacher_policy)):
        groups = {"policy", *(name for names in (policy.get("obs_groups") or {}).values() for name in names)}
        obs = {(name,): Field((4,), torch.float32) for name in groups}
        if policy.get("cnn") or "cnn" in (actor := policy["actor"] or {}) or "cnn_cfg" in actor.get("model", ()):
            obs[(policy["obs_groups"] or {}).get("actor", ["policy"])[-1],] = Field((3, 100, 100), torch.float32)
        ic.ActorCritic(EnvSpec(obs, Box(-1, 1, (2,)), torch.device("cpu")), **policy)


def assert_a_custom_config_runs(agent, vec_env, task_words, folder):
    """It passes `warmup`, and acts as rsl_rl's models do with their weights. `agent` is the config as a dict."""
    from rsl_rl.runners import OnPolicyRunner

    for model in (agent["actor"], agent["critic"]):  # as the simulators' scripts do
        for name in [
            name for name, x in model.items() if x is None or (name.startswith("rnn") and not model["rnn_type"])
        ]:
            del model[name]
    theirs = OnPolicyRunner(vec_env, agent, None, "cpu")
    theirs.alg.get_policy().update_normalization(vec_env.get_observations())
    torch.save(theirs.alg.save(), folder / "model.pt")
    words = *task_words, "num_envs=2", "num_steps_per_env=4", f"init_from={folder / 'model.pt'}"
    run("warmup", *words)
    run("train", *words, "iterations=0", f"run_dir={folder / 'run'}")
    obs, policy = vec_env.get_observations(), ic.load_policy(folder / "run")
    assert policy.actor.has_user_code
    torch.testing.assert_close(policy.actor.step(obs, None)[0], theirs.get_inference_policy()(obs), atol=1e-5, rtol=0)


def output_under_the_prefix(folder, *words):
    command = [sys.executable, "-m", "isaac_collect", "run", *words]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def prefixed(folder, *words):
    assert "runs this learn()" in output_under_the_prefix(folder, *words)
    return max(folder.glob("logs/rsl_rl/*/*/params")).parent  # the newest


NOTES_STARTS = """
def note(env, env_ids, rows):
    position = env.scene[{asset!r}].data.joint_pos
    with open("started.txt", "a") as file:
        print(*getattr(position, "torch", position)[env_ids, 0].tolist(), file=file)
"""


def assert_another_trainer_gets_graphs_and_starts(folder, asset, *script):
    """The script has a cartpole with short episodes. Returns its output."""
    carts = [round(0.01 * row, 2) for row in range(1, 38)]
    (folder / "starts.csv").write_text("cart,pole\n" + "".join(f"{cart},0.1\n" for cart in carts))
    (folder / "notes.py").write_text(NOTES_STARTS.format(asset=asset))
    starts = "path=starts.csv", "fields={joint_position:[cart,pole]}", "order=sequential", "apply=notes:note"
    words = "step_graphs=true", "execution=emulated", *(f"resets.{word}" for word in starts)
    output = output_under_the_prefix(folder, *words, *script)
    started = [round(float(x), 2) for x in (folder / "started.txt").read_text().split()]
    assert len(started) > len(carts) and started == [carts[n % len(carts)] for n in range(len(started))]
    assert re.search(r"rewards +a graph of .* [1-9]\d+ of \d+ calls replayed", output), output[-3000:]
    return output
