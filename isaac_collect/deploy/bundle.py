"""Writes what a controller needs beside policy.onnx: deploy.yaml, controller.py and check.json."""

import hashlib
import importlib
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from isaac_collect.deploy.model import Deployed
from isaac_collect.policy.network import Network
from isaac_collect.run.folder import unused_path, write_atomically
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import Key, dotted

FORMAT = 1  # of deploy.yaml and check.json. `controller.py` has the same number.
CONTROLLER = Path(__file__).with_name("controller.py")
_CHECKED_STEPS = 3  # in check.json, beyond those that fill the longest history
Plain = dict[str, Any]


def weights_digest(actor: Network) -> str:
    """Returns a short hash of the actor's weights, by which a stale export shows."""
    digest = hashlib.sha256()
    for value in actor.state_dict().values():
        if isinstance(value, Tensor):
            digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def _file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _layout_of(x: Tensor) -> Plain:
    return {"shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch.")}


def deploy_config(model: Deployed, deployment: Plain) -> Plain:
    """Returns the content of deploy.yaml. `deployment` is from `Env.deployment`, and has a `description`."""
    description = deployment["description"]
    groups, observations = _observations(model.actor, description["groups"])
    examples = iter(model.example())
    inputs = {name: _layout_of(next(examples)) for name in model.obs_names}
    hidden_state = {}
    for name, start in zip(model.memory_names, examples):
        is_uniform = bool((start == start.flatten()[0]).all())
        hidden_state[name] = _layout_of(start) | {"start": start.flatten()[0].item() if is_uniform else start.tolist()}
    terms = [*description["actions"].values(), *observations.values(), *groups.values()]
    return {
        "format": FORMAT,
        "run": deployment.get("run"),
        "iteration": deployment.get("iteration"),
        "weights": weights_digest(model.actor),
        "undescribed": [*description["undescribed"], *(x["undescribed"] for x in terms if "undescribed" in x)],
        "step_dt": description["step_dt"],
        **{name: [] for name in ("joint_names", "stiffness", "damping", "default_joint_pos")},
        **description["joints"],
        "commands": description["commands"],
        "actions": description["actions"],
        "observations": observations,
        "observation_groups": groups,
        "history_order": "oldest_first",
        "inputs": inputs,
        "has_time_step": bool(model.motion_names),
        "hidden_state": hidden_state,
        "action_bounds": deployment["action_bounds"],
    }


def _observations(actor: Network, described: Plain) -> tuple[Plain, Plain]:
    """Returns the groups that the actor reads, and their terms, both in the order of its inputs."""
    groups = {}
    terms = []
    for key in (*actor.vector_keys, *actor.image_keys):
        layout, group_terms = _group(key, math.prod(actor.inputs[key].shape), described)
        groups[dotted(key)] = {"input": "_".join(key) if key in actor.image_keys else "obs", "layout": layout}
        if layout == "undescribed":
            groups[dotted(key)]["undescribed"] = f"The terms of {dotted(key)} are joined along an inner dimension."
        terms += [(key[0], name, term | {"group": dotted(key)}) for name, term in group_terms.items()]
    uses = Counter(name for _, name, _ in terms)
    return groups, {name if uses[name] == 1 else f"{group}.{name}": term for group, name, term in terms}


def _group(key: Key, width: int, described: Plain) -> tuple[str, Plain]:
    """Returns the layout and the terms of one of the actor's inputs. One that no manager makes is a single term."""
    group = described.get(key[0])
    if group:
        terms = {name: term for name, term in group["terms"].items() if key[1:] in ((), (name,))}
        if sum(term["width"] * term["history_length"] for term in terms.values()) == width:
            return group["layout"], terms
    term = {"width": width, "scale": [1.0], "clip": None, "history_length": 1}
    if described:
        term["undescribed"] = f"The observation {dotted(key)} is not made by the task's terms. Pass it as it is."
    return "by_term", {dotted(key): term}


