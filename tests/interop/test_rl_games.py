"""The options of PPO that come from rl_games, and its configs."""

import pytest
import torch
import yaml
from support import (
    GRAPH_MODES,
    MODES,
    TESTS,
    Meter,
    ScriptedEnv,
    SlowNetwork,
    Walk,
    assert_same,
    device_of,
    small_policy,
    torchrun,
    train,
)
from support.rl_games_peer import assert_an_update_equals_rl_games, config_like_factorys
from support.sims import metrics, run

import isaac_collect as ic
from benchmarks.peer_rl_games import our_trainer
from isaac_collect.cli.main import main
from isaac_collect.run.folder import RunFolder

VARIANTS = {
    "factory": {},
    "shared": {"central": False, "rnn": None, "schedule_type": "legacy", "normalize_advantage": False},
    "drone": {"central": False, "rnn": "gru", "before_mlp": False, "normalize_value": False, "clip_value": False},
    "mujoco": {"central": False, "rnn": None, "bound_loss_type": "regularisation", "use_smooth_clamp": True},
}
TASK = "task=support:Walk", "num_envs=6", "device=cpu"


@pytest.mark.parametrize(("variant", "mode"), [*((name, "eager") for name in VARIANTS), ("factory", "emulated")])
def test_an_iteration_equals_rl_games(variant, mode, tmp_path):
    stats = assert_an_update_equals_rl_games(config_like_factorys(**VARIANTS[variant]), 6, tmp_path, mode)
    assert stats["learning_rate"] != pytest.approx(3e-3) and stats["clip_fraction"] > 0


@pytest.mark.parametrize("mode", MODES)
def test_each_sequence_starts_from_the_memory_that_acted(mode):
    env = ScriptedEnv.random(device=device_of(mode))
    policy, seen = small_policy(env, "lstm", normalize_obs=True), []
    options = {"sequence_length": 3, "num_mini_batches": 1, "num_learning_epochs": 1}
    collector, _, stats = train(env, policy, 2, mode, 9, **options)
    assert max(line["first_ratio_error"] for line in stats) < 1e-5

    def note(policy, minibatch):
        seen.append(minibatch.detach().cpu())
        return minibatch["new_value"].mean()

    batch, slow = collector.collect(), SlowNetwork(policy.critic, "critic")
    ic.PPO(policy, batch, note, "eager", **options).update(batch)
    assert seen[0].shape == (18, 3)
    steps, first = batch["steps"].cpu(), batch["memory", "critic"].cpu().double()
    for n in range(6):
        state = first["h"][n], first["c"][n]
        for t in range(9):
            if t % 3 == 0 and not steps["is_init"][n, t]:
                row = (seen[0]["action"][:, 0] == steps["action"][n, t]).all(-1)
                torch.testing.assert_close(seen[0]["memory", "critic", "h"][row][0, 0], state[0].float())
            _, state = slow(steps["obs"][:, t], n, None if steps["is_init"][n, t] else state)


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_all_options_together_give_the_same_in_graphs(mode):
    policies = []
    for execution in ("eager", mode):
        config = config_like_factorys(mini_epochs=2, horizon_length=4, seq_length=2, minibatch_size=12)
        policy, collector, ppo = our_trainer(config, ScriptedEnv.random(device=device_of(mode)), execution=execution)
        for _ in range(2):
            ppo.update(collector.collect())
        policies.append(policy.state_dict())
    torch.testing.assert_close(*policies, atol=1e-3 * (mode == "cuda_graph"), rtol=0)


def test_mirrored_streams_are_cut_into_the_same_sequences():
    """With the identity for a mirror, a copy must act as its original does."""

    def twice(env, obs, actions):
        return tuple(None if x is None else torch.cat([x, x]) for x in (obs, actions))

    symmetry = {"data_augmentation_func": twice, "use_data_augmentation": True, "use_mirror_loss": True}
    policy = small_policy(env := Walk(), "gru", share_trunk=True)
    stats = train(env, policy, 2, "emulated", 6, sequence_length=2, symmetry_cfg=symmetry)[2]
    assert max(line["symmetry_loss"] for line in stats) < 1e-12


