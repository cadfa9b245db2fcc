"""rsl_rl's checkpoints and agent configs, in their unusual forms."""

import copy
import re
from pathlib import Path

import pytest
import torch
from support import ScriptedEnv
from support.configs import to_old_layout
from support.sims import run

import isaac_collect as ic
from benchmarks.peer_rsl_rl import RslTrainer
from isaac_collect.cli.hydra import read_overrides
from isaac_collect.cli.main import main
from isaac_collect.interop.rsl_rl_config import check_runner, convert
from isaac_collect.run.config.layers import for_new_run
from isaac_collect.run.folder import RunFolder

WORDS = (
    "task=support.configs:scripted",
    "policy.obs_groups.critic=[policy]",
    "num_envs=8",
    "init_from=m.pt",
    "run_dir=a",
)


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    trainer = RslTrainer(ScriptedEnv.random(8), 6, (7, 5), "gru", 4, normalize_obs=True)
    trainer.collect()
    trainer.update()
    return trainer.algorithm


@pytest.fixture
def saved(theirs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy.deepcopy(theirs.save())


def imported(saved, *words):
    torch.save(saved, "m.pt")
    run("train", *WORDS, "iterations=0", *words)
    return ic.load_policy("a")


def renamed(state, *pairs):
    for old, new in pairs:
        state = {re.sub(old, new, name): x for name, x in state.items()}
    return state


def version_2_0(saved):
    state = to_old_layout(saved)["model_state_dict"]
    statistics = {
        key: {name: state[f"{role}_obs_normalizer.{name}"] for name in ("_mean", "_var", "_std")}
        for key, role in (("obs_norm_state_dict", "actor"), ("critic_obs_norm_state_dict", "critic"))
    }
    return {"model_state_dict": {name: x for name, x in state.items() if "normalizer" not in name}, **statistics}


def student_3(saved):
    pairs = ("^actor", "student"), ("^critic", "teacher"), ("_a\\.", "_s."), ("_c\\.", "_t.")
    return {"model_state_dict": renamed(to_old_layout(saved)["model_state_dict"], *pairs)}


def log_std(saved):
    actor = saved["actor_state_dict"]
    actor["distribution.log_std_param"] = actor.pop("distribution.std_param").log()
    return saved


@pytest.mark.filterwarnings("ignore:.*from distillation")
@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (version_2_0, ()),
        (student_3, ()),
        (lambda saved: {"student_state_dict": saved["actor_state_dict"], "teacher_state_dict": {}}, ()),
        (lambda saved: saved | {"actor_state_dict": renamed(saved["actor_state_dict"], ("^", "_orig_mod."))}, ()),
        (log_std, ()),
        (log_std, ["policy.std_type=scalar"]),
        (lambda saved: saved, ["policy.std_type=log"]),
    ],
)
def test_every_layout_gives_the_same_actions_and_deviation(layout, words, saved, theirs):
    actor, model, obs = imported(layout(saved), *words).actor, theirs.actor.eval(), torch.randn(8, 3)
    with torch.inference_mode():
        model.reset()
        torch.testing.assert_close(actor.step({"policy": obs}, actor.initial_memory(8))[0], model({"policy": obs}))
    torch.testing.assert_close(actor.distribution.shared_std(), model.distribution.std_param)
    assert actor.normalizer.count > 0


def test_the_optimizer_goes_on_where_it_was(saved, theirs):
    saved["optimizer_state_dict"]["param_groups"][0]["lr"] = 3.7e-5
    policy, state = imported(saved), RunFolder("a").load()["learners"]["ppo"]["optimizer"]
    assert (state["learning_rate"], state["step"]) == (3.7e-5, 20)
    moments = {x.detach().numpy().tobytes(): own for x, own in theirs.optimizer.state.items()}
    for moment in ("exp_avg", "exp_avg_sq"):
        for name, x in policy.named_parameters():
            assert torch.equal(state[moment][name], moments[x.detach().numpy().tobytes()][moment])


def test_without_a_saved_rate_the_schedule_starts_low_and_an_override_wins(saved):
    torch.save(to_old_layout(saved), "m.pt")
    configs = [for_new_run(read_overrides([*WORDS, *own])) for own in ([], ["ppo.learning_rate=0.2"])]
    assert [config.learners["ppo"]["learning_rate"] for config in configs] == [1e-5, 0.2]


def with_a_deviation_that_may_be_a_log(saved):
    del saved["actor_state_dict"]["distribution.std_param"]
    saved["actor_state_dict"]["mlp.4.bias"].zero_()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda saved: saved.update(log_alpha=torch.zeros(1)), "SAC"),
        (lambda saved: saved["actor_state_dict"].update({"distribution.range_scale": torch.ones(2)}), "squashed"),
        (lambda saved: saved["actor_state_dict"].update({"encoder.0.weight": torch.ones(2, 2)}), "encoder.0.weight"),
        (with_a_deviation_that_may_be_a_log, "policy.std_type"),
    ],
)
def test_a_checkpoint_that_cannot_be_imported_names_the_cause(edit, cause, saved, capsys):
    edit(saved)
    torch.save(saved, "m.pt")
    assert main(["train", *WORDS]) == 2 and cause in capsys.readouterr().err


def agent(actor=None, **fields):
    return {"actor": actor or {}, "critic": {}, "algorithm": {}} | fields


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (agent(amp_motion_files=["walk.npz"]), "amp_motion_files"),
        (agent({"history_length": 5}), "actor.history_length"),
        (agent({"distribution_cfg": {"min_std": 0.1}}), "min_std"),
        (agent({"cnn_cfg": {"flatten": False}}), "not flattened"),
        ({"policy": {"priv_encoder_dims": [8]}}, "policy.priv_encoder_dims"),
    ],
)
def test_an_unknown_field_is_refused_by_name(config, name):
    with pytest.raises(ic.UsageError, match=name):
        convert(config)


def test_what_an_agent_config_leaves_out_has_rsl_rls_default():
    assert convert(agent({"class_name": "RNNModel"}, unused=None))["policy"]["actor"] == {"rnn": "lstm"}
    assert convert({"policy": {"class_name": "ActorCriticRecurrent"}})["policy"]["critic"] == {"rnn": "lstm"}
    policy = convert(agent({"class_name": "CNNModel", "cnn_cfg": {"kernel_size": 3}}))["policy"]
    assert (policy["actor"]["cnn"]["stride"], policy["image_channels"]) == (1, "first")


def test_a_tasks_own_runner_is_refused_or_named():
    from rsl_rl.runners import OnPolicyRunner

    with pytest.raises(ic.UsageError, match="AmpRunner"):
        check_runner(type("AmpRunner", (OnPolicyRunner,), {"learn": print}))
    with pytest.warns(UserWarning, match="Uploader.*save"):
        check_runner(type("Uploader", (OnPolicyRunner,), {"save": print}))


def test_files_and_cnn_settings_add_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.yaml").write_text("seed: 3\nnum_envs: 5\npolicy: {actor: {cnn: {stride: 3, activation: relu}}}")
    Path("b.yaml").write_text("seed: 4\npolicy: {cnn: {kernel_size: 2}}")
    config = for_new_run(read_overrides(["config=a.yaml", "config=b.yaml", "policy.cnn.activation=tanh"]))
    assert (config.seed, config.num_envs) == (4, 5)
    assert config.policy["actor"]["cnn"] == {"stride": 3, "kernel_size": 2, "activation": "tanh"}
