import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Discrete
from support import ScriptedEnv, Walk, small_policy, train
from test_graphs import Custom

import isaac_collect as ic
from isaac_collect.policy.export import export_policy


@pytest.mark.parametrize(("rnn", "names"), [(None, ""), ("gru", "h"), ("lstm", "hc")])
def test_exports_reproduce_the_policy_over_100_steps(rnn, names, tmp_path):
    env = ScriptedEnv.random()
    policy = small_policy(env, rnn, rnn_num_layers=2, normalize_obs=True, obs_groups={"actor": ["critic", "policy"]})
    train(env, policy, 2)
    export_policy(policy, tmp_path, {})
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [x.name for x in session.get_inputs()] == ["obs", *(f"{n}_in" for n in names)]
    assert [x.name for x in session.get_outputs()] == ["actions", *(f"{n}_out" for n in names)]
    scripted = torch.jit.load(tmp_path / "policy.pt") if hasattr(torch.jit, "script") else None
    for _ in range(2):
        memory, state = policy.actor.initial_memory(1), [np.zeros((2, 1, 6), np.float32) for _ in names]
        for obs in torch.randn(100, 1, 8):
            with torch.no_grad():
                expected, memory = policy.actor.step({"critic": obs[:, :5], "policy": obs[:, 5:]}, memory)
            action, *state = session.run(None, {"obs": obs.numpy(), **{f"{n}_in": s for n, s in zip(names, state)}})
            np.testing.assert_allclose(action, expected, atol=1e-5, rtol=0)
            if scripted:
                torch.testing.assert_close(scripted(obs), expected, atol=1e-5, rtol=0)
        if scripted:
            scripted.reset()


def test_images_and_choices_export(tmp_path):
    policy = small_policy(
        ScriptedEnv.random(image=True, action_space=Discrete(3)), "gru", obs_groups={"actor": ["policy", "camera"]}
    )
    export_policy(policy, tmp_path, {})
    inputs = onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_inputs()
    assert [(x.name, x.type) for x in inputs[:2]] == [("obs", "tensor(float)"), ("camera", "tensor(uint8)")]


def test_an_export_that_differs_is_not_kept(tmp_path):
    class Drifting(Custom):
        calls = 0

        def step(self, obs, memory):
            Drifting.calls += 1
            return self.head(memory["h"]) + Drifting.calls, memory.apply(torch.tanh)

    with pytest.raises(ic.UsageError, match="not kept"):
        export_policy(small_policy(Walk(), actor=Drifting(2)), tmp_path, {})
    assert not list(tmp_path.iterdir())
