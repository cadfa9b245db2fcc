"""Runs rsl_rl's runner under the prefix, and compares it with the stock one."""

import copy

import pytest
import torch
import yaml

import isaac_collect.rsl_rl as ours
from support.prefix import MAJOR, Slider, build, state_of, stock
from support.sims import run

from_version_5 = pytest.mark.skipif(MAJOR < 5, reason="rsl_rl 3 has no model classes")


def with_settings(config, *words):
    return config | {"isaac_collect": list(words)}


def actions_of(runner, steps=4):
    policy, env = runner.get_inference_policy(), Slider(seed=5)
    with torch.inference_mode():
        getattr(policy, "__self__", policy).reset()
        return torch.stack([policy(env.step(torch.ones(16, 2) / 9)[0]) for _ in range(steps)])


def our_actions(policy, steps=4):
    env, memory, actions = Slider(seed=5), policy.actor.initial_memory(16), []
    for _ in range(steps):
        action, memory = policy.actor.step(env.step(torch.ones(16, 2) / 9)[0], memory)
        actions.append(action.detach())
    return torch.stack(actions)


def train_from_an_agent_file(config, folder, *words):
    (folder / "agent.yaml").write_text(yaml.dump(config | {"max_iterations": 2, "seed": 3}))
    task = f"task={__name__}:slider", "num_envs=16", "final_obs=early"
    run("train", *task, f"agent={folder / 'agent.yaml'}", f"run_dir={folder / 'run'}", *words)


RND = {
    "weight": 9.0,
    "num_outputs": 3,
    "predictor_hidden_dims": [-1, 5],
    "target_hidden_dims": [6],
    "activation": "tanh",
}


def without_normalisers(config):
    """rsl_rl 3 and 5.4 move them on every step."""
    for model in (x for x in config.values() if isinstance(x, dict)):
        model |= {name: False for name in model if name.endswith("obs_normalization")}
    return config


def assert_updates_agree(config, mode, tmp_path, kind="OnPolicyRunner", teacher=None, iterations=1, change=None):
    """Both runners start from the same weights, and rsl_rl's takes the actions that ours took."""
    config, actions = without_normalisers(config), []
    runner = build(getattr(ours, kind), with_settings(copy.deepcopy(config), f"execution={mode}", "final_obs=off"))
    theirs = build(stock(kind), copy.deepcopy(config), tmp_path)
    for each in (runner, theirs):
        if teacher:
            each.load(teacher)
        if change:
            change(each)
    step, before = runner.env.step, state_of(runner)
    runner.env.step = lambda action: (actions.append(action.clone()), step(action))[1]
    runner.learn(iterations)
    act = theirs.alg.act

    def replay(obs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributions.Normal, "sample", lambda self: actions.pop(0))
            patch.setattr(torch.distributions.Beta, "sample", lambda self: (actions.pop(0) + 2) / 2.5)
            return act(obs)

    theirs.alg.act = replay
    theirs.learn(iterations)
    found, expected = state_of(runner), state_of(theirs)
    assert not runner._isaac_collect.uses_rsl_rl_loop
    for name in before.keys() - {"moments", "rate"}:
        torch.testing.assert_close(found[name], expected[name], atol=1e-5, rtol=1e-5)
        assert name == "teacher" or max((found[name][key] - x).abs().max() for key, x in before[name].items()) > 1e-3
    return runner


def slider(num_envs, device):
    return Slider(num_envs)