def test_normalised_values_stay_in_the_rewards_units(tmp_path):
    words = "ppo.normalize_value=true", "ppo.gamma=0", "ppo.reward_scale=1000", "policy.hidden_dims=[16]"
    run("train", "task=cartpole", "num_envs=32", "iterations=3", "device=cpu", *words, f"run_dir={tmp_path / 'a'}")
    run("train", f"init_from={tmp_path / 'a'}", "num_envs=32", "iterations=0", f"run_dir={tmp_path / 'b'}")
    assert RunFolder(tmp_path / "b").read_config()["ppo"]["normalize_value"]
    policy = ic.load_policy(tmp_path / "b")
    steps = ic.Collector(ic.make("cartpole", 4), policy, 3).collect()["steps"]
    value = policy.critic.step(steps["obs"][:, 0], None)[0]
    assert (value - 1000).abs().max() < 150
    torch.testing.assert_close(value, steps["value"][:, 0])
    unrolled = ic.unroll({"critic": policy.critic}, steps["obs"], {}, steps["is_init"])
    torch.testing.assert_close(unrolled["critic"].output[..., 0], steps["value"])


def test_a_shared_trunk_runs_once_and_a_separate_critic_costs_no_host_read():
    ops = {}
    for name, network, options in [
        ("shared", {"share_trunk": True}, {}),
        ("apart", {}, {}),
        ("own", {}, {"critic_cfg": {}}),
    ]:
        policy = small_policy(env := Walk(), hidden_dims=(4,) * 12, **network)
        collector, ppo, _ = train(env, policy, 1, normalize_value=True, **options)
        batch = collector.collect()
        with Meter() as meter:
            ppo.update(batch)
        ops[name] = meter.ops
        assert meter.reads == 1
    assert ops["shared"] < 0.85 * ops["apart"]


@pytest.fixture
def agent(tmp_path, monkeypatch):
    def write(config=None):
        config = config or config_like_factorys()
        if central := config["params"]["config"].get("central_value_config"):
            central["lr_schedule"] = "linear"
        (tmp_path / "agent.yaml").write_text(yaml.safe_dump(config))
        return "agent=agent.yaml"

    monkeypatch.chdir(tmp_path)
    return write


@pytest.mark.slow
def test_a_resume_in_graphs_equals_one_eager_run(agent):
    run("train", *TASK, agent(), "run_dir=a")
    run("train", *TASK, agent(), "iterations=2", "ppo.decay_iterations=4", "run_dir=b")
    run("train", "resume=b", "iterations=4", "execution=emulated")
    a, b = (RunFolder(name).load("latest", ()) for name in "ab")
    assert_same(a["policy"], b["policy"])
    assert_same(a["learners"], b["learners"])
    rates = [line["critic/learning_rate"] for line in metrics(RunFolder("a").path)]
    assert rates == pytest.approx([7e-3 * share for share in (1, 0.75, 0.5, 0.25)], rel=1e-3)


@pytest.mark.slow
@pytest.mark.long
def test_warmup_two_ranks_export_and_distillation(agent):
    run("warmup", *TASK, agent())
    done = torchrun(TESTS / "two_ranks.py", "words", *TASK, agent(), "run_dir=a")
    assert done.returncode == 0, done.stderr
    assert_same(*(torch.load(f"rank{rank}.pt")["shared"] for rank in (0, 1)))
    run("export", "run=a")
    assert main(["export", "run=a", "format=rsl_rl"]) == 2
    run(
        "train",
        *TASK,
        agent(config_like_factorys(**VARIANTS["drone"])),
        "algorithm=distillation",
        "teacher=a",
        "run_dir=b",
    )
    run("export", "run=b")


def test_a_student_gets_a_value_head_and_keeps_its_weights(agent):
    words = *TASK, agent(config_like_factorys(**VARIANTS["shared"])), "iterations=1"
    run("train", *words, "run_dir=a")
    run("train", *words, "algorithm=distillation", "teacher=a", "run_dir=b")
    run("train", *words, "init_from=b", "policy.share_trunk=true", "iterations=0", "run_dir=c")
    assert_same(*(ic.load_policy(name).actor.state_dict() for name in "bc"))


