"""Symmetry, distillation, RND and the Beta distribution, in what rsl_rl cannot do and from the command line."""

import shutil

import pytest
import torch
from gymnasium.spaces import Discrete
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
)
from support.sims import metrics, run
from support.symmetry import SIGNS, SYMMETRY, mirror

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.policy.bounded import Beta
from isaac_collect.run.folder import RunFolder

STILL = {"learning_rate": 0.0, "schedule": "fixed", "num_learning_epochs": 1, "num_mini_batches": 1}


def slowly(network, group, steps, change=lambda x: x):
    """[N, T, outputs]: one env and one step at a time, with new memory for each episode."""
    slow, outputs = SlowNetwork(network, group), []
    for env in range(len(steps)):
        for t in range(steps.shape[1]):
            state = None if steps["is_init"][env, t] else state  # noqa: F821
            output, state = slow({group: change(steps["obs", group][:, t])}, env, state)
            outputs.append(output)
    return torch.stack(outputs).unflatten(0, steps.shape).float().to(steps.device)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rnn", ["lstm", "gru"])
def test_recurrent_symmetry_equals_a_slow_run_over_each_whole_mirrored_episode(rnn, mode):
    env = ScriptedEnv.random(rate=0.06, device=device_of(mode))
    policy = small_policy(env, rnn, rnn_num_layers=2)
    collector = ic.Collector(env, policy, 4, execution=mode)
    options = STILL | {"use_clipped_value_loss": False, "clip_param": 50.0}
    ppo, rollouts = ic.PPO(policy, collector.fake_tensordict(), execution=mode, symmetry_cfg=SYMMETRY, **options), []
    for _ in range(3):
        stats = ppo.update(batch := collector.collect())
        rollouts.append(batch["steps"].clone())
    steps, (advantage, target) = torch.cat(rollouts, 1), ic.shifted_gae(batch, 0.99, 0.95)
    assert not rollouts[-1]["is_init"][:, 0].all() and rollouts[-1]["is_init"].any()
    changes = [lambda x: x, *(lambda x, sign=sign: sign * x.flip(-1) for sign in SIGNS)]
    means = torch.stack([slowly(policy.actor, "policy", steps, change)[:, -4:] for change in changes])
    values = torch.stack([slowly(policy.critic, "critic", steps, change)[:, -4:, 0] for change in changes])
    actions = torch.stack([change(rollouts[-1]["action"]) for change in changes])
    ratio = (torch.distributions.Normal(means, 1.0).log_prob(actions).sum(-1) - rollouts[-1]["log_prob"]).exp()
    advantage = (advantage - advantage.mean()) / advantage.std()
    expected = {
        "symmetry_loss": (means[1:] - torch.stack([change(means[0]) for change in changes[1:]])).square().mean(),
        "value_loss": (values - target).square().mean(),
        "surrogate_loss": -torch.minimum(advantage * ratio, advantage * ratio.clamp(max=51)).mean(),
    }
    assert {name: stats[name] for name in expected} == pytest.approx(
        {k: float(x) for k, x in expected.items()}, abs=1e-5
    )


def swapped(env, obs, actions):
    return tuple(x[torch.arange(len(x)).roll(len(actions))] for x in mirror(env, obs, actions))


def in_place(env, obs, actions):
    result = mirror(env, obs, actions)
    obs["policy"].neg_()
    return result


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (swapped, "swapped does not return the originals of the group 'policy' first"),
        (in_place, "changes the group 'policy' in place"),
        (lambda env, obs, actions: (obs, actions), r"of shape \[5, 3\] into \[5, 3\]"),
        (lambda env, obs, actions: (obs.repeat(2), actions.repeat(2, 1)[:, :1]), r"the actions of shape \[5, 2\]"),
        (lambda env, obs, actions: obs, "returns a TensorDict"),
        (lambda obs: obs, "keywords env, obs and actions"),
        (
            lambda env, obs, actions: (None if obs is None else obs.repeat(2), torch.cat([actions, actions.abs()])),
            "linearly",
        ),
        (None, "data_augmentation_func has no default"),
    ],
)
def test_a_bad_mirror_function_is_refused_before_training(function, message):
    env = ScriptedEnv.random()
    fake = ic.Collector(env, policy := small_policy(env), 3).fake_tensordict()
    with pytest.raises(ic.UsageError, match=message):
        ic.PPO(policy, fake, symmetry_cfg=SYMMETRY | {"data_augmentation_func": function})


