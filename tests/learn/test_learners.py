"""The seams: a user's learner, loss, modules and distribution, each against a slow reference or a twin."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
from support import KINDS, MODES, ScriptedEnv, SlowNetwork, Walk, assert_same, device_of, own_parts, small_policy, train
from support.launcher import TINY, in_a_scratch_folder  # noqa: F401
from support.sims import metrics, run
from support.slow_ppo import slow_outputs
from torch import nn

import isaac_collect as ic
from isaac_collect.cli.main import main
from isaac_collect.policy.distributions import Gaussian
from isaac_collect.policy.unroll import RecurrentReplayer
from isaac_collect.run.folder import RunFolder

SMALL = [word for word in TINY if not word.startswith("ppo.")]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_a_users_learner_is_captured_logged_saved_and_resumed_bit_for_bit(mode, capsys):
    assert len(inspect.getsourcelines(own_parts.Reinforce)[0]) < 50
    words = [
        *SMALL,
        "policy=gru",
        "policy.critic=false",
        "algorithm=support.own_parts:Reinforce",
        "reinforce.discount=0.83",
    ]
    words += [f"execution={mode}", f"device={device_of(mode)}"]
    run("train", *words, "iterations=6", "run_dir=whole")
    run("train", *words, "iterations=3", "run_dir=parts")
    run("train", "resume=parts", "iterations=6")
    whole, parts = (RunFolder(name).load() for name in ("whole", "parts"))
    assert_same(whole["policy"], parts["policy"])
    assert_same(whole["learners"], parts["learners"])
    assert not any(name.startswith("critic") for name in whole["policy"]) and whole["policy"]["version"] == 6
    logged = [
        [(m["log_prob"], m["baseline"], m["grad_norm"]) for m in metrics(Path(name))] for name in ("whole", "parts")
    ]
    assert logged[0] == logged[1] and logged[0][-1][1] == whole["learners"]["reinforce"]["baseline"] > 1
    assert RunFolder("parts").read_config()["reinforce"] == {"discount": 0.83}
    run("warmup", *words)
    assert "minibatch" in capsys.readouterr().out
    run("play", "run=parts", "episodes=2")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rnn", [None, "lstm"])
def test_a_users_learner_takes_the_step_that_autograd_gives(mode, rnn):
    env = ScriptedEnv.random(device=device_of(mode))
    policy = small_policy(env, rnn, critic=False)
    collector = ic.Collector(env, policy, 7, execution=mode)
    settings = {"num_mini_batches": 1, "optimizer": "sgd", "learning_rate": 0.07, "max_grad_norm": None}
    learner = own_parts.Reinforce(policy, collector.fake_tensordict(), discount=0.0, execution=mode, **settings)
    learner.capture()
    assert learner.baseline == 0  # The capture ran `prepare` on made-up data, and undid that.
    collector.collect()
    batch, twin = collector.collect(), copy.deepcopy(policy)
    steps, stats = batch["steps"], learner.update(batch)
    normal = torch.distributions.Normal(
        slow_outputs(twin.actor, steps, batch["memory", "actor"]), twin.actor.distribution.std_param
    )
    advantage = steps["reward"] - 0.3 * steps["reward"].mean()
    grads = torch.autograd.grad(-(advantage * normal.log_prob(steps["action"]).sum(-1)).mean(), list(twin.parameters()))
    torch.testing.assert_close(list(policy.parameters()), [p - 0.07 * g for p, g in zip(twin.parameters(), grads)])
    assert stats["grad_norm"] == pytest.approx(torch.cat([g.flatten() for g in grads]).norm().item(), rel=1e-4)


def test_without_a_critic_there_are_no_values_and_no_final_observations():
    env = ScriptedEnv.random(with_final=False)
    policy = small_policy(env, "gru", critic=False)
    collector = ic.Collector(env, policy, 9, execution="emulated")
    assert (
        not {"value", "next_value"} & set(collector.collect()["steps"].keys()) and not collector.value_executor.graphs
    )
    with pytest.raises(ic.UsageError, match="needs a critic"):
        ic.PPO(policy, collector.fake_tensordict())
    with pytest.raises(ic.UsageError, match="final_obs"):
        ic.Collector(env, policy, 9, final_obs="all").collect()
    assert "state_value" not in ic.to_torchrl(ic.Collector(ScriptedEnv.random(), policy, 9, final_obs="all").collect())


@pytest.mark.slow
def test_a_subclass_of_ppo_gets_ppos_settings_and_its_own():
    words = (*TINY, "policy=lstm", "iterations=3", "execution=emulated")
    run("train", *words, "run_dir=ppo")
    run("train", *words, "algorithm=support.own_parts:CautiousPPO", "run_dir=same")
    run("train", *words, "algorithm=support.own_parts:CautiousPPO", "CautiousPPO.penalty=-30", "run_dir=cautious")
    assert_same(ic.load_policy("ppo").state_dict(), ic.load_policy("same").state_dict())
    assert metrics(Path("cautious"))[-1]["effort"] > 2 * metrics(Path("same"))[-1]["effort"]


def test_a_reward_model_adds_to_the_reward_and_resumes():
    words = (
        *TINY,
        "reward_models=support.own_parts:Surprise",
        "surprise.scale=3",
        "postproc=support.own_parts:no_reward",
    )
    run("train", *words, "iterations=4", "execution=emulated", "run_dir=whole")
    run("train", *words, "iterations=2", "run_dir=parts")
    run("train", "resume=parts", "iterations=4")
    assert_same(RunFolder("whole").load()["learners"], RunFolder("parts").load()["learners"])
    run("train", *words, "surprise.scale=0", "iterations=1", "run_dir=none")
    assert metrics(Path("whole"))[0]["surprise/reward"] > 0 == metrics(Path("none"))[0]["surprise/reward"]
    assert ic.load_policy("whole").version == 4


def test_a_learner_need_not_derive_from_ours():
    run("train", *SMALL, "algorithm=support.own_parts:Plain", "plain.start=7", "iterations=1", "run_dir=a")
    run("train", "resume=a", "iterations=2")
    assert [line["count"] for line in metrics(Path("a"))] == [8, 9]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algorithm=pp", "Did you mean 'ppo'"),
        ("algorithm=support.own_parts:Encoder", "it lacks update"),
        ("algorithm=support.own_parts:Plain plain.begin=1", "'begin'"),
        ("algorithm=support.own_parts:Plain plain.unsaveable=true", "cannot hold"),
        ("algorithm=support.own_parts:Plain ppo.gamma=0.9", "ppo.gamma has no effect"),
        ("algorithm=support.own_parts:Reinforce reinforce.rate=1", "setting 'rate'"),
        ("reinforce.discount=1", "Unknown key"),
        ("reward_models=support.own_parts:Plain", "it lacks reward"),
        ("ppo.extra_loss=own_parts", "module:name"),
        ("postproc=support.own_parts:nothing", "name in support.own_parts"),
        ("policy.actor.encoder=support.own_parts:Encoder policy.actor.encoder_args.depth=2", "'depth'"),
        ("policy.actor.head_args.width=2", "actor.head=module:Class"),
        ("policy.actor.head=support.own_parts:Plain", "not a torch.nn.Module"),
        ("policy.distribution=torch.nn:Identity", "no distribution yet"),
        ("extras=amp_obs", "has no extras"),
    ],
)
def test_a_mistake_with_a_users_part_is_named(words, message, capsys):
    assert main(["train", *SMALL, "iterations=1", *words.split()]) == 2
    assert message in capsys.readouterr().err and not list(Path().glob("runs/*/*"))


@pytest.mark.slow
def test_an_encoder_and_named_loss_terms_from_the_command_line():
    words = ["policy.actor.encoder=support.own_parts:Encoder", "policy.actor.encoder_args.width=3", "policy=lstm"]
    run(
        "train",
        *TINY,
        *words,
        "ppo.extra_loss=support.own_parts:two_terms",
        "iterations=8",
        "execution=emulated",
        "run_dir=a",
    )
    first, *_, last = metrics(Path("a"))
    assert last["extra_loss"] == pytest.approx(last["extra_loss/code"] + last["extra_loss/size"])
    assert last["extra_loss/code"] < first["extra_loss/code"] and last["first_ratio_error"] < 1e-4
    assert ic.load_policy("a").actor.rnn.weight_ih_l0.shape == (24, 3)
    run("export", "run=a")


class Head(nn.Linear):
    def forward(self, features):
        return super().forward(features), {"features": features}


class Echo(nn.Linear):
    def __init__(self, shapes, outputs, gain):
        super().__init__(shapes["policy"][0], outputs)
        self.gain = gain

    def initial_memory(self, n):
        return {"sum": self.weight.new_zeros(n, 3)}

    def step(self, obs, memory):
        total = memory["sum"] + self.gain * obs["policy"]
        return self(total), {"sum": total}, {"features": total}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "actor", [{"encoder": own_parts.Encoder, "head": Head}, {"network": Echo, "network_args": {"gain": 0.4}}]
)
def test_extra_outputs_and_memory_reach_the_loss(mode, actor):
    errors = torch.zeros(2, device=device_of(mode))

    def check(policy, minibatch):
        again = ic.unroll({"actor": policy.actor}, minibatch["obs"], minibatch["memory"][:, 0], minibatch["is_init"])
        last_layer = policy.actor.head if "head" in actor else policy.actor.module
        by_hand = nn.Linear.forward(last_layer, minibatch["extras", "actor", "features"])
        found = torch.stack([again["actor"].output, by_hand]) - minibatch["new_action"]
        errors.copy_(torch.maximum(errors, found.detach().flatten(1).abs().amax(1) + 1e-9))
        return minibatch["new_value"].sum() * 0

    env = ScriptedEnv.random(device=device_of(mode))
    stats = train(env, small_policy(env, "gru", actor=actor, normalize_obs=True), 3, mode, extra_loss=check)[2]
    assert 0 < errors.min() <= errors.max() < 1e-5 and stats[-1]["first_ratio_error"] < 1e-4


@pytest.mark.parametrize("rnn", KINDS)
def test_a_replayer_equals_a_slow_run_over_whole_episodes(rnn):
    env = ScriptedEnv.random()
    collector, other = ic.Collector(env, small_policy(env), 5), small_policy(env, rnn, seed=3, rnn_num_layers=2).actor
    replayer, slow, states = RecurrentReplayer(other, 6), SlowNetwork(other, "policy"), [None] * 6
    for _ in range(3):
        steps, saved = collector.collect()["steps"], replayer.state_dict()
        replayer = RecurrentReplayer(other, 6)
        replayer.load_state_dict(saved)
        outputs = replayer(steps["obs"], steps["is_init"])
        for n, t in torch.ones(6, 5).nonzero().tolist():
            expected, states[n] = slow(steps["obs"][:, t], n, None if steps["is_init"][n, t] else states[n])
            torch.testing.assert_close(outputs[n, t], expected.float())


class Narrow(Gaussian):
    def __init__(self, space):
        super().__init__(space.shape, 0.01, False, False, (0.01, 0.01))


def test_a_users_distribution():
    task = Walk()
    collector, _, stats = train(task, small_policy(task, distribution=Narrow), 2, "emulated")
    steps = collector.collect()["steps"]
    assert (
        stats[-1]["action_std"] == pytest.approx(0.01) and (steps["action"] - steps["action_params"]).abs().max() < 0.06
    )


@pytest.mark.parametrize("mode", MODES)
def test_an_entry_of_extras_becomes_an_observation_group(mode):
    class WithExtras(ScriptedEnv):
        def reset(self):
            return self.obs, {"twice": 2 * self.obs["policy"]}

        def step(self, action):
            *result, extras = super().step(action)
            return *result, extras | {"twice": 2 * self.obs["policy"]}

    env = ic.wrap(WithExtras.random(device=device_of(mode)), extras=["twice"])
    steps = ic.Collector(env, small_policy(env), 20, final_obs="all", execution=mode).collect()["steps"]
    done = (steps["terminated"] | steps["truncated"]).unsqueeze(-1)
    assert_same(steps["obs", "twice"], 2 * steps["obs", "policy"])
    assert_same(steps["next_obs", "twice"], 2 * torch.where(done, steps["obs", "policy"], steps["next_obs", "policy"]))
    with pytest.raises(ic.UsageError, match="Did you mean 'twice'"):
        ic.wrap(env, extras=["twise"])


def test_the_new_statistics_match_their_definitions():
    env = ScriptedEnv.random()
    collector, ppo, _ = train(env, small_policy(env, init_std=0.37), 0)
    batch = collector.collect()
    batch["steps", "valid"][0] = False
    (_, target), valid, stats = ic.shifted_gae(batch, 0.99, 0.95), batch["steps", "valid"], ppo.update(batch)
    expected = 1 - (target - batch["steps", "value"])[valid].var() / target[valid].var()
    assert stats["explained_variance"] == pytest.approx(expected.item(), abs=1e-5)
    assert stats["action_std"] == pytest.approx(0.37)


def test_the_optimizers_state_follows_names_and_not_order():
    def build(order):
        env = ScriptedEnv.random()
        policy = small_policy(env)
        for name in order:
            policy.register_parameter(name, nn.Parameter(torch.ones(2)))
        return train(env, policy, 1, extra_loss=lambda policy, _: (3 * policy.a - policy.b).sum())[1]

    state, other = build("ab").state_dict(), build("ba")
    other.load_state_dict(state)
    assert_same(other.state_dict()["optimizer"]["exp_avg"], state["optimizer"]["exp_avg"])
    assert state["optimizer"]["exp_avg"]["a"].min() > 0 > state["optimizer"]["exp_avg"]["b"].max()


def test_the_natural_mistakes_in_a_recurrent_extra_loss_say_what_to_do():
    mistakes = {
        r"\[:, 0\]": lambda actor, m: ic.unroll({"actor": actor}, m["obs"], m["memory"], m["is_init"]),
        "use ic.unroll": lambda actor, m: actor.step(m["obs"], None),
        r"actor\.step": lambda actor, m: actor(m["obs"]),
    }
    for message, mistake in mistakes.items():
        collector = ic.Collector(env := Walk(), policy := small_policy(env, "gru"), 3)
        ppo = ic.PPO(policy, collector.fake_tensordict(), lambda p, m, mistake=mistake: mistake(p.actor, m))
        with pytest.raises(ic.UsageError, match=message):
            ppo.update(collector.collect())


def test_losses_reach_the_console_and_fine_tuning_says_what_it_takes(tmp_path, capsys):
    small = "num_envs=4", "num_steps_per_env=2", "iterations=1"
    run("train", *small, "ppo.rnd_cfg.weight=1", f"run_dir={tmp_path / 'a'}")
    assert "rnd/loss" in capsys.readouterr().out
    run("train", *small, f"init_from={tmp_path / 'a'}", f"run_dir={tmp_path / 'b'}")
    assert "with the state of ppo, rnd" in capsys.readouterr().out