def read_config(folder: Path) -> Plain | None:
    """Returns the folder's deploy.yaml, or None if it has none. One that we have not written is refused."""
    path = folder / "deploy.yaml"
    if not path.exists():
        return None
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML. Mend it, or remove it and export again: {error}") from error
    if not isinstance(config, dict) or not {"format", "weights"} <= config.keys():
        raise UsageError(f"{path} was not written by isaac-collect export. Move it away, or use another folder.")
    if not isinstance(config["format"], int) or config["format"] > FORMAT:
        raise UsageError(f"{path} has format {config['format']}, and this release reads up to {FORMAT}. Upgrade.")
    return config


def is_our_controller(path: Path, config: Plain | None) -> bool:
    """True if the file is as an export has written it, and so holds nobody's work."""
    return _file_digest(path) in (_file_digest(CONTROLLER), (config or {}).get("controller"))


def write_bundle(folder: Path, config: Plain, model: Deployed) -> list[str]:
    """Writes the three files beside policy.onnx, and returns lines for the user."""
    script = folder / "controller.py"
    earlier = read_config(folder)
    keeps_script = script.exists() and not is_our_controller(script, earlier)
    lines = []
    if earlier and earlier.get("checksum") != _checksum(earlier):
        kept = (folder / "deploy.yaml").replace(unused_path(folder, "deploy_edited", ".yaml"))
        lines.append(f"Your changes to deploy.yaml are kept in {kept}. Carry them over to the new one.")
    config = json.loads(json.dumps(config | {"controller": _file_digest(CONTROLLER)}))  # so that YAML has no anchors
    config["checksum"] = _checksum(config)
    text = yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=120, allow_unicode=True)
    _write(folder / "deploy.yaml", text.encode())
    lines.append(f"Wrote {folder / 'deploy.yaml'}.")
    if keeps_script:
        lines.append(f"Kept {script}, since it has been changed. Remove it to get ours again.")
    else:
        _write(script, CONTROLLER.read_bytes())
        lines.append(f"Wrote {script}.")
    (folder / "check.json").unlink(missing_ok=True)
    if all(group["layout"] != "undescribed" for group in config["observation_groups"].values()):
        _write(folder / "check.json", json.dumps({"format": FORMAT, "steps": _recorded(folder, model)}).encode())
        lines.append(f"Wrote {folder / 'check.json'}.")
    return lines + [f"Not in deploy.yaml: {note}" for note in config["undescribed"]]


def _checksum(config: Plain) -> str:
    """Returns a hash of the other entries, by which a user's changes show."""
    return hashlib.sha256(repr([x for x in config.items() if x[0] != "checksum"]).encode()).hexdigest()[:16]


def _write(path: Path, content: bytes) -> None:
    write_atomically(path, lambda file: file.write(content))


def _recorded(folder: Path, model: Deployed) -> list[Plain]:
    """Returns a few steps of the controller on made-up terms, for a port to check itself against."""
    controller = importlib.import_module("isaac_collect.deploy.controller").Controller(folder)  # It needs onnxruntime.
    config = controller.config
    random = np.random.default_rng(0)
    takes_choices = bool(model.actor.input_spec.one_hot)
    steps = []
    for _ in range(_CHECKED_STEPS + max(term["history_length"] for term in config["observations"].values())):
        terms = {}
        for name, term in config["observations"].items():
            is_whole = "int" in config["inputs"][config["observation_groups"][term["group"]]["input"]]["dtype"]
            values = random.integers(0, 100, term["width"]) if is_whole else random.normal(0, 0.3, term["width"])
            terms[name] = values.round(0 if takes_choices else 3).tolist()
        observations = controller.observe(terms)
        step = {"terms": terms, "action": controller.act(observations).tolist()}
        if "obs" in observations:
            step["obs"] = observations["obs"].ravel().tolist()
        described = [name for name, term in config["actions"].items() if term["kind"] != "undescribed"]
        steps.append(step | {"targets": {name: controller.targets(name).tolist() for name in described}})
    return steps
