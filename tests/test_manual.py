"""The manual's examples run, and its reference pages agree with the code."""

import re
import subprocess
import sys

import numpy as np
import pytest
import yaml
from manual import API, PAGES, ROOT, api_reference, blocks, pages_for, run_the_commands, with_current_tables
from sim_support import metrics, run
from support import starts
from surface import config_keys

import isaac_collect as ic
from isaac_collect.run.config import SETTINGS, TrainConfig

WITH_PYTHON = [page for page in PAGES if blocks(page, "python") and page.name != "walkthrough.md"]  # That needs mjlab.


def text_of(name):
    return (ROOT / f"knowledge_base/{name}.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_for(None), ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path, monkeypatch):
    run_the_commands(page, None, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_the_python_runs(page, tmp_path):
    """A page's blocks run in order, as one program. Only the sizes are cut."""
    program = "\n".join(text for _, text in blocks(page, "python"))
    program = re.sub(r"num_envs=\d{3,}", "num_envs=16", re.sub(r"(islice\(collector), \d+", r"\1, 2", program))
    (tmp_path / "page.py").write_text(program + "\nprint('ran to the end')")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "ran to the end" in done.stdout, done.stderr


def test_the_api_reference_is_current():
    assert {name for names in API.values() for name in names} == {*ic.__all__} - {"__version__"}
    assert text_of("api") == api_reference(), "Run make docs"


def test_the_tables_of_settings_are_current_and_have_every_setting():
    texts = [page.read_text() for page in PAGES]
    assert list(map(with_current_tables, texts)) == texts, "Run make docs"
    listed = set(re.findall(r"^\| `([\w.]+?)(?:\.<name>)?` \|", "\n".join(texts), re.MULTILINE))
    explained_with_their_owner = ("ppo.critic_cfg.", "sac.symmetry_cfg.")
    keys = {key for key, about in SETTINGS.items() if about.meaning and not key.startswith(explained_with_their_owner)}
    assert len(keys) > 150 and keys - listed == set()
    without_effect = {"distillation.num_mini_batches", "distillation.sequence_length"}
    assert {key for key in config_keys() if not key.startswith("policy.")} - listed == without_effect


def test_the_config_reference_has_every_setting_of_the_policy_with_its_default():
    page, defaults = text_of("config"), TrainConfig().policy
    assert [name for name in defaults if f"`policy.{name}" not in page] == []
    rows = re.findall(r"^\| `policy\.(\w+)` \| `?([^|`]+)`? \|", page, re.MULTILINE)
    assert len(rows) > 20 and {key: yaml.safe_load(text) for key, text in rows} == {k: defaults[k] for k, _ in rows}


def test_the_page_of_metrics_has_those_of_real_runs_and_no_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "motion.csv").write_text("x,y\n0,0\n1,1\n")
    np.savez("rows.npz", **starts(3))
    runs = {
        "ppo": "ppo.rnd_cfg.weight=1 ppo.bounds_loss_coef=1 ppo.schedule=rl_games_legacy amp.motions=motion.csv "
        "amp.obs_group=start amp.hidden_dims=[2] amp.replay_buffer_capacity=9 ppo.num_learning_epochs=1 "
        "validation.path=rows.npz",
        "distillation": "algorithm=distillation teacher=ppo execution=emulated",
        "legged": "teacher=ppo ppo.imitation_coef=1 ppo.smoothness.value_coef=1 estimator.target=start",
        "sac": "algorithm=sac sac.num_warmup_transitions=1 sac.replay_buffer_capacity=99 sac.batch_size=4",
    }
    logged = set()
    for name, words in runs.items():
        small = "task=support:Walk", "num_envs=4", "num_steps_per_env=3", "iterations=1", "policy.hidden_dims=[4]"
        run("train", *small, "device=cpu", f"run_dir={name}", *words.split())
        logged |= metrics(tmp_path / name)[0].keys()
    listed = {
        name
        for cell in re.findall(r"^\| (`.*?) \|", text_of("metrics"), re.MULTILINE)
        for name in cell.split("`")[1::2]
    }
    assert {name for name in logged - listed if name.partition("/")[2] not in listed} == set()
    assert listed - logged == {"env/<name>", "critic/<name>", "symmetry_loss", "extra_loss", "extra_loss/<name>"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                file,
                anchor,
            )
