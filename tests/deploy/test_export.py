import subprocess
import sys
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Discrete
from support import HAS_TORCHSCRIPT, ScriptedEnv, Walk, needs_torchscript, small_policy, train
from support.graphs import Custom
from support.launcher import TINY
from support.sims import run
from support.spaces import vector as vector_env
from tensordict.nn import TensorDictModule

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.deploy.controller import Controller
from isaac_collect.deploy.export import export_policy


@pytest.mark.parametrize(("rnn", "names"), [(None, ""), ("gru", "h"), ("lstm", "hc")])
@pytest.mark.slow
def test_exports_reproduce_the_policy_over_100_steps(rnn, names, tmp_path):
    env = ScriptedEnv.random()
    policy = small_policy(env, rnn, rnn_num_layers=2, normalize_obs=True, obs_groups={"actor": ["critic", "policy"]})
    train(env, policy, 2)
    export_policy(policy, tmp_path, {})
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [x.name for x in session.get_inputs()] == ["obs", *(f"{n}_in" for n in names)]
    assert [x.name for x in session.get_outputs()] == ["actions", *(f"{n}_out" for n in names)]
    scripted = torch.jit.load(tmp_path / "policy.pt") if HAS_TORCHSCRIPT else None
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


@needs_torchscript
def test_the_files_suit_old_runtimes_take_rsl_rls_shapes_and_hold_no_path(tmp_path):
    policy = small_policy(Walk(), hidden_dims=(256, 128), normalize_obs=True)
    policy.actor.normalizer.mean.fill_(2000.0)  # a constant, such as a stiffness
    policy.actor.normalizer.var.zero_()
    export_policy(policy, tmp_path, {})
    assert onnx.load(tmp_path / "policy.onnx").ir_version == 8
    with zipfile.ZipFile(tmp_path / "policy.pt") as archive:
        content = b"".join(map(archive.read, archive.namelist())) + (tmp_path / "policy.onnx").read_bytes()
    assert b".py" not in content and str(tmp_path).encode() not in content
    scripted, obs = torch.jit.load(tmp_path / "policy.pt"), 2000 + 0.01 * torch.randn(6, 2)
    expected = policy.actor.step(obs, None)[0]
    for shape in ((6, 2), (2, 3, 2)):
        torch.testing.assert_close(scripted(obs.view(shape)), expected.view(shape))
    torch.testing.assert_close(scripted(obs[0]), expected[0])


@needs_torchscript
@pytest.mark.parametrize("groups", [["camera"], ["policy", "camera"]])
def test_images_are_passed_as_to_rsl_rls_exports(groups, tmp_path):
    env = ScriptedEnv.random(image=True)
    policy = small_policy(env, obs_groups={"actor": groups})
    export_policy(policy, tmp_path, {})
    vector, expected = env.obs["policy"][:, : 3 * (len(groups) - 1)], policy.actor.step(env.obs, None)[0].detach()
    torch.testing.assert_close(torch.jit.load(tmp_path / "policy.pt")(vector, [env.obs["camera"]]), expected)
    given = {"obs": vector[:1].numpy(), "camera": env.obs["camera"][:1].numpy()}
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, given)[0], expected[:1], atol=1e-5
    )


def test_a_chaotic_recurrent_policy_on_choices_is_not_refused(tmp_path):
    policy = small_policy(vector_env(Discrete(5, start=2)), "gru", rnn_hidden_dim=64, one_hot=True)
    policy.actor.rnn.weight_hh_l0.data.mul_(30)
    export_policy(policy, tmp_path, {})
    given = {"obs": np.float32([[4]]), "h_in": np.zeros((1, 1, 64), np.float32)}
    expected = policy.actor.step(torch.tensor([4]), policy.actor.initial_memory(1))[1]["h"].detach()
    np.testing.assert_allclose(
        onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, given)[1], expected, atol=1e-5
    )


def test_the_files_clip_as_training_did(tmp_path):
    env = ic.make("cartpole", num_envs=4)
    policy = small_policy(env)
    list(policy.actor.mlp.parameters())[-1].data.fill_(-7.0)
    ic.export(policy, tmp_path, env)
    assert Controller(tmp_path).step({"policy": np.zeros(4)})["action"].tolist() == [-1.0]
    if HAS_TORCHSCRIPT:
        assert torch.jit.load(tmp_path / "policy.pt")(torch.zeros(1, 4)).item() == -1.0


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_module_of_the_users_exports(wrapped, tmp_path):
    env, linear = ic.make("cartpole", num_envs=4), torch.nn.Linear(4, 1)
    policy = TensorDictModule(linear, ["policy"], ["action"]) if wrapped else linear
    with pytest.raises(ic.UsageError, match="env="):
        ic.export(policy, tmp_path)
    ic.export(policy, tmp_path, env)
    obs = torch.tensor([0.1, -0.2, 0.05, 0.3])
    assert Controller(tmp_path).step({"policy": obs})["action"] == pytest.approx(linear(obs).item(), abs=1e-6)


def test_a_changed_controller_and_a_strangers_config_are_kept(tmp_path, capsys):
    run("train", *TINY, "iterations=1", "policy=gru", f"run_dir={tmp_path}")
    run("export", f"run={tmp_path}")
    run("sim2sim", f"run={tmp_path}", "steps=20")
    script = tmp_path / "controller.py"
    done = subprocess.run([sys.executable, "-X", "importtime", script], capture_output=True, text=True)
    assert done.returncode == 0 and " torch" not in done.stderr

    script.write_text(script.read_text().replace("self.action = outputs", "self.action = 2 * outputs"))
    run("export", f"run={tmp_path}")
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1
    assert main(["sim2sim", f"run={tmp_path}"]) != 0 and "has been changed" in capsys.readouterr().err

    assert not list(tmp_path.glob("deploy_edited*"))
    edited = (tmp_path / "deploy.yaml").read_text() + "my_robots_address: 7\n"
    (tmp_path / "deploy.yaml").write_text(edited)
    run("export", f"run={tmp_path}")
    assert (tmp_path / "deploy_edited.yaml").read_text() == edited

    (tmp_path / "deploy.yaml").write_text("joint_ids_map: [0]")
    assert main(["export", f"run={tmp_path}"]) != 0 and "not written by" in capsys.readouterr().err
    assert (tmp_path / "deploy.yaml").read_text() == "joint_ids_map: [0]"


def test_the_controller_refuses_a_missing_a_short_and_a_broken_term(tmp_path):
    env = ic.make("cartpole", num_envs=4)
    ic.export(small_policy(env), tmp_path, env)
    for terms in ({}, {"policy": [0, 0, 0]}, {"policy": [0, 0, 0, np.nan]}):
        with pytest.raises((KeyError, ValueError), match="'policy'"):
            Controller(tmp_path).step(terms)
