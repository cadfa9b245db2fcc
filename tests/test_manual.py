"""The manual's examples run, and its reference pages agree with the code."""

import re
import subprocess
import sys

import pytest
import yaml
from manual import API, PAGES, ROOT, api_reference, blocks, pages_for, run_the_commands
from sim_support import metrics, run
from surface import config_keys

import isaac_collect as ic
from isaac_collect.algorithms.amp import AMPConfig
from isaac_collect.run.config import TrainConfig
from isaac_collect.tensors import dotted, flatten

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
    assert text_of("api") == api_reference(), "Run python tests/manual.py"


def test_the_config_reference_has_every_key_with_its_default():
    page = text_of("config")
    for group, name in {"sac": "sac", "distillation": "sim_to_real", "amp": "amp"}.items():
        page += re.sub(r"`(\w+)`", rf"`{group}.\1`", text_of(name))
    without_effect = {"amp.joint_grad_norm", "amp.sequence_length", "distillation.sequence_length"}
    keys = {*config_keys(), *(f"amp.{name}" for name in AMPConfig.__dataclass_fields__)} - without_effect
    assert [key for key in keys if f"`{key}" not in page] == []
    defaults = {dotted(key): x for key, x in flatten(TrainConfig().to_dict()).items()}
    rows = re.findall(r"^\| `([\w.]+)` \| `?([^|`]+)`? \|", text_of("config"), re.MULTILINE)
    assert len(rows) > 80 and {key: yaml.safe_load(text) for key, text in rows} == {k: defaults[k] for k, _ in rows}


def test_the_page_of_metrics_has_those_of_real_runs_and_no_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "motion.csv").write_text("x,y\n0,0\n1,1\n")
    runs = {
        "ppo": "ppo.rnd_cfg.weight=1 ppo.bounds_loss_coef=1 ppo.schedule=rl_games_legacy amp.motions=motion.csv "
        "amp.obs_group=start amp.hidden_dims=[2] amp.replay_buffer_capacity=9 ppo.num_learning_epochs=1",
        "distillation": "teacher=ppo execution=emulated",
        "sac": "sac.num_warmup_transitions=1 sac.replay_buffer_capacity=99 sac.batch_size=4",
    }
    logged = set()
    for algorithm, words in runs.items():
        small = "task=support:Walk", "num_envs=4", "num_steps_per_env=3", "iterations=1", "policy.hidden_dims=[4]"
        run("train", *small, "device=cpu", f"algorithm={algorithm}", f"run_dir={algorithm}", *words.split())
        logged |= metrics(tmp_path / algorithm)[0].keys()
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