def test_without_value_bootstrap_a_time_out_is_a_termination(agent):
    run("train", *TASK, agent(config_like_factorys(value_bootstrap=False)), "num_envs=12", "iterations=1", "run_dir=a")
    config = RunFolder("a").read_config()
    assert config["finite_horizon"] and config["ppo"]["num_mini_batches"] == 6
    steps = ic.Collector(env := ic.wrap(Walk(rate=0), finite_horizon=True), small_policy(env), 6).collect()["steps"]
    assert steps["terminated"][:, 4].all() and not steps["next_value"][:, 4].any()


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({"normalize_rms_advantage": True}, "", "params.config.normalize_rms_advantage=True"),
        ({"reward_shaper": {"shift_value": 1}}, "", "reward_shaper.shift_value"),
        ({"zero_rnn_on_done": False}, "", "zero_rnn_on_done=False"),
        ({"seq_length": "four"}, "", "params.config.seq_length='four'"),
        ({"gamma": None}, "", "lacks params.config.gamma"),
        ({"tau": "high"}, "", "params.config.tau is 'high'"),
        ({}, "ppo.sequence_length=3", "does not divide"),
        ({}, "ppo.critic_cfg.gamma=0.5", "Critic setting 'gamma'"),
        ({"central": False}, "ppo.critic_cfg.learning_rate=0.1", "Drop critic_cfg"),
        ({"central": False}, "policy.critic.hidden_dims=[3]", "share_trunk=false"),
        ({}, "policy.actor.head=torch.nn:Linear", "actor.normalizer=rsl_rl"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, words, message, agent, capsys):
    assert main(["train", *TASK, agent(config_like_factorys(**changes)), *words.split(), "run_dir=a"]) == 2
    assert message in capsys.readouterr().err


def test_a_critic_that_has_learned_normalised_values_goes_on_with_them():
    losses = []
    for again in (True, False):
        policy = small_policy(env := Walk())
        train(env, policy, 1, normalize_value=True, reward_scale=30)
        losses.append(train(env, policy, 2, normalize_value=again, reward_scale=30)[2][-1]["value_loss"])
    assert losses[0] == losses[1]


def test_a_separate_critic_goes_with_a_subclass_and_an_extra_loss(caplog):
    class Shifted(ic.PPO):
        def prepare(self, batch):
            entries = super().prepare(batch)
            return entries | {"value_target": entries["value_target"] + self.shift}

    def extra(policy, minibatch):
        return (policy.gain * minibatch["new_value"] - 1).square().mean()

    policy = small_policy(env := Walk())
    policy.gain, collector = torch.nn.Parameter(torch.ones(())), ic.Collector(env, policy, 4)
    ppo = Shifted(policy, collector.fake_tensordict(), extra, "emulated", critic_cfg={}, schedule="rl_games_legacy")
    ppo.shift = 100.0
    assert ppo.update(collector.collect())["critic/value_loss"] > 9000 and policy.gain != 1
    ppo.shift = 1e30
    ppo.update(collector.collect())
    assert "gradient steps were skipped" in caplog.text
    with pytest.raises(ic.UsageError, match="reward_scale is fixed"):
        ppo.reward_scale = 2.0


def test_rsl_rls_weights_keep_their_own_normaliser_under_an_rl_games_config(agent):
    run("train", *TASK, "iterations=1", "policy.normalize_obs=true", "policy.hidden_dims=[4]", "run_dir=a")
    run("export", "run=a", "format=rsl_rl")
    run(
        "train",
        *TASK,
        agent(config_like_factorys(**VARIANTS["shared"])),
        "init_from=a/model_1.pt",
        "iterations=0",
        "run_dir=b",
    )
    assert_same(*(ic.load_policy(name).actor.step(torch.full((1, 2), 3.0), None)[0] for name in "ab"))


def test_the_saved_config_of_a_resumed_run_trains_on_mjlabs_groups(agent):
    class WithActorGroup(Walk):
        def observe(self):
            return {"actor": self.state["position"], "critic": self.state["start"]}

    config = config_like_factorys(central=False)
    config["params"] |= {"load_checkpoint": True, "load_path": "nn/last.pth"}
    run = ic.train(agent(config), "iterations=1", "run_dir=a", env=WithActorGroup())
    assert list(ic.load_policy(run).obs_groups["actor"]) == ["actor"]
