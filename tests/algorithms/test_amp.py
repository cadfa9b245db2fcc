"""Adversarial motion priors."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box
from support import GRAPH_MODES, MODES, TESTS, Meter, ScriptedEnv, Walk, assert_same, device_of, small_policy, torchrun
from support.configs import skrl_config
from support.sims import metrics, run

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.interop.skrl import convert
from isaac_collect.run.folder import RunFolder

SMALL = {"hidden_dims": [6], "replay_buffer_capacity": 50, "num_learning_epochs": 2}
WORDS = [
    *("task=support:Walk", "num_envs=6", "num_steps_per_env=4", "policy.hidden_dims=[8]", "amp.obs_group=policy"),
    *("amp.motions=walk.npz", "amp.fields=[start]", "amp.hidden_dims=[6]", "amp.replay_buffer_capacity=50"),
]


class WithMotions(ScriptedEnv):
    """With the members of Isaac Lab's AMP tasks, and those that skrl asks for."""

    num_agents, state_space = 1, None
    observation_space, amp_observation_space, action_space = (Box(-9, 9, (n,)) for n in (3, 5, 2))

    def __init__(self, num_envs=6, device="cpu", rate=0.0):
        super().__init__(*(torch.rand(2, 64, num_envs, generator=torch.Generator().manual_seed(0)) < rate), device)

    def reset(self):
        return super().reset()[0], {"amp_obs": self.obs["critic"]}

    def step(self, action):
        *result, extras = super().step(action)
        return *result, extras | {"amp_obs": self.obs["critic"]}

    def collect_reference_motions(self, count):
        return torch.tensor(np.random.normal(1, 2, (count, 5)), dtype=torch.float32)


def test_the_reward_the_loss_and_its_gradient_equal_skrls(monkeypatch):
    from skrl.agents.torch.amp import amp as module
    from skrl.utils.runner.torch import Runner

    env, settings = ic.wrap(WithMotions(), extras=["amp_obs"]), convert(skrl_config(), {})
    policy = ic.ActorCritic(env, **settings["policy"])
    collector = ic.Collector(env, policy, 5)
    ours, batch = ic.AMP(policy, collector.fake_tensordict(), **settings["amp"]), collector.collect()
    theirs = Runner(WithMotions(), skrl_config()).agent
    theirs.init()
    scaler, normalizer, inputs, rewards = theirs._amp_observation_preprocessor, ours.model.normalizer, [], []
    normalizer.var.mul_(0.03)  # so that some rows reach the clamp
    scaler.running_mean, scaler.running_variance = normalizer.mean.double(), normalizer.var.double()
    scaler.current_count.fill_(1e30)  # Theirs would move within the update, and ours moves after it.
    theirs.discriminator.act({"observations": torch.zeros(1, 5)}, role="discriminator")
    with torch.no_grad():
        ours.model.discriminator[-1].weight.mul_(25)  # and some rewards theirs
        for own, other in zip(ours.model.discriminator.parameters(), theirs.discriminator.parameters(), strict=True):
            other.copy_(own)
    scaler.register_forward_pre_hook(lambda _, given: inputs.append(given[0].clone()))
    gae = module.compute_gae
    monkeypatch.setattr(module, "compute_gae", lambda **given: (rewards.append(given["rewards"]), gae(**given))[1])
    theirs.reply_buffer.add_samples(observations=torch.randn(40, 5))

    steps, time = batch["steps"], {"timestep": 0, "timesteps": 1}
    obs = torch.cat([steps["obs"], batch["last_obs"].unsqueeze(1)], 1)
    theirs.enable_training_mode(True)
    for t in range(5):
        with torch.no_grad():
            step = {"observations": obs["policy"][:, t], "states": None, "next_states": None}
            step |= {
                "actions": theirs.act(step["observations"], None, **time)[0],
                "rewards": steps["reward"][:, t, None],
            }
            step |= dict.fromkeys(("terminated", "truncated"), steps["terminated"][:, t, None])
            following = {"next_observations": obs["policy"][:, t + 1], "infos": {"amp_obs": obs["amp_obs"][:, t + 1]}}
            theirs.record_transition(**step, **following, **time)
    theirs.update(**time)

    torch.testing.assert_close(steps["reward"] + ours.reward(batch), rewards[0][..., 0].T, atol=2e-3, rtol=1e-5)
    _, rows, past, reference = inputs
    loss, _ = ours.discriminator_loss(rows, torch.full((20,), 1 / 20), past, reference)
    assert 3 * loss.item() == pytest.approx(theirs.tracking_data["Loss / Discriminator loss"][0], rel=1e-5)
    for own, other in zip(
        torch.autograd.grad(3 * loss, ours.model.discriminator.parameters()), theirs.discriminator.parameters()
    ):
        torch.testing.assert_close(own, other.grad, rtol=1e-4, atol=1e-4)


def build(mode="eager", rnn=None, **settings):
    env = ic.wrap(WithMotions(device=device_of(mode), rate=0.15), extras=["amp_obs"])
    collector = ic.Collector(env, policy := small_policy(env, rnn), 7, execution=mode)
    return collector, ic.AMP(policy, collector.fake_tensordict(), mode, **SMALL | settings)


