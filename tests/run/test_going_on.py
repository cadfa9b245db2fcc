"""What `init_from=` and `teacher=` bring along."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box
from support import assert_same
from support.launcher import in_a_scratch_folder  # noqa: F401
from support.prefix import build, stock, train_cfg
from support.sims import run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.run.config.schema import TrainConfig
from isaac_collect.run.folder import RunFolder
from isaac_collect.utils.tensors import flatten

SMALL = ["num_envs=8", "iterations=1"]
BASE = ["task=cartpole", "policy.hidden_dims=[8]", "num_steps_per_env=5", *SMALL]
AMP = ["amp.obs_group=policy", "amp.hidden_dims=[8]", "amp.replay_buffer_capacity=99", "amp.motions=starts.npz"]
SAC = ["algorithm=sac", "sac.batch_size=16", "sac.num_warmup_transitions=32", "sac.replay_buffer_capacity=999"]
OBJECTIVES = {
    "ppo": [
        *("ppo.gamma=0.83", "truncation_wins=true", "clip_actions=0.7", "resets.path=starts.npz"),
        *("ppo.extra_loss=test_going_on:small_actions", "postproc=support.own_parts:no_reward", "final_obs=off"),
        "ppo.symmetry_cfg={data_augmentation_func:'test_going_on:mirror',use_mirror_loss:true}",
    ],
    "reward models": [*AMP, "ppo.rnd_cfg.weight=0.3", "reward_models=[support.own_parts:Surprise]"],
    "own class": ["algorithm=support.own_parts:Reinforce", "reinforce.learning_rate=0.0123"],
    "sac": [*SAC, "sac.gamma=0.83", "sac.num_updates=2"],
}


def mirror(env, obs, actions):
    return [None if x is None else torch.cat([x, -x]) for x in (obs, actions)]


def small_actions(policy, minibatch):
    return minibatch["new_action"].square().mean()


def config_of(folder):
    return RunFolder(folder).read_config()


@pytest.mark.parametrize("kind", OBJECTIVES)
def test_fine_tuning_keeps_the_objective_and_all_that_was_trained(kind, capsys):
    run("train", *BASE, *OBJECTIVES[kind], "run_dir=a")
    run("train", "init_from=a", "num_envs=8", "iterations=0", "run_dir=b")
    base, tuned = (flatten(config_of(name)) for name in "ab")
    differing = {".".join(key) for key in base.keys() | tuned.keys() if base.get(key) != tuned.get(key)}
    assert differing <= {"init_from", "run_dir", "iterations", "ppo.learning_rate", "log_interval", "save_interval"}
    base, tuned = (RunFolder(name).load()["learners"] for name in "ab")
    assert base.keys() == tuned.keys()
    for name, state in base.items():
        assert_same(state.get("model", {}), tuned[name].get("model", {}))
    assert OBJECTIVES[kind][0] in capsys.readouterr().out.partition("As in that run:")[2]


def test_what_is_typed_wins_and_a_typed_mapping_or_list_replaces_the_old_one():
    np.savez("jog.npz", angles=np.zeros((9, 2)), speeds=np.ones((9, 2)))
    rnd = "ppo.rnd_cfg={weight:0.3,num_outputs:5}"
    run("train", *BASE, *AMP, "amp.fields={joints:[state]}", rnd, "ppo.gamma=0.83", "ppo.lam=0.71", "run_dir=a")
    typed = ["ppo.gamma=0.9", "ppo.rnd_cfg={weight:0.2}", "amp.motions=jog.npz", "amp.fields=[angles,speeds]"]
    run("train", "init_from=a", *SMALL, *typed, "run_dir=b")
    config = config_of("b")
    assert (config["ppo"]["gamma"], config["ppo"]["lam"]) == (0.9, 0.71)
    assert config["ppo"]["rnd_cfg"].get("num_outputs", 1) == 1
    assert config["amp"]["fields"] == ["angles", "speeds"]


def test_on_another_task_that_tasks_config_rules():
    run("train", *BASE, "ppo.gamma=0.83", "ppo.rnd_cfg.weight=0.3", "run_dir=a")
    run("train", "init_from=a", "task=isaac_collect.envs.builtin:Cartpole", *SMALL, "run_dir=b")
    ppo = config_of("b")["ppo"]
    assert ppo["gamma"] == TrainConfig().learners["ppo"]["gamma"]
    assert not ppo.get("rnd_cfg")


def test_fine_tuned_sac_keeps_to_new_bounds():
    run("train", *BASE, *SAC, "run_dir=a")
    run("train", "init_from=a", *SMALL, "policy.action_range=[-0.4,0.2]", "run_dir=b")
    action, _ = ic.load_policy("b").actor.step({"policy": 50 * torch.randn(500, 4)}, None)
    assert action.min() >= -0.4001
    assert action.max() <= 0.2001


def test_the_critic_after_a_student_is_the_tasks_and_not_a_copy_of_the_student():
    run("train", "task=cartpole", *SMALL, "run_dir=teacher")
    run("train", *BASE, "policy=gru", "algorithm=distillation", "teacher=teacher", "run_dir=student")
    run("train", "init_from=student", *SMALL, "run_dir=tuned")
    teacher, tuned = ic.load_policy("teacher"), ic.load_policy("tuned")
    assert tuned.actor.recurrent
    assert tuned.critic.describe() == teacher.critic.describe()


class Scan(ic.Task):
    def __init__(self, num_envs, device):
        super().__init__(num_envs, Box(-9, 9, (2,)), 10, device)

    def reset(self, mask, inputs): ...

    def step(self, action):
        return torch.zeros(self.num_envs), torch.zeros(self.num_envs, dtype=torch.bool)

    def observe(self):
        return {"policy": torch.ones(self.num_envs, 3), "privileged": torch.full((self.num_envs, 3), -4.0)}


def test_a_teacher_keeps_its_order_of_groups_and_its_clip():
    words = ["task=test_going_on:Scan", *SMALL, "policy.hidden_dims=[8]"]
    run("train", *words, "policy.obs_groups.actor=[privileged,policy]", "clip_actions=0.05", "run_dir=t")
    words += ["algorithm=distillation", "teacher=t"]
    run("train", *words, "run_dir=a")
    run("train", *words, "policy.obs_groups.teacher=[policy,privileged]", "run_dir=b")
    assert_same(ic.load_policy("a").state_dict(), ic.load_policy("b").state_dict())
    assert config_of("a")["clip_actions"] == 0.05

    run("train", *words, "clip_actions=null", "iterations=60", "distillation.learning_rate=0.01", "run_dir=c")
    obs = Scan(1, "cpu").observe()
    wanted, learned = (ic.load_policy(name).actor.step(obs, None)[0] for name in "tc")
    assert wanted.abs().max() > 0.1
    torch.testing.assert_close(learned, wanted.clamp(-0.05, 0.05), atol=0.02, rtol=0)


def test_the_teacher_in_a_checkpoint_of_rsl_rl_2_has_the_privileged_normaliser():
    def statistics(mean):
        ones = torch.ones(1, 4)
        return {"_mean": mean * ones, "_var": ones, "_std": ones, "count": torch.tensor(9999)}

    weights = {"std": torch.ones(1)}
    for name in ("student", "teacher"):
        network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ELU(), torch.nn.Linear(8, 1))
        weights |= network.state_dict(prefix=f"{name}.")
    normalisers = {"obs_norm_state_dict": statistics(-1.0), "privileged_obs_norm_state_dict": statistics(3.0)}
    torch.save({"model_state_dict": weights, "iter": 99, "infos": None} | normalisers, "model_99.pt")
    run("train", *BASE, "algorithm=distillation", "teacher=model_99.pt", "run_dir=a")
    assert (RunFolder("a").load()["learners"]["distillation"]["teacher"]["normalizer.mean"] == 3).all()


def test_rsl_rls_weights_get_the_activation_of_the_config_beside_them():
    pytest.importorskip("rsl_rl")
    config = train_cfg(model={"activation": "tanh"})
    Path("logs/params").mkdir(parents=True)
    Path("logs/params/agent.yaml").write_text(yaml.safe_dump(config | {"multi_gpu": {"world_size": 2}}))
    runner = build(stock(), config)
    torch.save(runner.alg.save() | {"iter": 0, "infos": None}, "logs/model_0.pt")
    obs = runner.env.get_observations()
    ic.train("init_from=logs/model_0.pt", "iterations=0", "run_dir=a", env=runner.env)
    torch.testing.assert_close(ic.load_policy("a").actor.step(obs, None)[0], runner.get_inference_policy()(obs))
    ic.train("algorithm=distillation", "teacher=logs/model_0.pt", "iterations=1", "run_dir=b", env=runner.env)
    assert config_of("b")["teacher_policy"]["actor"]["activation"] == "tanh"


@pytest.mark.parametrize(
    ("library", "saved"),
    [
        ("rl_games", {"model": {}, "epoch": 5, "last_mean_rewards": np.float32(4.5)}),
        ("skrl", {"policy": {}, "optimizer": {}}),
    ],
)
def test_another_librarys_checkpoint_is_named_and_not_called_damaged(library, saved, capsys):
    torch.save(saved, "theirs.pth")
    assert main(["train", *BASE, "init_from=theirs.pth"]) == 2
    assert f"a checkpoint of {library}" in capsys.readouterr().err


def test_a_student_of_rsl_rl_without_a_distribution_is_refused_by_that_name():
    from isaac_collect.rsl_rl import DistillationRunner

    config = train_cfg(distil=True)
    del config["student"]["distribution_cfg"]
    with pytest.raises(ic.UsageError, match="student has no distribution_cfg"):
        build(DistillationRunner, config | {"isaac_collect": ["learn=ours"]}).learn(1)
