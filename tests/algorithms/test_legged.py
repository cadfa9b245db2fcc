"""The estimator, reward groups, smoothness and PPO with a teacher: each against a slow reference, and all together."""

import copy

import onnxruntime
import pytest
import torch
from support import (
    HAS_TORCHSCRIPT,
    KINDS,
    MODES,
    Meter,
    ScriptedEnv,
    assert_same,
    device_of,
    slow_gae,
    small_policy,
    torchrun,
    train,
)
from support.sims import metrics, run
from support.slow_ppo import slow_distribution, slow_outputs

import isaac_collect as ic
from isaac_collect.utils.tensors import flatten

# With these, one update is one plain gradient step, whose size shows.
ONE_STEP = {"optimizer": "sgd", "learning_rate": 0.07, "schedule": "fixed", "max_grad_norm": 99.0}
ONE_STEP |= {"num_learning_epochs": 1, "num_mini_batches": 1}
GROUPS = {"task": ["reach", "alive"], "style": ["calm"]}
ESTIMATORS = [{"history": 1}, {"history": 4}, {"rnn": "gru"}, {"rnn": "lstm", "history": 2}]


class WithTerms(ScriptedEnv):
    def step(self, action):
        *result, extras = super().step(action)
        calm = -30 * action.square().sum(1)
        terms = {"reach": self.reward - 0.5, "alive": torch.full_like(calm, 0.5), "calm": calm}
        self.reward += calm
        self.history[-1]["terms"] = terms
        return *result, extras | {"terms": terms}


def estimating(env, actors_rnn=None, **estimator):
    settings = {"target": "critic", "hidden_dims": [7], "rnn_hidden_dim": 5} | estimator
    return small_policy(env, actors_rnn, normalize_obs=True, estimator=settings)


def second_batch(env, policy, mode="eager", **options):
    """Its memory is not fresh."""
    collector = ic.Collector(env, policy, 7, execution=mode, **options)
    policy.update_normalizer(collector.collect())
    return collector, collector.collect()


def textbook_loss(policy, batch, advantage=None, value_target=None):
    """At the first step, where the ratio is 1 and no clip acts."""
    steps = batch["steps"]
    if advantage is None:
        advantage = slow_gae(steps, 0.99, 0.95)
        value_target = (advantage + steps["value"])[..., None]
        advantage = standardised(advantage)
    new = slow_distribution(policy, slow_outputs(policy.actor, read(steps), batch["memory", "actor"]))
    value = slow_outputs(policy.critic, read(steps), batch["memory", "critic"])
    surrogate = -advantage * (new.log_prob(steps["action"]) - steps["log_prob"]).exp()
    return surrogate.mean() + (value - value_target).square().sum(-1).mean() - 0.01 * new.entropy().mean()


def read(steps):
    return steps.exclude(("obs", "reward_groups"))


def standardised(x):
    return (x - x.mean()) / (x.std() + 1e-8)


def assert_steps_down(policy, twin, loss):
    loss.backward()
    for (name, found), start in zip(policy.named_parameters(), twin.parameters()):
        torch.testing.assert_close(found, start - 0.07 * start.grad, atol=2e-5, rtol=1e-4, msg=name)


