"""What a resume and a fine-tune carry along, and what they start anew."""

from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Walk, assert_same
from support.features import words_for
from support.sims import metrics, run

import isaac_collect as ic
from isaac_collect.run.folder import RunFolder

PUCK = ["task=support.features:puck", "num_envs=13", "num_steps_per_env=4", "policy.hidden_dims=[8]", *words_for()]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Coach:
    def __init__(self):
        self.stage = {"name": "easy", "passed": set()}
        self.recent = deque(maxlen=3)
        self.counts = np.zeros(2)


class Coached(Walk):
    capturable = False

    def __init__(self, num_envs=6, device="cpu", cost=1.0):
        super().__init__(num_envs, device)
        self.cost, self.coach = cost, Coach()

    def step(self, action):
        self.levels = getattr(self, "levels", torch.zeros(self.num_envs)) + 1
        steps = int(self.levels[0])
        self.coach.stage["name"] = f"after {steps}"
        self.coach.stage["passed"].add(steps)
        self.coach.recent.append(steps)
        self.coach.counts += [1, 2]
        reward, ends = super().step(action)
        return self.cost * reward - 1, ends


COACHED = ["num_steps_per_env=4", "policy.hidden_dims=[4]"]


def test_a_resume_brings_back_all_plain_data_that_the_env_leads_to():
    ic.train(*COACHED, "iterations=2", "run_dir=a", env=Coached())
    task = Coached()
    ic.train("resume=a", "iterations=3", env=task)
    assert task.levels.tolist() == [12] * 6
    assert task.coach.stage == {"name": "after 12", "passed": set(range(1, 13))}
    assert task.coach.recent == deque([10, 11, 12]) and task.coach.recent.maxlen == 3
    assert task.coach.counts.tolist() == [12, 24]


def test_what_cannot_be_saved_is_named_once():
    def swap(trainer, _):
        trainer.env.unwrapped.coach.schedule = iter(range(9))

    ic.train(*COACHED, "iterations=3", "save_interval=1", "run_dir=a", env=Coached(), callbacks=[swap])
    assert Path("a/train.log").read_text().count("coach/schedule") == 1


@pytest.mark.parametrize(("changed", "starts_anew"), [("env.cost=30", True), ("ppo.lam=0.7", False)])
def test_the_best_checkpoint_starts_anew_with_another_reward(changed, starts_anew):
    def spoil(trainer, _):
        trainer.best_return = 1e9 if trainer.iteration == 2 else trainer.best_return

    words = "task=test_carried:Coached", "num_envs=6", *COACHED, "save_interval=1"
    ic.train(*words, "iterations=2", "run_dir=a", callbacks=[spoil])
    run("train", "resume=a", changed, "iterations=4")
    assert (RunFolder("a").load("best")["iteration"] > 2) == starts_anew


def test_the_best_checkpoint_starts_anew_with_another_time_limit():
    run("train", "task=cartpole", "num_envs=16", *COACHED[1:], "iterations=3", "save_interval=1", "run_dir=a")
    run("train", "resume=a", "env.max_episode_length=3", "iterations=5")
    assert RunFolder("a").load("best")["iteration"] > 3


def test_a_fine_tune_keeps_the_number_of_envs_unless_it_is_typed():
    run("train", *PUCK, "iterations=1", "run_dir=a")
    run("train", "init_from=a", "iterations=1", "run_dir=b")
    run("train", "init_from=a", "num_envs=5", "iterations=1", "run_dir=c")
    assert [metrics(Path(name))[0]["steps"] for name in "bc"] == [13 * 4, 5 * 4]


@pytest.mark.parametrize(
    ("done", "typed", "frozen"), [(5, [], 0), (2, [], 1), (5, ["ppo.critic_warmup_iterations=2"], 2)]
)
def test_a_fine_tune_takes_what_is_left_of_a_warm_up(done, typed, frozen):
    run("train", *PUCK, "ppo.critic_warmup_iterations=3", f"iterations={done}", "run_dir=a")
    before = ic.load_policy("a").actor.mlp[0].weight
    is_frozen = []

    def look(trainer, _):
        is_frozen.append(torch.equal(trainer.policy.actor.mlp[0].weight, before))

    ic.train("init_from=a", *typed, "iterations=3", "run_dir=b", callbacks=[look])
    assert sum(is_frozen) == frozen


@pytest.mark.parametrize("done", [2, 5])
def test_a_fine_tune_takes_what_is_left_of_the_imitation(done):
    run("train", *PUCK, "iterations=1", "run_dir=teacher")
    imitation = "teacher=teacher", "ppo.imitation_coef=0.8", "ppo.imitation_decay_iterations=4"
    run("train", *PUCK, *imitation, f"iterations={done}", "run_dir=a")
    run("train", "init_from=a", "iterations=0", "run_dir=b")
    ppo = RunFolder("b").read_config()["ppo"]
    assert ppo["imitation_coef"] == pytest.approx(0.8 * max(0, 1 - done / 4))
    assert done > 4 or ppo["imitation_decay_iterations"] == 4 - done


def test_reward_groups_keep_their_values_by_name():
    run("train", *PUCK, "reward_groups={task:[nearness],style:[effort]}", "iterations=2", "run_dir=a")
    run("train", "init_from=a", "reward_groups={style:[effort],task:[nearness]}", "iterations=0", "run_dir=b")
    before, after = (ic.load_policy(name).critic.mlp[-1] for name in "ab")
    assert_same(after.weight, before.weight.flip(0))
    assert_same(after.bias, before.bias.flip(0))


def test_observation_groups_in_another_order_are_refused():
    run("train", *PUCK, "policy.obs_groups.actor=[policy,velocity]", "iterations=1", "run_dir=a")
    with pytest.raises(ic.UsageError, match="order"):
        ic.train("init_from=a", "policy.obs_groups.actor=[velocity,policy]", "iterations=1", "run_dir=b")


class Counting(ic.PPO):
    """Its key is one that SAC has too."""

    count = 0

    def update(self, batch):
        self.count += 1
        return super().update(batch)

    def state_dict(self):
        return super().state_dict() | {"env_steps": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count = state["env_steps"]


def test_a_fine_tune_keeps_a_subclasses_state_whatever_its_key():
    run("train", *PUCK, "algorithm=test_carried:Counting", "iterations=3", "run_dir=a")
    counts = []
    ic.train("init_from=a", "iterations=1", "run_dir=b", callbacks=[lambda t, _: counts.append(t.algorithm.count)])
    assert counts == [4]


def test_sac_from_a_run_of_ppo_is_refused_in_the_commands_words():
    run("train", *PUCK, "iterations=1", "run_dir=a")
    with pytest.raises(ic.UsageError, match="init_from"):
        ic.train("init_from=a", *words_for("sac"), "iterations=1", "run_dir=b")