@pytest.mark.parametrize("mode", MODES)
def test_it_learns_to_tell_the_two_apart_and_keeps_the_latest_rows(mode):
    clip = {"frame": np.random.default_rng(0).normal(-2, 1, (40, 5))}
    collector, amp = build(mode, "gru", motions=clip, learning_rate=0.02, discriminator_gradient_penalty_scale=0.1)
    pairs = []
    for _ in range(6):
        batch = collector.collect()
        obs = torch.cat([batch["steps", "obs", "amp_obs"], batch["last_obs", "amp_obs"][:, None]], 1)
        goes_on = ~(batch["steps", "terminated"] | batch["steps", "truncated"])
        pairs += [obs[n, t : t + 2].flatten().tolist() for n, t in goes_on.nonzero().tolist()]
        with Meter() as meter:
            reward, stats = amp.reward(batch), amp.update(batch)
        torch.testing.assert_close(reward.mean(1), (reward * goes_on).sum(1) / goes_on.sum(1))
    assert sorted(amp._replay[:-1].tolist()) == sorted(pairs[-50:]) and meter.reads == 1
    assert stats["reference_logit"] > 0.3 and stats["policy_logit"] < -0.3 and stats["style_reward"] < 0.6


def test_no_transition_spans_two_clips_or_two_files(tmp_path):
    frames = np.arange(9.0)[:, None].repeat(5, 1)
    header = "Take,a,b,c,d,e\n"
    (tmp_path / "a.csv").write_text(header + "".join(f"{take}{f',{i}' * 5}\n" for i, take in enumerate("xxxyyyyxx")))
    np.savez(tmp_path / "b.npz", take=np.zeros(3), pose=frames[:3] + 20)
    with pytest.warns(UserWarning, match="clip that starts in row 7"):
        reference = build(motions=[tmp_path / "a.csv", tmp_path / "b.npz"], clips="take", stride=2)[1].reference
    assert reference[:, [0, 5]].tolist() == [[0, 2], [3, 5], [4, 6], [20, 22]]


def test_named_terms_are_matched_by_name():
    class Terms(Walk):
        def observe(self):
            return {
                "policy": self.state["position"],
                "amp_obs": {"b": self.state["start"], "a": self.state["start"][:, :1]},
            }

    fake = ic.Collector(env := Terms(), policy := small_policy(env), 3).fake_tensordict()
    clip = {"a": torch.zeros(2), "other": torch.zeros(2, 9), "b": torch.ones(2, 2)}
    assert ic.AMP(policy, fake, motions=clip, transitions=False, **SMALL).reference.tolist() == [[1, 1, 0]] * 2
    with pytest.raises(ic.UsageError, match=r"field 'b' is 3 wide, and the observation 'amp_obs\.b' is 2"):
        ic.AMP(policy, fake, motions=clip | {"b": torch.ones(2, 3)})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("walk.npz", start=np.linspace(0, 1, 18).reshape(9, 2), wide=np.zeros((9, 3)), fps=30)
    return tmp_path


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.slow
def test_one_file_gives_motions_and_starts_and_a_resume_in_graphs_equals_one_eager_run(mode, folder):
    words = *WORDS, "resets.path=walk.npz", "resets.fields=[start]", "amp.save_replay_buffer=true"
    words += (f"device={device_of(mode)}",)
    run("train", *words, "iterations=3", f"execution={'eager' if mode == 'emulated' else mode}", "run_dir=a")
    run("train", *words, "iterations=1", "run_dir=b")
    run("train", "resume=b", "iterations=3", f"execution={mode}")
    run("train", "init_from=b", "num_envs=6", "iterations=0", "run_dir=c")
    assert main(["train", "resume=b", "iterations=4", "amp.hidden_dims=[7]"]) == 2
    a, b, c = (RunFolder(name).load("latest", ()) for name in "abc")
    assert_same(a["policy"], b["policy"])
    assert_same(a["learners"], b["learners"])
    assert_same(a["learners"]["amp"]["model"], c["learners"]["amp"]["model"])
    assert metrics(folder / "b")[-1]["amp/style_reward"] > 0


def test_an_skrl_config_trains_on_the_envs_own_motions(folder):
    Path("agent.yaml").write_text(yaml.safe_dump(skrl_config()))
    run("train", "task=test_amp:WithMotions", "num_envs=6", "device=cpu", "agent=agent.yaml", "run_dir=a")
    assert [line["action_std"] for line in metrics(folder / "a")] == pytest.approx([np.exp(-1.5)] * 2)
    other = copy.deepcopy(skrl_config())
    other["agent"]["learning_rate_scheduler"] = "StepLR"
    with pytest.raises(ic.UsageError, match=r"agent\.learning_rate_scheduler='StepLR'"):
        convert(other, {})


@pytest.mark.slow
def test_warmup_two_ranks_and_export(folder):
    run("warmup", *WORDS, "device=cpu")
    script = TESTS / "two_ranks.py"
    done = torchrun(script, "words", *WORDS, "device=cpu", "iterations=2", "run_dir=a")
    assert done.returncode == 0, done.stderr
    assert_same(*(torch.load(f"rank{rank}.pt")["shared"] for rank in (0, 1)))
    Path("walk.npz").unlink()
    run("export", "run=a")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("amp.fields=[start,wide]", "the fields start (2), wide (3) are 5 wide, and the observation 'policy' is 2"),
        ("amp.fields=null", "the fields start (2), wide (3) are 5 wide"),
        ("amp.motions=gone.npz", "gone.npz does not exist"),
        ("amp.motions=env amp.fields=null", "no collect_reference_motions"),
        ("amp.stride=9", "no clip of more than 9 frames"),
        ("amp.obs_group=amp_obs", "extras=[amp_obs]"),
        ("amp.style_scale=1", "style_reward_scale"),
    ],
)
def test_bad_motions_are_refused_before_training(words, message, folder, capsys):
    assert main(["train", *WORDS, *words.split(), "run_dir=a"]) == 2
    assert message in capsys.readouterr().err and not Path("a/metrics.jsonl").exists()
