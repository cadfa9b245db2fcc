"""SAC against rsl_rl 6.1's, and its replay buffer against a list of everything that happened."""

import copy
import inspect
import math
import re
from dataclasses import replace

import pytest
import torch
from gymnasium.spaces import Box
from support import GRAPH_MODES, MODES, TESTS, Meter, ScriptedEnv, Walk, assert_same, device_of, torchrun
from support.sims import metrics, run
from support.symmetry import SYMMETRY
from tensordict import TensorDict

import isaac_collect as ic
from benchmarks.peer_sac import OurSac, RslSac
from benchmarks.workloads import WORKLOADS, DriftEnv
from isaac_collect.algorithms.sac_config import SACConfig
from isaac_collect.cli.main import main
from isaac_collect.learn.replay import ReplayBuffer
from isaac_collect.run.folder import RunFolder
from isaac_collect.utils.tensors import nest

SMALL = {"batch_size": 16, "num_warmup_transitions": 0, "replay_buffer_capacity": 600, "num_updates": 1}
UNUSUAL = SMALL | {
    "gamma": 0.83,
    "tau": 0.13,
    "init_alpha": 0.21,
    "target_entropy_std": 0.4,
    "num_bins": 11,
    "value_range": (-2.0, 3.0),
}
UNUSUAL |= {"optimizer": "sgd", "actor_learning_rate": 0.07, "critic_learning_rate": 0.11, "alpha_learning_rate": 0.03}
RANGE = [[-1.0, -0.2], [0.5, 0.9]]


def mirror(env, obs, actions):
    return None if obs is None else torch.cat([obs, -obs]), None if actions is None else torch.cat([actions, -actions])


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *(pytest.param(*getattr(m, "values", [m]), {}, marks=getattr(m, "marks", ())) for m in MODES),
        ("eager", {"critic_loss_type": "mse", "num_critics": 3, "max_grad_norm": 0.3, "weight_decay": 0.05}),
        (
            "eager",
            {"learning_rate_schedule": "cosine", "num_schedule_updates": 3, "reward_normalization_max_return": 0.7},
        ),
        ("eager", {"residual": False, "symmetry_cfg": SYMMETRY | {"data_augmentation_func": mirror}}),
    ],
)
def test_three_updates_equal_rsl_rls(mode, options, monkeypatch):
    """rsl_rl gets our weights, actions, minibatches and noise, and measures entropy in our units."""
    from rsl_rl.algorithms.sac import _Batch

    ends = torch.rand(64, 6, generator=torch.Generator().manual_seed(0)) < 0.25
    no_time_outs = torch.zeros_like(ends)  # At one, rsl_rl's reward scale starts a new return, and ours goes on.
    envs = [ic.wrap(ScriptedEnv(ends, no_time_outs, device_of(mode))) for _ in range(2)]
    options = UNUSUAL | {"reward_normalization_max_return": 2.0} | options
    torch.manual_seed(0)
    ours = OurSac(envs[0], 5, (6, 6), RANGE, execution=mode, **options)
    peer = RslSac(envs[1], 5, (6, 6), RANGE, use_cuda_graph=False, **copy.deepcopy(options))
    sac, theirs = ours.algorithm, peer.algorithm
    sample = theirs._sample_actions

    def in_unit_range(obs):
        action, log_prob = sample(obs)
        return action, log_prob + math.log(0.75 * 0.55)

    theirs._sample_actions = in_unit_range
    pairs = [
        (ours.policy.actor, theirs.actor),
        (sac.model.critics, theirs.critics),
        (sac.model.targets, theirs.target_critics),
    ]
    for own, other in pairs:
        other.load_state_dict(own.state_dict())
    before, act = copy.deepcopy(ours.policy.state_dict()), theirs.act
    for update in range(3):
        ours.collect()
        stats, samples, actions = ours.update(), sac._samples, iter(ours.batch["steps", "action"].unbind(1))
        theirs.act = lambda obs, actions=actions: act(obs).copy_(next(actions))
        peer.collect()
        obs, after = (TensorDict(nest(samples.obs(which)), [len(samples.reward)]).clone() for which in (0, 1))
        action = ours.policy.actor.distribution.from_unit(samples.action)
        drawn = _Batch(obs, action, samples.reward.clone(), after, samples.discount)
        theirs._sample_batch = lambda drawn=drawn: drawn
        noises = list(samples.noise[update % 2 :])
        with monkeypatch.context() as patch:
            patch.setattr(torch, "randn_like", lambda x, noises=noises: noises.pop(0).repeat(2, 1)[: len(x)])
            losses = theirs.update()[0]
        assert {name: stats[f"{name}_loss"] for name in losses} == pytest.approx(losses, abs=1e-5, rel=1e-5)
    for own, other in pairs:
        found = {name: x for name, x in own.state_dict().items() if "num_batches" not in name}
        torch.testing.assert_close(found, {name: other.state_dict()[name] for name in found}, atol=1e-5, rtol=1e-5)
    assert stats["alpha"] == pytest.approx(float(theirs.log_alpha.detach().exp())) != 0.21
    assert max((x - before[name]).abs().max() for name, x in ours.policy.named_parameters()) > 1e-3


