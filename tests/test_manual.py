"""The manual's examples run, and its reference pages agree with the code."""

import re
import subprocess
import sys

import numpy as np
import pytest
from manual import (
    API,
    MANUAL,
    PAGES,
    ROOT,
    WIDTH,
    WRAPPED,
    api_reference,
    blocks,
    described_settings,
    pages_for,
    run_the_commands,
    with_current_settings,
)
from support import starts
from support.sims import metrics, run
from surface import config_keys

import isaac_collect as ic

WITH_PYTHON = [page for page in PAGES if blocks(page, "python")]


def text_of(name):
    return (ROOT / f"knowledge_base/{name}.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_for(None), ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path, monkeypatch):
    run_the_commands(page, None, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_the_python_runs(page, tmp_path):
    """A page's blocks run in order, as one program. Only the sizes are cut. mjlab's run in its own tests."""
    program = "\n".join(text for _, text in blocks(page, "python") if "import mjlab" not in text)
    program = re.sub(r"num_envs=\d{3,}", "num_envs=16", re.sub(r"(islice\(collector), \d+", r"\1, 2", program))
    (tmp_path / "page.py").write_text(program + "\nprint('ran to the end')")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "ran to the end" in done.stdout, done.stderr


def test_the_api_reference_is_current():
    assert {name for names in API.values() for name in names} == {*ic.__all__} - {"__version__"}
    assert text_of("api") == api_reference(), "Run make docs"


def test_the_reference_for_settings_is_current_and_has_every_setting():
    page = text_of("config")
    assert with_current_settings(page) == page, "Run make docs"
    listed = set(re.findall(r"^- `([\w.]+?)(?:\.<name>)?=", page, re.MULTILINE))
    explained_with_their_owner = ("ppo.critic_cfg.", "sac.symmetry_cfg.")
    keys = {key for key in described_settings() if not key.startswith(explained_with_their_owner)}
    assert len(keys) > 180 and keys - listed == set()
    assert set(config_keys()) - listed == {"distillation.num_mini_batches", "distillation.sequence_length"}  # no effect


def test_the_manual_is_short_and_the_readme_leads_to_every_page():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 19_000
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"(knowledge_base/{page.name}" not in readme] == []


@pytest.mark.parametrize("page", WRAPPED, ids=lambda page: page.name)
def test_only_a_table_has_long_lines(page):
    assert [line for line in page.read_text().splitlines() if len(line) > WIDTH and line[0] != "|"] == []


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
    entries = re.findall(r"^- (`.*?`): ", text_of("metrics"), re.MULTILINE)
    listed = {name for entry in entries for name in entry.split("`")[1::2]}
    logged = {name.replace("error/start", "error/<term>") for name in logged}
    of_groups = {
        f"{name}/<group>" for name in ("reward", "value_loss", "explained_variance")
    }  # see sims/test_scoring.py
    listed -= of_groups
    assert {name for name in logged - listed if name.partition("/")[2] not in listed} == set()
    assert listed - logged == {"env/<name>", "critic/<name>", "symmetry_loss", "extra_loss", "extra_loss/<name>"}


@pytest.mark.parametrize("page", WRAPPED, ids=lambda page: page.name)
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