@pytest.mark.parametrize("mode", MODES)
def test_a_recurrent_teacher_and_student_follow_whole_episodes_and_skip_broken_steps(mode):
    env = ScriptedEnv.random(rate=0.06, image=True, device=device_of(mode))
    teacher = small_policy(env, "lstm", 1, obs_groups={"actor": ["critic"]})
    student = small_policy(env, "gru", critic=False, obs_groups={"actor": ["policy", "camera"]})
    settings = {"learning_rate": 0.0, "num_learning_epochs": 3, "gradient_length": 3}  # Some steps span two epochs.
    collector = ic.Collector(env, student, 4, execution=mode)
    learner, rollouts = (
        ic.Distillation(student, collector.fake_tensordict(), mode, teacher=teacher, **settings),
        [],
    )
    for _ in range(3):
        stats = learner.update(batch := collector.collect())
        rollouts.append(batch["steps"].clone())
    labels = slowly(teacher.actor, "critic", torch.cat(rollouts, 1))[:, -4:]
    assert stats["behavior_loss"] == pytest.approx(
        float((rollouts[-1]["action_params"] - labels).square().mean()), abs=1e-5
    )
    batch = collector.collect().clone()
    batch["steps", "obs", "critic"][2, 1, 0] = torch.nan
    assert learner.update(batch)["skipped_updates"] == 0 == learner.update(collector.collect())["skipped_updates"]


def test_a_cnn_with_batch_norm_teaches_a_gru():
    env = Walk(32, image=True, limit=20)
    teacher = small_policy(env, cnn={"norm": "batch"}, obs_groups={"actor": ["camera"]})
    collector = ic.Collector(env, teacher, 8)
    ppo = ic.PPO(teacher, collector.fake_tensordict(), num_learning_epochs=1)
    batch = collector.collect()
    assert ppo.update(batch)["first_ratio_error"] < 1e-5
    convolution, norm = list(teacher.actor.cnns[0])[:2]
    features = convolution(batch["steps", "obs", "camera"].flatten(0, 1) / 255)
    assert not torch.allclose(norm.running_mean, torch.zeros(16)) and norm.num_batches_tracked == 1
    torch.testing.assert_close(norm.running_var, features.var((0, 2, 3), unbiased=False))
    student = small_policy(env, "gru", critic=False)
    collector = ic.Collector(env, student, 8)
    learner = ic.Distillation(
        student, collector.fake_tensordict(), teacher=teacher, gradient_length=2, learning_rate=0.02
    )
    losses = [learner.update(collector.collect())["behavior_loss"] for _ in range(15)]
    assert losses[-1] < losses[0] / 4


def test_beta_samples_follow_torchs_distribution():
    beta, params = Beta((3,), (-2.0, 0.5)), torch.tensor([-9.0, 0.3, 30.0, -9.0, 4.0, 1.0]).expand(40_000, 6)
    noise = torch.empty(len(params), beta.size)
    beta.fill_noise(noise, torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    theirs = torch.distributions.Beta(*(torch.nn.functional.softplus(params) + 1).chunk(2, -1))
    levels = torch.linspace(0.01, 0.99, 25)
    found, expected = ((beta.sample(params, noise) + 2) / 2.5).quantile(levels, 0), theirs.sample().quantile(levels, 0)
    torch.testing.assert_close(found, expected, atol=0.012, rtol=0)
    other = torch.distributions.Beta(*(torch.nn.functional.softplus(params[0] / 2) + 1).chunk(2, -1))
    kl = torch.distributions.kl_divergence(theirs, other)[0].sum()
    torch.testing.assert_close((beta.kl(params[0], None, params[0] / 2), beta.std(params)), (kl, 2.5 * theirs.stddev))


@pytest.mark.parametrize("mode", ["eager", "emulated"])
def test_each_update_reads_the_device_once(mode):
    env = Walk()
    policy, student = small_policy(env, "gru", distribution="beta"), small_policy(env, "gru", critic=False)
    collectors = [ic.Collector(env, each, 6) for each in (policy, policy, student)]
    fakes = [collector.fake_tensordict() for collector in collectors]
    rnd = ic.RND(policy, fakes[1], mode, weight=1.0, reward_normalization=True, state_normalization=True)
    ppo = ic.PPO(policy, fakes[0], execution=mode, symmetry_cfg=SYMMETRY, num_learning_epochs=1)
    rnd.capture()
    for learner, collector in zip(
        (ppo, rnd, ic.Distillation(student, fakes[2], mode, teacher=small_policy(env, "lstm"))), collectors
    ):
        batch = collector.collect()
        with Meter() as meter:
            rnd.reward(batch)
            learner.update(batch)
        assert meter.reads == 1


SMALL = ["task=support:Walk", "num_envs=6", "num_steps_per_env=4", "policy.hidden_dims=[8]", "policy.rnn_hidden_dim=4"]
EXTENDED = [
    *("policy=lstm", "policy.distribution=beta", "ppo.num_learning_epochs=1", "ppo.num_mini_batches=2"),
    *(
        f"ppo.symmetry_cfg.{name}={value}"
        for name, value in (SYMMETRY | {"data_augmentation_func": f"{__name__}:mirror"}).items()
    ),
    "ppo.rnd_cfg={weight:0.5,reward_normalization:true,state_normalization:true}",
    "ppo.rnd_cfg.weight_schedule={mode:linear,initial_step:0,final_step:32,final_value:0.1}",
]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    network = (
        "policy=lstm",
        "policy.activation=tanh",
        "policy.obs_groups.actor=[policy,start]",
        "policy.normalize_obs=true",
    )
    run("train", *SMALL, *network, "iterations=1", "device=cpu", f"run_dir={folder}")
    return folder


def words_for(algorithm, teacher):
    return EXTENDED if algorithm == "ppo" else ["algorithm=distillation", f"teacher={teacher}", "policy=gru"]


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("algorithm", ["ppo", "distillation"])
@pytest.mark.slow
def test_a_resume_in_graphs_equals_one_eager_run(algorithm, mode, teacher, tmp_path):
    words = *SMALL, *words_for(algorithm, shutil.copytree(teacher, tmp_path / "teacher")), f"device={device_of(mode)}"
    run(
        "train",
        *words,
        "iterations=4",
        f"execution={'eager' if mode == 'emulated' else mode}",
        f"run_dir={tmp_path / 'a'}",
    )
    again = *words, "resume=auto", f"run_dir={tmp_path / 'b'}"
    run("train", *again, "iterations=2")
    shutil.rmtree(tmp_path / "teacher")
    run("train", *again, "iterations=4", f"execution={mode}")
    a, b = (RunFolder(tmp_path / name).load("latest", ()) for name in "ab")
    assert_same(a["policy"], b["policy"])
    assert_same(a["learners"], b["learners"])
    last = metrics(tmp_path / "b")[-1]
    assert last["behavior_loss"] > 0 if algorithm == "distillation" else last["rnd/weight"] == pytest.approx(0.3)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "distillation"])