def test_our_defaults_are_rsl_rls():
    from rsl_rl.algorithms import SAC

    theirs, ours = inspect.signature(SAC).parameters, vars(SACConfig(num_updates=16))
    shared = ours.keys() & theirs.keys()
    assert len(shared) == 29 and all(ours[name] == theirs[name].default for name in shared)


def slow_transition(history, t, env, first_final, steps, gamma):
    """From whole batches with every next observation. None if the step is of no use."""
    reward, last = 0.0, None
    for k in range(t, min(t + steps, len(history))):
        step = history[k][env]
        if not step["usable"] or (step["truncated"] and k < first_final[env]):
            break
        reward, last = reward + gamma ** (k - t) * step["reward"], k
        if step["terminated"] or step["truncated"]:
            break
    if last is None:
        return None
    end = history[last][env]
    return reward, 0.0 if end["terminated"] else gamma ** (last + 1 - t), end["next"]


@pytest.mark.parametrize("seed", range(8))
def test_replay_equals_a_slow_reference_over_ends_time_outs_faults_and_wrap_around(seed):
    length, steps, has_final, limit = 1 + seed % 5, 1 + seed % 4, seed % 4 != 3, [None, 2][seed % 2]
    env = ScriptedEnv.random(4, seed=seed, rate=0.2)
    env.tamper = lambda env: env.obs["critic"][1].fill_(math.nan) if env.time % 11 == 5 else None
    policy = ic.ActorCritic(env, (4,), critic=False, distribution="squashed")
    collector = ic.Collector(env, policy, length, final_obs="all" if has_final else "early")
    replay = ReplayBuffer(4 * 13, 4, policy.spec.obs, 2, limit, torch.device("cpu"))
    history, discounts, checked = [], 0.7 ** torch.arange(steps + 1.0), 0
    for rollout in range(40 // length):
        if rollout == 4:  # The step before a new start loses its successor.
            collector.restart(False)
            for step in history[-1]:
                step["usable"] &= step["terminated"] or step["truncated"]
        batch = collector.collect()
        replay.add(batch, batch["steps", "action"])
        for t, truth in enumerate(env.history[-length:]):
            history.append([])
            for n, step in enumerate(batch["steps"][:, t].clone()):
                own = {name: step[name].item() for name in ("reward", "terminated", "truncated")}
                done, faulty = own["terminated"] or own["truncated"], n == 1 and (len(history) - 1) % 11 == 5
                usable = bool(step["valid"] and step["obs", "critic"].isfinite().all()) and (done or not faulty)
                own |= {"usable": usable, "next": truth["successor"]["critic"][n], "step": step}
                history[-1].append(own)
        time_outs = [[t for t, row in enumerate(history) if row[n]["truncated"]] for n in range(4)]
        first_final = [own[-replay._slots] if len(own) >= replay._slots else 0 for own in time_outs]
        times, envs = torch.cartesian_prod(torch.arange(max(0, len(history) - 13), len(history)), torch.arange(4)).T
        found = replay.starting_at(times % replay.rows, envs, discounts)
        for i, (t, n) in enumerate(zip(times.tolist(), envs.tolist())):
            expected = slow_transition(history, t, n, first_final, steps, 0.7)
            assert found.is_usable[i] == (expected is not None)
            if expected:
                checked += 1
                assert [found.reward[i], found.discount[i]] == pytest.approx(expected[:2], abs=1e-6)
                assert torch.equal(found.obs["critic",][0, i], history[t][n]["step"]["obs", "critic"])
                assert not expected[1] or torch.equal(found.obs["critic",][1, i], expected[2])
                assert (found.action[i] - history[t][n]["step"]["action"]).abs().max() < 1.6e-5
    drawn = replay.sample(20_000, discounts, torch.Generator().manual_seed(0))
    values, counts = drawn.obs["critic",][0, drawn.is_usable, 0].unique(return_counts=True)
    assert torch.equal(values, found.obs["critic",][0, found.is_usable, 0].sort().values) and checked > 200
    assert counts.max() < 1.45 * counts.min() and drawn.is_usable.float().mean() > 0.95


@pytest.mark.parametrize("width", [48, 310])
def test_the_buffer_takes_at_most_55_percent_of_rsl_rls_bytes(width):
    workload, sizes = replace(WORKLOADS["legged-mlp"], envs=16, obs=width), []
    for kind in (OurSac, RslSac):
        trainer = kind(ic.wrap(DriftEnv(workload)), 1, (4,), [-1, 1], **SMALL | {"replay_buffer_capacity": 16_000})
        trainer.collect()
        sizes.append(trainer.replay_bytes())
    assert sizes[0] <= 0.55 * sizes[1]


def test_exploration_is_uniform_at_first_and_then_holds_its_noise():
    trainer = OurSac(
        Walk(512, action_space=Box(-3, 1, (2,)), rate=0, limit=99),
        32,
        (4,),
        **SMALL | {"num_warmup_transitions": 100, "replay_buffer_capacity": 20_000},
    )
    trainer.collect()
    levels = torch.linspace(0, 1, 9)
    torch.testing.assert_close(trainer.batch["steps", "action"].quantile(levels), 4 * levels - 3, atol=0.05, rtol=0)
    trainer.update()
    distribution, noise, generator = trainer.policy.actor.distribution, torch.zeros(2000, 5), torch.Generator()
    normals = torch.stack([(distribution.fill_noise(noise, generator), noise[:, 0].clone())[1] for _ in range(200)])
    chances = torch.arange(1.0, 17) ** -2
    mean_hold = (chances * torch.arange(1, 17)).sum() / chances.sum()
    assert not distribution.acts_at_random and normals.std().item() == pytest.approx(1, abs=0.02)
    assert (normals.diff(dim=0) != 0).float().mean().item() == pytest.approx(1 / mean_hold.item(), abs=0.01)


@pytest.mark.parametrize("mode", ["eager", "emulated"])
def test_an_iteration_reads_the_device_twice(mode):
    trainer = OurSac(Walk(), 3, (4,), execution=mode, **SMALL | {"num_updates": 5})
    for _ in range(2):
        with Meter() as meter:
            trainer.collect()
            trainer.update()
    assert meter.reads == 2


WORDS = [
    *("task=support:Walk", "algorithm=sac", "num_envs=6", "num_steps_per_env=2", "policy.hidden_dims=[8]"),
    *("sac.batch_size=8", "sac.num_warmup_transitions=20", "sac.replay_buffer_capacity=40", "sac.num_updates=3"),
    *("policy.obs_groups.critic=[policy,start]", "policy.normalize_obs=true"),
]


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.slow
def test_a_resume_with_the_buffer_equals_one_run_and_one_without_refills_it(mode, tmp_path, capsys):
    words = *WORDS, f"device={device_of(mode)}", "sac.save_replay_buffer=true", "resume=auto"
    run("train", *words, "iterations=7", f"run_dir={tmp_path / 'a'}")
    assert "squashed Gaussian [2] from [-1] to [1]" in capsys.readouterr().out
    run("train", *words, "iterations=4", f"run_dir={tmp_path / 'b'}")
    run(
        "train",
        *words,
        "iterations=7",
        f"run_dir={tmp_path / 'b'}",
        f"execution={mode}",
        "sac.save_replay_buffer=false",
    )
    a, b = (RunFolder(tmp_path / name).load("latest", ()) for name in "ab")
    assert_same(a["policy"], b["policy"])
    assert_same(a["learners"], b["learners"])
    assert [(line["iteration"], line["steps"]) for line in metrics(tmp_path / "a")] == [(7, 84)]
    run("train", f"resume={tmp_path / 'b'}", "iterations=9", "log_interval=1", "execution=auto")
    assert ["critic_loss" in line for line in metrics(tmp_path / "b")[-2:]] == [False, True]
    assert "no replay buffer" in capsys.readouterr().out


@pytest.mark.slow
def test_warmup_two_ranks_play_evaluate_export_and_fine_tuning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "starts.csv").write_text("a,b\n0.1,0.2\n0.3,0.4\n")
    words = *WORDS, "device=cpu", "resets.path=starts.csv", "resets.fields={start:[a,b]}"
    words += ("sac.symmetry_cfg={data_augmentation_func:'support.symmetry:mirror',use_data_augmentation:true}",)
    run("warmup", *words)
    done = torchrun(TESTS / "two_ranks.py", "words", *words, "iterations=4", "run_dir=a")
    assert done.returncode == 0, done.stderr
    assert_same(*(torch.load(f"rank{rank}.pt")["shared"] for rank in (0, 1)))
    for command in ("play", "evaluate", "export"):
        run(command, "run=a")
    run("train", *WORDS, "init_from=a", "iterations=0", "run_dir=b")
    assert_same(*(RunFolder(name).load("latest", ())["learners"]["sac"]["model"] for name in "ab"))


