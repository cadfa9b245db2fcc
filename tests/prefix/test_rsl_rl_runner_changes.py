"""What labs change in rsl_rl, each in the way that some public project does it. All of it must take effect."""

import copy
import inspect
import pickle
import sys
import types

import pytest
import rsl_rl.runners
import torch
from rsl_rl.algorithms import PPO
from support import assert_same
from support.prefix import MAJOR, build, state_of, stock, train_cfg
from support.runners import RND, assert_updates_agree, from_version_5, with_settings
from torch import nn

import isaac_collect as ic
import isaac_collect.rsl_rl as ours

HOOKED = ours.OnPolicyRunner  # before any test patches the stock classes


def actor_of(runner):
    return runner.alg.policy if MAJOR == 3 else runner.alg.actor


def mlp_of(runner, role="actor"):
    return getattr(runner.alg.policy, role) if MAJOR == 3 else getattr(runner.alg, role).mlp


def std_of(runner):
    return runner.alg.policy.std if MAJOR == 3 else runner.alg.actor.distribution.std_param


def normalizer_of(runner):
    return runner.alg.policy.actor_obs_normalizer if MAJOR == 3 else runner.alg.actor.obs_normalizer


def after(owner, name, action, put=setattr):
    original = getattr(owner, name)

    def wrapper(*arguments, **options):
        result = original(*arguments, **options)
        action()
        return result

    put(owner, name, wrapper)


def after_logging(runner, action):
    after(getattr(runner, "logger", runner), "log", action)


def clamp_std(runner):
    def clamp(*_):
        std_of(runner).data.clamp_(max=0.55)

    return clamp


def derive(thing, **members):
    thing.__class__ = type("Lab", (type(thing),), members)


THEIRS = {}  # by change, a part of the reason that we give


def goes_to_rsl_rl(reason):
    return lambda change: THEIRS.setdefault(change, reason) and change


@goes_to_rsl_rl("optimizer has a hook")
def hook_after_the_step(runner, patch):
    runner.alg.optimizer.register_step_post_hook(clamp_std(runner))


@goes_to_rsl_rl("optimizer has a hook")
def second_loss_before_the_step(runner, patch):
    runner.alg.optimizer.register_step_pre_hook(lambda *_: (9 * std_of(runner)).sum().backward())


@goes_to_rsl_rl("Adam.step")
def wrapped_step(runner, patch):
    after(runner.alg.optimizer, "step", clamp_std(runner))


@goes_to_rsl_rl("Adam.zero_grad")
def loss_through_zero_grad(runner, patch):
    after(runner.alg.optimizer, "zero_grad", lambda: (9 * std_of(runner)).sum().backward())


@goes_to_rsl_rl("lacks the optimizer Adagrad")
def another_optimizer(runner, patch):
    runner.alg.optimizer = torch.optim.Adagrad(runner.alg.optimizer.param_groups[0]["params"])


@goes_to_rsl_rl("its own betas")
def other_betas(runner, patch):
    runner.alg.optimizer.param_groups[0]["betas"] = (0.5, 0.9)


@goes_to_rsl_rl("trainable parameters")
def frozen_by_leaving_out(runner, patch):
    runner.alg.optimizer = torch.optim.Adam(mlp_of(runner, "critic").parameters())


@goes_to_rsl_rl("trainable parameters")
def parameters_from_outside(runner, patch):
    outside = nn.Parameter(torch.ones(2))
    runner.alg.optimizer.add_param_group({"params": [outside]})
    after(runner.alg, "update", lambda: std_of(runner).data.mul_(0.9 * outside.data))


@goes_to_rsl_rl("hook on its gradient")
def gradient_mask(runner, patch):
    std_of(runner).register_hook(lambda gradient: gradient * torch.tensor([0.0, 1.0]))


@goes_to_rsl_rl("has a hook")
def forward_hook(runner, patch):
    mlp_of(runner).register_forward_hook(lambda module, inputs, output: output.tanh())


@goes_to_rsl_rl("clip_grad_norm_")
def patched_clip(runner, patch):
    patch(nn.utils, "clip_grad_norm_", lambda parameters, limit: nn.utils.clip_grad_value_(parameters, 1e-3))


@goes_to_rsl_rl("Normal.__init__")
def patched_normal(runner, patch):
    construct = torch.distributions.Normal.__init__
    patch(torch.distributions.Normal, "__init__", lambda self, mean, std: construct(self, mean, std.clamp(min=0.9)))


