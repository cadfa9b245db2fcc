"""Runs the manual's commands at a small size. As a script, it writes the reference pages and wraps the lines.

A block that follows "Save this as `name`:" is that file. A page's `bash` blocks run in order, in one folder. Each runs
in the venv of the simulator that it names, or that the page's title names.
"""

import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from support import torchrun
from support.sims import run

import isaac_collect as ic
from isaac_collect.run.config.help import as_typed, described_settings

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("knowledge_base/*.md"))
PAGES = [ROOT / "README.md", *MANUAL]
WRAPPED = [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
WIDTH = 120
# Commands that install or test, and what runs them in CI
ELSEWHERE = {
    r"make test$": ".ci/run",
    r"make walk$": "sims/test_c_physics.py, which runs its script small",
    r"python3.12 -m venv|pip install isaaclab": "the Makefile, with uv",
    r'pip install "?\.': "sims/test_install.py",
    r"isaac-collect run (isaaclab |step_graphs=true )train": "sims/test_isaac_lab_rsl_rl.py and sims/test_mjlab.py",
}
SMALL = {
    "train": ["num_envs=8", "num_steps_per_env=4"],
    "warmup": ["num_envs=8", "num_steps_per_env=2"],
    "profile": ["num_envs=2", "num_steps_per_env=4", "policy.hidden_dims=[8]"],
    "play": ["episodes=1", "env.episode_length_s=0.1"],
    "sim2sim": ["steps=3"],
    "evaluate": ["env.episode_length_s=0.1"],
    "compare": ["env.episode_length_s=0.1", "episodes=8"],
}
MY_TRAIN = """from support.prefix import build, rsl_rl, train_cfg
build(rsl_rl.runners.OnPolicyRunner, train_cfg(), "logs").learn(1)
"""


def blocks(page, language):
    found = re.findall(r"(?:[Ss]ave\s(?:this|it)\sas\s`(\S+)`:\n\n)?```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)
    return [(name, text) for name, kind, text in found if language in (None, kind)]


def commands(page, simulator):
    found = []
    for _, block in blocks(page, "bash"):
        for line in block.replace("\\\n", "").splitlines():
            named = page.read_text().partition("\n")[0] + (line if "isaac-collect run" in block else block)
            needs = "mjlab" if re.search("Go1|Mjlab-", named) else "isaaclab" if "Isaac-" in named else None
            line = line.partition(" # ")[0].strip()
            if needs == simulator and not any(re.match(pattern, line) for pattern in ELSEWHERE):
                found.append(shlex.split(line))
    return found


def pages_for(simulator):
    return [page for page in PAGES if commands(page, simulator)]


def smaller(command, words, simulator):
    words = [*words, *(word for word in SMALL.get(command, ()) if simulator or not word.startswith("env."))]
    if command in ("train", "collect") and not {"iterations=0", "out=episodes.hdf5"} & {*words}:
        words.append(f"iterations={1 + any(word.startswith('resume=runs') for word in words)}")
    if "run_dir=runs/first" in words:  # It has a best checkpoint only once an episode has ended.
        words.append("env.max_episode_length=2")
    if command == "evaluate" and any(word.startswith(("vary.", "failures=")) for word in words):
        words.append("episodes=8")
    if simulator and any(word.startswith("failures=") for word in words):  # Go1 has no time to fall by itself.
        words += ["env.terminations.fell_over.params.limit_angle=0", "steps_before=1"]
    if "step_graphs=true" in words:
        words.append("execution=emulated")
    if "algorithm=sac" in words:
        words += ["sac.num_warmup_transitions=8", "sac.replay_buffer_capacity=999", "sac.batch_size=8"]
    if "--multirun" in words:  # Each job starts a process.
        words = [word.replace("seed=0,1", "seed=0") for word in words]
    return words


def set_the_scene(page, simulator):
    """The files that the page gives, and those that it takes for granted."""
    for name, text in blocks(page, None):
        if name:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
    Path("my_train.py").write_text(MY_TRAIN)
    for folder in ("configs", "scripts") if "in the checkout" in page.read_text() else ():
        Path(folder).symlink_to(ROOT / folder)
    np.savez("motion.npz", state=np.zeros((9, 4)))
    words = [word for command in commands(page, simulator) for word in command]
    if "run=runs/first" in words and "run_dir=runs/first" not in words:
        run("train", *smaller("train", ["run_dir=runs/first"], None))
    if "init_from=logs/model_149.pt" in words:
        run("train", *smaller("train", ["task=Isaac-Cartpole", "run_dir=logs"], simulator))
        run("export", "run=logs", "format=rsl_rl")
        Path("logs/model_1.pt").rename("logs/model_149.pt")


def in_a_process(program, words):
    if program == "torchrun":
        small = smaller("train", [], None) if "train" in words else []
        return torchrun(*words[1:], *small)
    Path("srun").write_text('#!/bin/sh\nexec "$@"\n')
    Path("srun").chmod(0o755)
    small = smaller("train", [], None)
    of_make = shlex.join([*small, f"run_dir={Path.cwd()}/made"])
    command = {
        "python": [sys.executable, *words],
        "sbatch": ["bash", *words, *small],
        "make": [
            "make",
            "-C",
            ROOT,
            "-o",
            ".venv/.base",
            f"BIN={Path(sys.executable).parent}",
            *words,
            f"ARGS={of_make}",
        ],
    }[program]
    path = os.pathsep.join([".", str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT / "tests")}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def run_the_commands(page, simulator, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    set_the_scene(page, simulator)
    for program, *words in commands(page, simulator):
        if words[:1] == ["run"]:  # It replaces its process.
            program, words = "python", ["-m", "isaac_collect", *words]
        if program == "isaac-collect":
            run(words[0], *smaller(words[0], words[1:], simulator))
        else:
            done = in_a_process(program, words)
            assert done.returncode == 0, done.stdout + done.stderr


LEARNING = ["update", "state_dict", "load_state_dict"]
HOOKS = ["before_iteration", "after_iteration", "on_log", "on_divergence", "wants_save", "on_save", "on_end"]
API = {
    "Training": {"train": [], "Callback": HOOKS, "load_policy": [], "export": [], "evaluate": []},
    "Envs": {"wrap": [], "launch": [], "make": [], "graph_step": [], "Task": ["reset", "step", "observe"]},
    "Policies": {"ActorCritic": ["update_normalizer"], "unroll": []},
    "Collecting": {
        "Collector": [
            "collect",
            "fake_tensordict",
            "episodes",
            "validation_episodes",
            "logs",
            "capture",
            "state_dict",
            "load_state_dict",
        ],
        "ResetDataset": ["split", "extend"],
        "record": [],
        "apply_motion_frame": [],
        "shifted_gae": [],
        "to_torchrl": [],
        "whole_episodes": [],
    },
    "Learners": {
        "Learner": ["prepare", "loss", "unroll", "capture", *LEARNING],
        **{"Needs": [], "setting": []},
        **{"PPO": [], "Distillation": [], "SAC": LEARNING, "RND": ["reward"], "AMP": ["reward"]},
    },
    "Errors": {"UsageError": [], "CaptureError": [], "NonFiniteError": []},
}


def _signature(name, value):
    if isinstance(value, type) and issubclass(value, Exception):
        return name
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    return name + str(inspect.Signature([p for p in parameters if p.name != "self"]))


def _described(value):
    """A docstring's prose, and what it says of each argument."""
    text = inspect.getdoc(value) or ""
    argument = re.compile(r"^([\w, ]+): (.*(?:\n    .*)*)\n?", re.MULTILINE)
    meanings = {name: " ".join(meaning.split()) for name, meaning in argument.findall(text)}
    return re.sub(r"\n{3,}", "\n\n", argument.sub("", text)).strip(), meanings


def api_reference():
    lines = [
        "# The Python API",
        "These are the public names after `import isaac_collect as ic`. This page is generated from the code. "
        "The [settings](config.md) of the policy and the learners are keywords here.",
    ]
    for title, names in API.items():
        lines.append(f"## {title}")
        for name, members in names.items():
            value = getattr(ic, name)
            prose, arguments = _described(value)
            items = [f"- `{key}`: {text}" for key, text in arguments.items() if value is not ic.ActorCritic]
            for member in members:
                method = getattr(value, member)
                items.append(" ".join([f"- `.{_signature(member, method)}`", *_described(method)[0].split()]))
            lines += [f"**`ic.{_signature(name, value)}`**", prose, *["\n".join(items)] * bool(items)]
    return wrapped("\n\n".join(lines) + "\n")


def settings_list(group):
    """Of the settings right below `group`. Those of `run` are the ones at the top, and wandb's."""
    prefix = "" if group == "run" else f"{group}."
    lines = []
    for key, about in described_settings().items():
        if key.startswith(prefix) and "." not in key.removeprefix(prefix).removeprefix("wandb."):
            lines.append(f"- `{as_typed(key, about)}` {about.meaning}\n")
    return "".join(lines)


def with_current_settings(text):
    """A list that follows `<!-- ppo -->` is written from the code."""
    a_list = r"(<!-- ([\w.]+) -->\n)(?:(?:- |  ).*\n)*"
    return wrapped(re.sub(a_list, lambda match: match[1] + settings_list(match[2]), text))


def _filled(match):
    """One paragraph, or one item of a list. Short code and links stay on one line."""
    whole = r"`[^`]{1,60}`|\[[^]]{1,40}\]\("
    code_or_link = re.compile(rf"{whole}|(`[^`]+`)")
    text = code_or_link.sub(lambda found: found[1] or found[0].replace(" ", "\0"), " ".join(match[0].split()))
    marker = re.match(r"(- |\d+\. )?", text)[0]
    options = {"subsequent_indent": " " * len(marker), "break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, WIDTH, **options).replace("\0", " ")


def wrapped(page):
    """The page with its prose filled to WIDTH. Code, tables, titles and HTML stay as they are."""
    prose = re.compile(r"^[^\s|#<].*(?:\n(?!- |\d+\. |<)(?: *\S.*))*", re.MULTILINE)
    parts = re.split(r"(^```.*?^```)", page, flags=re.MULTILINE | re.DOTALL)
    return "".join(part if part.startswith("```") else prose.sub(_filled, part) for part in parts)


if __name__ == "__main__":
    (ROOT / "knowledge_base/api.md").write_text(api_reference())
    page = ROOT / "knowledge_base/config.md"
    page.write_text(with_current_settings(page.read_text()))
    for page in WRAPPED:
        page.write_text(wrapped(page.read_text()))