@pytest.mark.slow
def test_a_run_with_a_saved_buffer_goes_on_with_more_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warm_up = "sac.save_replay_buffer=true", "sac.num_warmup_transitions=36"
    run("train", *WORDS, "device=cpu", *warm_up, "iterations=4", "run_dir=a")
    done = torchrun(TESTS / "two_ranks.py", "words", "resume=a", "iterations=9")
    assert done.returncode == 0, done.stderr
    assert_same(*(torch.load(f"rank{rank}.pt")["shared"] for rank in (0, 1)))


@pytest.mark.slow
def test_it_learns_to_walk_home():
    torch.manual_seed(0)
    rates = {f"{name}_learning_rate": 0.01 for name in ("actor", "critic", "alpha")}
    settings = (
        SMALL | rates | {"batch_size": 64, "num_updates": 8, "replay_buffer_capacity": 9000, "tau": 0.1, "gamma": 0.7}
    )
    trainer, rewards = OurSac(Walk(32, limit=12, rate=0), 6, (16,), **settings), []
    for _ in range(50):
        trainer.collect()
        trainer.update()
        rewards.append(trainer.batch["steps", "reward"].mean())
    assert rewards[-1] > -0.08 > -0.25 > rewards[1], rewards


def stored(folder):
    config = RunFolder(folder).read_config()
    return config["sac"]["preset"], config["sac"]["gamma"], math.log(config["policy"]["std_range"][0])