@goes_to_rsl_rl("EmpiricalNormalization.update")
def patched_normaliser(runner, patch):
    update = type(normalizer_of(runner)).update
    patch(type(normalizer_of(runner)), "update", lambda self, x: update(self, x.clamp(max=3)))


@goes_to_rsl_rl("update_normalization")
def normalisation_switched_off_on_the_instance(runner, patch):
    actor_of(runner).update_normalization = lambda obs: None


@goes_to_rsl_rl("overridden or patched")
def std_fixed_on_the_class(runner, patch):
    if MAJOR == 3:
        after(type(actor_of(runner)), "act", clamp_std(runner), patch)
    else:
        after(type(actor_of(runner).distribution), "update", clamp_std(runner), patch)


@goes_to_rsl_rl("sample")
def held_noise(runner, patch):
    owner = torch.distributions.Normal if MAJOR == 3 else actor_of(runner).distribution
    patch(owner, "sample", lambda *normal: (normal[0] if normal else owner).mean + 0.3)


@goes_to_rsl_rl("PPO.act")
def some_envs_act_without_noise(runner, patch):
    after(runner.alg, "act", lambda: runner.alg.transition.actions[:4].zero_())


@goes_to_rsl_rl("PPO.compute_returns")
def cleaned_advantages(runner, patch):
    def compute_returns(self, obs):
        PPO.compute_returns(self, obs)
        self.storage.advantages.clamp_(-0.5, 0.5)

    runner.alg.compute_returns = types.MethodType(compute_returns, runner.alg)


@goes_to_rsl_rl("Lab.process_env_step")
def own_bootstrap(runner, patch):
    derive(runner.alg, process_env_step=lambda self, *step: PPO.process_env_step(self, *step[:3], {}))


@goes_to_rsl_rl("learning_rate is a property")
def capped_rate(runner, patch):
    derive(runner.alg, learning_rate=property(lambda self: 1e-4, lambda self, rate: None))


@goes_to_rsl_rl("Lab.mini_batch_generator")
def own_storage(runner, patch):
    generator = type(runner.alg.storage).mini_batch_generator
    derive(runner.alg.storage, mini_batch_generator=lambda self, count, epochs: generator(self, count, 1))


@goes_to_rsl_rl("storage, which only")
def update_rewritten_in_the_module(runner, patch):
    stock_update = inspect.unwrap(PPO.update)
    source = inspect.getsource(stock_update).replace("loss.backward()", "(-loss).backward()")
    scope = {}
    exec("class Lab:\n" + source, stock_update.__globals__, scope)
    patch(PPO, "update", scope["Lab"].update)


@goes_to_rsl_rl("update uses storage")
def update_that_reads_the_rollout_in_a_helper(runner, patch):
    derive(
        runner.alg,
        update=lambda self: (self.shape(), PPO.update(self))[1],
        shape=lambda self: setattr(self.storage, "advantages", self.storage.advantages.relu()),
    )


@goes_to_rsl_rl("uses grad")
def update_that_reads_gradients(runner, patch):
    after(runner.alg, "update", lambda: std_of(runner).data.sub_(0.1 * std_of(runner).grad.sign()))


class GradientNorm:
    def __init__(self, runner):
        self.runner = runner

    def __call__(self):
        self.runner.alg.entropy_coef = self.norm(mlp_of(self.runner))

    def norm(self, model):
        return sum(float(p.grad.norm()) for p in model.parameters() if p.grad is not None)


@goes_to_rsl_rl("uses grad")
def helper_that_reads_gradients(runner, patch):
    after_logging(runner, GradientNorm(runner))


@goes_to_rsl_rl("the env's step uses")
def env_that_reads_the_mean_action(runner, patch):
    actor, step = actor_of(runner), runner.env.step
    runner.env.step = lambda action: step(actor.action_mean if MAJOR == 3 else actor.output_mean)


@goes_to_rsl_rl("log uses")
def log_that_reads_the_rollout(runner, patch):
    after_logging(runner, lambda: setattr(runner.alg, "entropy_coef", float(runner.alg.storage.rewards.std())))


@goes_to_rsl_rl("Logger.process_env_step")
def wrapped_step_of_the_logger(runner, patch):
    if not hasattr(runner, "logger"):
        pytest.skip("The runner logs.")
    after(runner.logger, "process_env_step", lambda: setattr(runner.alg, "gamma", 0.9 * runner.alg.gamma))