def test_warmup_two_ranks_play_and_export(algorithm, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = *SMALL, *words_for(algorithm, teacher), "device=cpu"
    run("warmup", *words)
    done = torchrun(TESTS / "two_ranks.py", "words", *words, "iterations=2", "run_dir=a")
    assert done.returncode == 0, done.stderr
    assert_same(*(torch.load(f"rank{rank}.pt")["shared"] for rank in (0, 1)))
    run("play", "run=a")
    run("export", "run=a")


def test_a_student_is_fine_tuned_with_a_fresh_critic(teacher, tmp_path):
    run("train", *SMALL, *words_for("distillation", teacher), "iterations=1", f"run_dir={tmp_path / 'student'}")
    tuning = "num_envs=6", "iterations=1", "ppo.learning_rate=0", "ppo.schedule=fixed"
    run("train", f"init_from={tmp_path / 'student'}", *tuning, f"run_dir={tmp_path / 'tuned'}")
    student, tuned = (ic.load_policy(tmp_path / name) for name in ("student", "tuned"))
    assert student.critic is None and not tuned.critic.recurrent and metrics(tmp_path / "tuned")[0]["value_loss"] > 0
    assert_same(student.actor.state_dict(), tuned.actor.state_dict())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algorithm=distillation", "needs a teacher"),
        ("algorithm=distillation teacher=nowhere", "nowhere does not exist"),
        ("teacher={}", "Add algorithm=distillation"),
        ("algorithm=distillation teacher={} policy.obs_groups.teacher=[start]", "policy.obs_groups.teacher"),
        ("algorithm=distillation teacher={} distillation.gradient_length=5", "only 4 steps"),
        ("algorithm=distillation teacher={} ppo.gamma=0.9", "ppo.gamma has no effect"),
        ("ppo.symmetry_cfg.use_mirror_loss=true", "data_augmentation_func"),
        ("ppo.rnd_cfg.weight_schedule.mode=step", "final_step"),
        ("policy.action_range=[0,1]", "distribution=beta"),
    ],
)
def test_bad_settings_are_refused_before_training(words, message, teacher, tmp_path, capsys):
    assert main(["train", *SMALL, *words.format(teacher).split(), f"run_dir={tmp_path / 'run'}"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run/metrics.jsonl").exists()


def test_a_teacher_of_the_wrong_kind_is_refused_in_python():
    student = small_policy(env := Walk(), critic=False)
    fake = ic.Collector(env, student, 3).fake_tensordict()
    others = {
        "needs a trained": None,
        "teacher reads": ScriptedEnv.random(),
        "teacher acts": Walk(action_space=Discrete(2)),
    }
    for message, other in others.items():
        with pytest.raises(ic.UsageError, match=message):
            ic.Distillation(student, fake, teacher=other and small_policy(other))