def test_the_preset_halves_the_rate_over_the_run_and_stays_with_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(
        "train",
        *WORDS,
        "sac.preset=flash_sac",
        "sac.critic_learning_rate=0.004",
        "log_interval=1",
        "iterations=5",
        "run_dir=a",
    )
    assert stored("a") == ("flash_sac", 0.99, pytest.approx(-10))
    twin = torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD([torch.zeros(1)], 0.004), 4 * 3, 0.002)
    expected = []
    for _ in range(4 * 3):  # The second of five rollouts ends the warm-up.
        expected.append(twin.get_last_lr()[0])
        twin.optimizer.step()
        twin.step()
    assert [line["learning_rate"] for line in metrics(tmp_path / "a")[1:]] == pytest.approx(expected[2::3])
    assert main(["train", "resume=a", "sac.preset=rsl_rl"]) == 2
    assert "sac.preset is fixed" in capsys.readouterr().err

    run("train", "init_from=a", "num_envs=6", "iterations=0", "run_dir=same")
    run("train", "init_from=a", "num_envs=6", "iterations=0", "sac.preset=rsl_rl", "run_dir=other")
    run("train", *WORDS, "sac.preset=flash_sac", "sac.gamma=0.7", "iterations=2", "run_dir=typed")
    assert [stored(name)[:2] for name in ("same", "other", "typed")] == [
        ("flash_sac", 0.99),
        ("rsl_rl", 0.98),
        ("flash_sac", 0.7),
    ]
    assert RunFolder("other").read_config()["sac"]["batch_size"] == 8