@goes_to_rsl_rl("has a training loop of its own")
def own_loop(runner, patch):
    def learn(self, count):
        for _ in range(count):
            with torch.inference_mode():
                for _ in range(6):
                    obs, *rest = self.env.step(self.alg.act(self.env.get_observations()) / 2)
                    self.alg.process_env_step(obs, *rest)
                self.alg.compute_returns(obs)
            self.alg.update()

    derive(runner, learn=learn)
    runner.__init__(runner.env, with_settings(train_cfg(), *runner.cfg["isaac_collect"]), None, "cpu")


def trained(kind, change, folder, *words):
    runner = build(kind, with_settings(train_cfg(), *words), folder)
    with pytest.MonkeyPatch.context() as patches:
        change(runner, patches.setattr)
        runner.learn(2)
    return runner


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    return state_of(trained(stock(), lambda *_: None, tmp_path_factory.mktemp("logs")))


@pytest.mark.parametrize("change", THEIRS, ids=lambda change: change.__name__)
def test_what_we_would_bypass_runs_under_rsl_rl_bit_for_bit(change, unchanged, tmp_path, capsys):
    expected = state_of(trained(stock(), change, tmp_path))
    assert_same(state_of(trained(HOOKED, change, tmp_path)), expected)
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("isaac_collect")]
    assert "leaves this learn() to rsl_rl" in line and THEIRS[change] in line
    with pytest.raises(AssertionError):
        assert_same(expected, unchanged)
    with pytest.raises(ic.UsageError, match=THEIRS[change]):
        trained(HOOKED, change, tmp_path, "learn=ours")