def slow_estimates(actor, obs, is_init):
    """From the first step of all, one env at a time, with a list for the history and torch's own RNN."""
    estimator, estimates = actor.estimator, []
    rnn = estimator.rnn and getattr(torch.nn, estimator.config.rnn.upper())(3 * estimator.history, 5).to(obs.device)
    for row, starts in zip((obs - actor.normalizer.mean) / (actor.normalizer.var.sqrt() + 0.01), is_init):
        for x, is_first in zip(row, starts):
            if is_first:
                seen, state = [torch.zeros_like(x)] * estimator.history, None
            seen = [*seen[1:], x]
            x = torch.cat(seen)[None]
            if rnn:
                x, state = torch.func.functional_call(rnn, dict(estimator.rnn.named_parameters()), (x, state))
            estimates.append(estimator.mlp(x)[0])
    return torch.stack(estimates).unflatten(0, is_init.shape)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_the_estimator_acts_and_learns_as_a_slow_one(estimator, mode):
    env = ScriptedEnv.random(device=device_of(mode))
    policy = estimating(env, learning_rate=0.013, **estimator)
    collector = ic.Collector(env, policy, 7, execution=mode)
    first, batch = collector.collect()["steps"].clone(), collector.collect()
    steps, twin = torch.cat([first, batch["steps"]], 1), copy.deepcopy(policy.actor)
    estimates = slow_estimates(twin, steps["obs", "policy"], steps["is_init"])
    expected = twin.mlp(torch.cat([steps["obs", "policy"] / 1.01, estimates], -1))
    torch.testing.assert_close(steps["action_params"], expected, atol=1e-5, rtol=0)

    stats = ic.PPO(policy, collector.fake_tensordict(), execution=mode, **ONE_STEP | {"optimizer": "adamw"}).update(
        batch
    )
    target = batch["steps", "obs", "critic"]
    target = (target - target.mean((0, 1))) / (target.std((0, 1), correction=0) + 0.01)
    loss = (estimates[:, 7:] - target).square().mean()
    assert stats["first_ratio_error"] < 1e-5 and stats["estimator/loss"] == pytest.approx(loss.item(), rel=1e-5)
    if "rnn" not in estimator:  # Ours cuts the gradient at the rollout's start.
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.estimator.parameters(), 1.0)
        torch.optim.Adam(twin.estimator.parameters(), 0.013).step()
        torch.testing.assert_close(*(list(x.estimator.parameters()) for x in (policy.actor, twin)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rnn", [None, "lstm"])
def test_reward_groups_equal_a_gae_for_each(rnn, mode):
    env = ic.wrap(WithTerms.random(device=device_of(mode)), reward_groups=GROUPS)
    policy = small_policy(env, rnn)
    collector, batch = second_batch(env, policy, mode)
    steps, twin, history = batch["steps"], copy.deepcopy(policy), env.unwrapped.history[7:]
    if rnn is None:
        successors = torch.stack([step["successor"]["critic"] for step in history], 1)
        expected = twin.critic.mlp(successors).masked_fill(steps["terminated"][..., None], 0)
        torch.testing.assert_close(steps["next_group_value"], expected)
    advantages = []
    for index, terms in enumerate(GROUPS.values()):
        own = {"value": steps["group_value"][..., index], "next_value": steps["next_group_value"][..., index]}
        own["reward"] = torch.stack([sum(step["terms"][term] for term in terms) for step in history], 1)
        advantages.append(slow_gae(steps.copy().update(own), 0.99, 0.95))
    weights = {"reward_group_weights": {"style": 0.3}, "max_grad_norm": 1e6}
    ic.PPO(policy, collector.fake_tensordict(), execution=mode, **ONE_STEP | weights).update(batch)
    advantage = standardised(advantages[0]) + 0.3 * standardised(advantages[1])
    target = torch.stack(advantages, -1) + steps["group_value"]
    assert_steps_down(policy, twin, textbook_loss(twin, batch, advantage, target))


@pytest.mark.parametrize("options", [{}, {"normalize_advantage_per_mini_batch": True, "max_grad_norm": None}])
@pytest.mark.parametrize("groups", [{"all": ["reach", "terms.alive", "calm"]}, {"all": ["reach", "rest"]}])
def test_one_reward_group_equals_plain_ppo(groups, options):
    weights = []
    for own in (None, groups):
        env = ic.wrap(WithTerms.random(), reward_groups=own)
        policy = small_policy(env, "gru")
        train(env, policy, 3, **options)
        weights.append(policy.state_dict())
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


class WithFlatTerms(WithTerms):
    def step(self, action):
        *result, extras = super().step(action)
        return *result, extras.pop("terms") | extras


@pytest.mark.parametrize(
    ("kind", "groups", "options", "message"),
    [
        (WithTerms, {"a": ["reach"], "b": ["calm"]}, {}, "terms.alive are in no group"),
        (WithFlatTerms, {"a": ["reach"], "b": ["calm"]}, {}, "by up to 0.5.*in no group: alive"),
        (WithTerms, {"a": ["reach", "calm"], "b": ["alive", "calm"]}, {}, "'calm' is in both 'a' and 'b'"),
        (WithTerms, {"a": ["reech"]}, {}, "'reech'"),
        (WithTerms, {"a": []}, {}, "List the names"),
        (WithTerms, GROUPS, {"reward_group_weights": {"stile": 2}}, "Did you mean 'style'"),
        (WithTerms, GROUPS, {"normalize_value": True}, "normalize_value knows only one"),
        (WithTerms, None, {"reward_group_weights": {"style": 2}}, "no groups to weigh"),
        (WithTerms, None, {"imitation_coef": 1.0, "imitation_decay_iterations": 3}, "Pass teacher="),
        (WithTerms, None, {"smoothness": {"form": "gradient", "value_coef": 1}}, "only for form=l2c2"),
    ],
)
def test_bad_settings_are_named(kind, groups, options, message):
    with pytest.raises(ic.UsageError, match=message):
        env = ic.wrap(kind.random(), reward_groups=groups)
        train(env, small_policy(env), 1, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rnn", [None, "gru"])
def test_l2c2_equals_a_slow_one(rnn, mode):
    env = ScriptedEnv.random(device=device_of(mode))
    policy = small_policy(env, rnn, normalize_obs=True)
    collector, batch = second_batch(env, policy, mode)
    steps, twin, smoothness = batch["steps"], copy.deepcopy(policy), {"coef": 3.7, "value_coef": 1.9}
    ppo = ic.PPO(policy, collector.fake_tensordict(), execution=mode, smoothness=smoothness, **ONE_STEP)
    ppo.update(batch)
    share = ppo._extensions[-1]._share
    assert share.min() >= 0 and share.max() <= 1 and share.std() > 0.2
    nearby = steps.clone()
    for n, t in (~steps["terminated"] & ~steps["truncated"]).nonzero().tolist():
        for group, x in env.history[7 + t]["successor"].items():
            nearby["obs", group][n, t].lerp_(x[n], share[n, t])
    loss = textbook_loss(twin, batch)
    for role, coef in {"actor": 3.7, "critic": 1.9}.items():
        here, there = (slow_outputs(getattr(twin, role), x, batch["memory", role]) for x in (steps, nearby))
        loss = loss + coef * (here - there).square().sum(-1).mean()
    assert_steps_down(policy, twin, loss)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rnn", KINDS)
def test_the_gradient_penalty_equals_a_slow_one(rnn, mode):
    env = ScriptedEnv.random(device=device_of(mode))
    policy = small_policy(env, rnn, normalize_obs=True)
    collector, batch = second_batch(env, policy, mode)
    steps, twin, smoothness = batch["steps"], copy.deepcopy(policy), {"form": "gradient", "coef": 2.3}
    ic.PPO(policy, collector.fake_tensordict(), execution=mode, smoothness=smoothness, **ONE_STEP).update(batch)
    memory, penalties = flatten(batch["memory", "actor"]), []
    for step in steps.unbind(1):
        memory = {key: x.detach() * ~step["is_init"][:, None, None] for key, x in memory.items()}
        obs = step["obs", "policy"].clone().requires_grad_()
        params, memory = twin.actor({("policy",): obs}, memory)
        log_prob = slow_distribution(twin, params).log_prob(step["action"])
        [slope] = torch.autograd.grad(log_prob.sum(), obs, create_graph=True)
        penalties.append((slope.square() * twin.actor.normalizer.var).sum(1).mean())
    assert_steps_down(policy, twin, textbook_loss(twin, batch) + 2.3 * torch.stack(penalties).mean())


def teacher_for(env, rnn=None):
    return small_policy(env, rnn, seed=9, obs_groups={"actor": ["critic"]}, critic=False)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rnn", [None, "lstm"])
def test_imitation_equals_a_slow_one_and_decays(rnn, mode):
    env = ScriptedEnv.random(device=device_of(mode))
    policy, teacher = small_policy(env, rnn), teacher_for(env, rnn)
    collector = ic.Collector(env, policy, 7, execution=mode)
    imitation = {"teacher": teacher, "imitation_coef": 6.0, "imitation_decay_iterations": 3}
    ppo, seen = ic.PPO(policy, collector.fake_tensordict(), execution=mode, **imitation, **ONE_STEP), []
    for coef in (6.0, 4.0, 2.0, 0.0, 0.0):
        batch, twin = collector.collect(), copy.deepcopy(policy)
        seen.append(batch["steps"].clone())
        labels = slow_outputs(teacher.actor, torch.cat(seen, 1), teacher.actor.initial_memory(6))[:, -7:].detach()
        assert ppo.update(batch)["imitation_coef"] == pytest.approx(coef)
        error = (slow_outputs(twin.actor, batch["steps"], batch["memory", "actor"]) - labels).square().mean()
        assert_steps_down(policy, twin, textbook_loss(twin, batch) + coef * error)


@pytest.mark.parametrize("mode", MODES)
def test_in_the_warm_up_only_the_critic_changes_and_the_rate_rests(mode):
    env = ScriptedEnv.random(device=device_of(mode))
    policy = estimating(env, "gru")
    collector, ppo, _ = train(env, policy, 0, mode, critic_warmup_iterations=2, optimizer="adamw", learning_rate=7e-4)
    for iteration in range(3):
        before = copy.deepcopy(policy.state_dict())
        stats = ppo.update(collector.collect())
        changed = {name for name, x in policy.state_dict().items() if not torch.equal(x, before[name])}
        of_the_actor = {name for name in changed if name.startswith("actor") and "estimator.normalizer" not in name}
        assert "critic.mlp.0.weight" in changed and "critic.normalizer.mean" in changed
        if iteration < 2:
            assert not of_the_actor and stats["learning_rate"] == 7e-4
    assert {"actor.normalizer.mean", "actor.estimator.mlp.0.weight", "actor.rnn.weight_hh_l0"} <= of_the_actor
    assert stats["learning_rate"] != 7e-4


def mirror(env=None, obs=None, actions=None):
    if obs is not None:
        obs = torch.cat([obs, obs.apply(torch.neg)])
    return obs, None if actions is None else torch.cat([actions, -actions])


def with_all_four(mode, form="l2c2", rnn="lstm", **options):
    env = ic.wrap(WithTerms.random(device=device_of(mode)), reward_groups=GROUPS)
    policy = estimating(env, rnn, history=3)
    symmetry = {"data_augmentation_func": mirror, "use_data_augmentation": True}
    options |= {"smoothness": {"form": form}, "symmetry_cfg": symmetry, "teacher": teacher_for(env, "gru")}
    options |= {"imitation_coef": 0.7, "imitation_decay_iterations": 4, "critic_warmup_iterations": 1}
    return train(env, policy, 0, mode, **options)[:2]


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize(("form", "rnn", "length"), [("l2c2", "lstm", 5), ("gradient", None, None)])
def test_together_they_train_in_graphs_as_without_and_resume_exactly(form, rnn, length, mode):
    collector, ppo = with_all_four(mode, form, rnn, sequence_length=length)
    _, eager = with_all_four("eager", form, rnn, sequence_length=length) if mode == "emulated" else (None, None)
    for iteration in range(3):
        batch = collector.collect()
        if iteration == 2:
            _, resumed = with_all_four(mode, form, rnn, sequence_length=length)
            resumed.policy.load_state_dict(ppo.policy.state_dict())
            resumed.load_state_dict(ppo.state_dict())
            resumed.update(batch)
        assert ppo.update(batch)["first_ratio_error"] < 1e-5
        if eager:
            eager.update(batch)
            assert_same(eager.policy.state_dict(), ppo.policy.state_dict())
    assert_same(resumed.policy.state_dict(), ppo.policy.state_dict())


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("form", "history"), [("l2c2", 3), ("gradient", 1)])
def test_they_compile(form, history):
    weights = []
    for compile in (False, True):
        env = ic.wrap(WithTerms.random(), reward_groups=GROUPS)
        policy = estimating(env, history=history)
        options = ONE_STEP | {"smoothness": {"form": form}, "teacher": teacher_for(env), "imitation_coef": 1.0}
        options |= {"max_grad_norm": 1.0, "critic_warmup_iterations": 1, "compile": compile}
        train(env, policy, 2, collector_options={"compile": compile}, **options)
        weights.append(policy.state_dict())
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", ["l2c2", "gradient"])
def test_they_add_no_host_read(form):
    collector, ppo = with_all_four("eager", form)
    ppo.update(collector.collect())
    with Meter() as meter:
        ppo.update(collector.collect())
    assert meter.reads == 2


def task(num_envs, device):
    return WithTerms.random(num_envs)


SMALL = f"task={__name__}:task", "num_envs=6", "num_steps_per_env=4", "policy.hidden_dims=[8]", "device=cpu"
ALL_FOUR = "estimator.target=critic", "estimator.hidden_dims=[4]", "ppo.smoothness.coef=0.3", "policy=lstm"
ALL_FOUR += "reward_groups.task=[reach,alive]", "reward_groups.style=calm", "ppo.reward_group_weights.style=0.5"
ALL_FOUR += "teacher=teacher", "ppo.imitation_coef=2", "ppo.critic_warmup_iterations=1", "policy.rnn_hidden_dim=4"


@pytest.fixture
def teacher_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("train", *SMALL, "policy.obs_groups.actor=[critic]", "iterations=1", "run_dir=teacher")


def test_the_launcher_trains_resumes_and_goes_on_with_all_four(teacher_run, tmp_path):
    run("train", *SMALL, *ALL_FOUR, "ppo.imitation_decay_iterations=2", "iterations=4", "run_dir=a")
    assert [line["imitation_coef"] for line in metrics(tmp_path / "a")] == [2, 2, 1, 0]
    run("train", "resume=a", "iterations=9", "estimator.learning_rate=0.004")
    last = metrics(tmp_path / "a")[-1]
    assert last["estimator/learning_rate"] == pytest.approx(0.004) and last["smoothness_loss"] > 0
    assert [line["imitation_coef"] for line in metrics(tmp_path / "a")[4:]] == [0] * 5
    run("train", "init_from=a", "num_envs=6", "iterations=1", "ppo.imitation_coef=0", "run_dir=b")
    assert {"estimator/loss", "smoothness_loss"} < metrics(tmp_path / "b")[0].keys()
    run("play", "run=b", "episodes=2")
    assert ic.load_policy("b").critic.output_dim == 2


@pytest.mark.slow
@pytest.mark.parametrize("rnn", [None, "lstm"])
def test_the_exports_hold_the_estimator(rnn, tmp_path):
    env = ScriptedEnv.random(1, rate=0)
    policy = estimating(env, rnn, history=3)
    steps = ic.Collector(env, policy, 5).collect()["steps"][0]
    onnx, *scripts = ic.export(policy, tmp_path)
    session, modules = onnxruntime.InferenceSession(onnx), [torch.jit.load(script) for script in scripts]
    assert len(modules) == HAS_TORCHSCRIPT
    memory = {x.name: torch.zeros(x.shape).numpy() for x in session.get_inputs()[1:]}
    for obs, expected in zip(steps["obs", "policy"][:, None], steps["action_params"][:, None]):
        action, *new = session.run(None, {"obs": obs.numpy(), **memory})
        memory = dict(zip(memory, new))
        for exported in (torch.from_numpy(action), *(module(obs) for module in modules)):
            torch.testing.assert_close(exported, expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_two_ranks_stay_in_step_with_all_four(teacher_run, tmp_path):
    words = *SMALL, *ALL_FOUR, "policy.normalize_obs=true", "execution=emulated", "run_dir=a"
    for more in ([*words, "iterations=2"], ["resume=a", "iterations=3"]):
        done = torchrun(ic.__path__[0] + "/../tests/two_ranks.py", "words", *more)
        assert done.returncode == 0, done.stderr
    first, second = (torch.load(f"rank{rank}.pt", weights_only=False) for rank in (0, 1))
    assert_same(first["shared"], second["shared"])
    assert not torch.equal(first["actions"], second["actions"])