class Flashy(ic.SAC):
    defaults = {"sac": {"preset": "flash_sac", "gamma": 0.6}}


class Jointed(Walk):
    """Its actions have no bounds, and reach its joints' limits at 2 and 3."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, action_space=Box(-math.inf, math.inf, (2,)))
        ic.wrap(self).action_reach = lambda: torch.tensor([2.0, 3.0]).numpy()


def test_a_subclass_picks_a_preset_and_wins_over_it(tmp_path):
    run("train", *WORDS, f"algorithm={__name__}:Flashy", "iterations=2", f"run_dir={tmp_path}")
    assert stored(tmp_path) == ("flash_sac", 0.6, pytest.approx(-10))


def test_bounds_from_the_joints_last_through_a_restart_and_onto_another_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = *WORDS, f"task={__name__}:Jointed", "policy.action_range=joint_limits", "resume=auto", "run_dir=a"
    run("train", *job, "iterations=1")
    run("train", *job, "iterations=2")
    run("train", *WORDS, "init_from=a", f"task={__name__}:unbounded", "iterations=0", "run_dir=b")
    for name in "ab":
        assert RunFolder(name).read_config()["policy"]["action_range"] == [[-2, -3], [2, 3]]


def test_the_preset_is_a_keyword_too():
    trainer = OurSac(Walk(), 3, (4,), **SMALL | {"preset": "flash_sac", "num_schedule_updates": 7, "gamma": 0.6})
    assert trainer.algorithm.config.gamma == 0.6
    # FlashSAC steps the schedules of the actor and the temperature only on their own updates, which are every other.
    assert trainer.algorithm.config.learning_rates(7) == pytest.approx((2.25e-4, 1.5e-4, 2.25e-4))
    with pytest.raises(ic.UsageError, match="num_schedule_updates"):
        OurSac(Walk(), 3, (4,), **SMALL | {"preset": "flash_sac"})


def unbounded(num_envs, device):
    return Walk(num_envs, action_space=Box(-math.inf, math.inf, (2,)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("policy=gru", "recurrent"),
        ("task=cartpole env.discrete=true", "continuous actions"),
        (f"task={__name__}:unbounded", r"policy.action_range=\[lowest"),
        ("policy.action_range=[-2,2]", "never ran"),
        ("policy.action_range=[[0,0,0],1]", "a list of 2"),
        ("sac.replay_buffer_capacity=1000000000000000", r"GiB.*Set replay_buffer_capacity=\d+\."),
        ("sac.replay_buffer_capacity=10", "replay_buffer_capacity=20"),
        ("policy.critic.hidden_dims=[3]", "sac.critic_hidden_dims"),
        ("sac.gama=0.9", "gamma"),
        ("sac.preset=flashsac", "flash_sac"),
        (f"task={__name__}:unbounded policy.action_range=joint_limits", "none follow from its joints"),
    ],
)
def test_what_cannot_work_is_refused_before_training(words, message, tmp_path, capsys):
    assert main(["train", *WORDS, *words.split(), f"run_dir={tmp_path / 'run'}"]) == 2
    assert re.search(message, capsys.readouterr().err) and not (tmp_path / "run/metrics.jsonl").exists()