def test_learn_theirs_changes_nothing(unchanged, tmp_path):
    assert_same(state_of(trained(HOOKED, lambda *_: None, tmp_path, "learn=theirs", "final_obs=off")), unchanged)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["learn=theirs", "final_obs=early"], "Only our learner can follow final_obs=early.*learn=theirs"),
        (["precision=bf16", "compile=true"], "follow precision=bf16 and compile=True.*has a hook"),
        (["step_graphs=true"], "need a manager-based or direct env"),
        (["resets.path={starts}"], "Slider resets itself"),
        (["learn=mine"], "Unknown learn 'mine'"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_an_error_before_the_first_step(words, message, tmp_path):
    (tmp_path / "starts.csv").write_text("x,y\n0.5,0.1\n")
    words = [word.format(starts=tmp_path / "starts.csv") for word in words]
    runner = build(HOOKED, with_settings(train_cfg(), *words))
    hook_after_the_step(runner, None)
    with pytest.raises(ic.UsageError, match=message):
        runner.learn(1)
    assert runner.env.steps == 0


def std_clamped_after_the_update(runner):
    after(runner.alg, "update", clamp_std(runner))


def settings_on_a_ramp(runner):
    def update(self):
        self.entropy_coef, self.clip_param = 3 * self.entropy_coef, 0.1 * self.clip_param
        self.max_grad_norm, self.num_learning_epochs = 0.3 * self.max_grad_norm, self.num_learning_epochs + 1
        self.gamma *= 0.5
        return PPO.update(self)

    derive(runner.alg, update=update)


def entropy_follows_the_logged_deviation(runner):
    def follow():
        std = actor_of(runner).action_std if MAJOR == 3 else actor_of(runner).output_std
        runner.alg.entropy_coef = round(float(std.detach().mean()), 1)

    after(runner.alg, "update", follow)


def a_rate_and_a_decay_for_each_group(runner, kind=torch.optim.Adam):
    groups = [
        {"params": mlp_of(runner).parameters(), "lr": 7e-4, "weight_decay": 0.3},
        {"params": mlp_of(runner, "critic").parameters(), "lr": 6e-3},
        {"params": [std_of(runner)], "lr": 0.0},
    ]
    runner.alg.optimizer = kind(groups)


def decoupled_decay(runner):
    a_rate_and_a_decay_for_each_group(runner, torch.optim.AdamW)


def groups_under_the_adaptive_schedule(runner):
    if MAJOR == 3:
        pytest.skip("Its KL is above zero before the first step.")
    a_rate_and_a_decay_for_each_group(runner)
    runner.alg.schedule, runner.alg.desired_kl = "adaptive", 1e-9


def torchs_scheduler(runner):
    a_rate_and_a_decay_for_each_group(runner)
    after(runner.alg, "update", torch.optim.lr_scheduler.ExponentialLR(runner.alg.optimizer, 0.4).step)


def critic_warm_up(runner):
    mlp_of(runner).requires_grad_(False)
    after(runner.alg, "update", lambda: mlp_of(runner).requires_grad_(True))


def imitation_on_the_same_optimizer(runner):
    def imitate():
        runner.alg.optimizer.zero_grad()
        mlp_of(runner)(torch.ones(1, 2)).square().sum().backward()
        runner.alg.optimizer.step()

    after(runner.alg, "update", imitate)


def learning_in_chunks(runner):
    learn = runner.learn
    runner.learn = lambda count: [(learn(1), clamp_std(runner)()) for _ in range(count)]


def every_other_update_skipped(runner):
    update, results = runner.alg.update, []

    def skipping():
        results.append(results[-1] if len(results) == 2 else update())
        return results[-1]

    runner.alg.update = skipping


@pytest.mark.parametrize("mode", ["eager", "emulated"])
@pytest.mark.parametrize(
    "change",
    [
        *(std_clamped_after_the_update, settings_on_a_ramp, entropy_follows_the_logged_deviation),
        *(a_rate_and_a_decay_for_each_group, decoupled_decay, groups_under_the_adaptive_schedule, torchs_scheduler),
        *(critic_warm_up, imitation_on_the_same_optimizer, learning_in_chunks, every_other_update_skipped),
    ],
)
def test_common_changes_stay_on_the_fast_path_and_equal_rsl_rls_result(change, mode, tmp_path):
    config = train_cfg(schedule="fixed", num_mini_batches=1, learning_rate=3e-3)
    assert_updates_agree(config, mode, tmp_path, iterations=3, change=change)


@pytest.mark.parametrize("way", ["train_mode", "until", "switch"])
def test_a_frozen_normaliser_stays_as_it_is(way):
    runner = build(HOOKED, train_cfg())
    runner.learn(1)
    if way == "train_mode":
        after(runner if MAJOR == 3 else runner.alg, "train_mode", normalizer_of(runner).eval)
    elif way == "until":
        normalizer_of(runner).until = 1
    else:
        setattr(actor_of(runner), "actor_" * (MAJOR == 3) + "obs_normalization", False)
    before = copy.deepcopy(normalizer_of(runner).state_dict())
    runner.learn(2)
    assert_same(normalizer_of(runner).state_dict(), before)
    assert runner._isaac_collect.training.trainer.policy.critic.normalizer.count > 2 * before["count"] > 0


def test_what_scripts_look_at_is_there(tmp_path):
    class Runner(HOOKED):
        def learn(self, count):
            self.alg.act(self.env.get_observations())
            super().learn(count)

        def save(self, path):
            seen.append(actor_of(self).action_std if MAJOR == 3 else actor_of(self).output_std)

    seen, counts = [], []
    runner = build(Runner, train_cfg() | {"save_interval": 50}, tmp_path)
    after(runner.env, "step", lambda: counts.append(int(normalizer_of(runner).count)))
    runner.learn(3)
    assert torch.equal(seen[-1][0], std_of(runner)) and counts[0] < counts[6] < counts[12]
    assert not runner._isaac_collect.uses_rsl_rl_loop
    assert pickle.loads(pickle.dumps(runner.alg.storage)).observations["policy"].is_contiguous()


def test_settings_add_up_and_a_later_learn_follows_new_ones(monkeypatch):
    monkeypatch.setattr("isaac_collect.rsl_rl.settings.installed", {"resets": {"path": "missing.csv"}})
    with pytest.raises(ic.UsageError, match="missing.csv"):
        build(HOOKED, with_settings(train_cfg(), "resets.order=uniform")).learn(1)
    monkeypatch.undo()
    runner = build(HOOKED, train_cfg())
    runner.learn(1)
    runner.cfg["isaac_collect"] = ["final_obs=off"]
    runner.learn(1)
    assert runner._isaac_collect.training.trainer.collector.final_obs == "off"
    with pytest.raises(ic.UsageError, match="the ppo settings have no effect"):
        build(ours.DistillationRunner, with_settings(train_cfg(distil=True), "ppo.extra_loss=os:getcwd")).learn(1)


def test_a_save_from_anywhere_is_current(tmp_path):
    runner = build(HOOKED, train_cfg() | {"save_interval": 50}, tmp_path)
    after(runner.env, "step", lambda: runner.env.steps == 14 and runner.save(str(tmp_path / "early.pt")))
    runner.learn(3)
    twin = build(HOOKED, train_cfg(), tmp_path / "twin")
    twin.learn(2)
    runner.load(str(tmp_path / "early.pt"))
    assert_same(state_of(runner), state_of(twin))


@pytest.mark.parametrize("change", [hook_after_the_step, wrapped_step, gradient_mask, own_bootstrap])
def test_a_patch_in_mid_run_hands_the_rest_to_rsl_rl(change, tmp_path, capsys):
    runner = build(HOOKED, train_cfg(), tmp_path)
    logged = []

    def patch_after_the_second():
        logged.append(runner.current_learning_iteration)
        if len(logged) == 2:
            change(runner, None)

    after_logging(runner, patch_after_the_second)
    runner.learn(4)
    assert "leaves the rest of this learn() to rsl_rl, since " in capsys.readouterr().out
    assert logged == [0, 1, 2, 3] and runner.env.steps == 24 and (tmp_path / "model_3.pt").exists()
    assert {float(entry["step"]) for entry in state_of(runner)["moments"].values()} == {16}
    assert runner.alg.storage.observations["policy"].std() > 0.1 and len(list(tmp_path.glob("events.*"))) == 1
    assert change not in (hook_after_the_step, wrapped_step) or std_of(runner).max() <= 0.55


def test_under_learn_ours_a_patch_in_mid_run_is_an_error(tmp_path):
    runner = build(HOOKED, with_settings(train_cfg(), "learn=ours") | {"save_interval": 50}, tmp_path)
    after_logging(runner, lambda: runner.current_learning_iteration == 1 and forward_hook(runner, None))
    with pytest.raises(ic.UsageError, match="learn=ours cannot hold, since a MLP in .* has a hook"):
        runner.learn(4)
    assert (tmp_path / "model_1.pt").exists()


def test_a_wrapper_that_reaches_the_storage_unseen_learns_nothing_from_it_while_it_is_empty(tmp_path):
    runner = build(HOOKED, train_cfg(), tmp_path)
    update, seen = runner.alg.update, []
    runner.alg.update = lambda: (seen.append(getattr(runner.alg, "egarots"[::-1]).rewards.min().item()), update())[1]
    runner.learn(2)
    assert len(seen) == 2 and max(seen) < -0.1
    runner = build(HOOKED, train_cfg(), tmp_path)
    after(runner.alg, "update", lambda: getattr(runner.alg, "egarots"[::-1]).rewards)
    runner.learn(3)
    assert runner._isaac_collect.uses_rsl_rl_loop and runner.env.steps == 18


@from_version_5
def test_a_model_that_no_graph_can_hold_is_left_to_rsl_rl_before_anything_has_changed(tmp_path):
    def reading(runner, patch):
        latent = type(runner.alg.actor).get_latent
        derive(runner.alg.actor, get_latent=lambda *x, **y: latent(*x, **y) * max(1, float(x[1]["policy"].max())))

    runner = build(HOOKED, with_settings(train_cfg(), "execution=emulated"))
    reading(runner, None)
    with pytest.raises(ic.UsageError, match="execution=emulated.*our learner says"):
        runner.learn(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("isaac_collect.graphs.executor.resolve_execution", lambda *_: "emulated")  # as on a GPU
        assert_same(state_of(trained(HOOKED, reading, tmp_path)), state_of(trained(stock(), reading, tmp_path)))


def test_a_change_to_rnd_is_noticed(tmp_path):
    runner = build(HOOKED, train_cfg(rnd_cfg=dict(RND)), tmp_path)
    reward = runner.alg.rnd.get_intrinsic_reward
    runner.alg.rnd.get_intrinsic_reward = lambda obs: reward(obs).fill_(1)
    runner.learn(1)
    assert runner._isaac_collect.uses_rsl_rl_loop and runner.alg.intrinsic_rewards.eq(1).all()


def test_a_learn_that_was_patched_before_install_still_runs(monkeypatch, tmp_path):
    kind = sys.modules["rsl_rl.runners"].OnPolicyRunner
    for each in (kind, rsl_rl.runners.DistillationRunner):
        for name in vars(each).keys() & {"__init__", "learn", "_configure_multi_gpu"}:
            monkeypatch.setattr(each, name, vars(each)[name])
    calls = []
    after(kind, "learn", lambda: calls.append(1))
    ours.install()
    build(kind, train_cfg(), tmp_path).learn(1)
    assert calls == [1]
