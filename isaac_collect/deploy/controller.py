"""Runs an exported policy: from raw observation terms to joint targets. It needs NumPy, PyYAML and onnxruntime.

    controller = Controller("the/exported/folder")
    targets = controller.step({"base_ang_vel": ..., "joint_pos": ..., ...})    # once in every `step_dt` seconds

Call `reset()` before each new episode. Run this file to test it, or a change to it, against check.json.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import yaml

FORMAT = 1  # of deploy.yaml
Arrays = dict[str, np.ndarray]


class Controller:
    """Does the scaling, the history, the hidden state and the targets, all as deploy.yaml says."""

    def __init__(self, folder: str | Path) -> None:
        self.config = yaml.safe_load(Path(folder, "deploy.yaml").read_bytes())
        if self.config["format"] > FORMAT:
            raise ValueError("deploy.yaml has a newer format. Use the controller.py that came with it.")
        network = str(Path(folder, "policy.onnx"))
        self.session = onnxruntime.InferenceSession(network, providers=["CPUExecutionProvider"])
        if self.session.get_modelmeta().custom_metadata_map.get("weights") != self.config["weights"]:
            raise ValueError("deploy.yaml and policy.onnx are from two different exports. Copy both again.")
        self.reset()

    def reset(self) -> None:
        self.steps = 0
        self.history: dict[str, list[np.ndarray]] = {}  # each term's last values, the oldest first
        self.action = np.zeros(sum(term["width"] for term in self.config["actions"].values()), np.float32)
        self.outputs: Arrays = {}  # all that the network gave on the last step, such as its `estimate`
        states = self.config["hidden_state"]
        self.hidden_state = {name: np.full(x["shape"], x["start"], x["dtype"]) for name, x in states.items()}

    def step(self, terms: dict[str, Any]) -> Arrays:
        """Takes each observation term's raw value, and returns each action term's targets for its `joint_names`."""
        self.act(self.observe(terms))
        return {name: self.targets(name) for name in self.config["actions"]}

    def observe(self, terms: dict[str, Any]) -> Arrays:
        """Adds this step to the history, and returns the network's observations."""
        groups: dict[str, list[np.ndarray]] = {}
        for name, term in self.config["observations"].items():
            value = self._processed(name, term, self._raw(name, term, terms))
            earlier = self.history.get(name, [value] * term["history_length"])  # The first value fills the history.
            self.history[name] = [*earlier[1:], value]
            steps = np.stack(self.history[name])
            is_reversed = {"oldest_first": False, "newest_first": True}[self.config["history_order"]]
            groups.setdefault(term["group"], []).append(steps[::-1] if is_reversed else steps)
        parts: dict[str, list[np.ndarray]] = {}
        for name, histories in groups.items():
            group = self.config["observation_groups"][name]
            if group["layout"] == "by_step":
                histories = [np.concatenate(histories, axis=1)]
            elif group["layout"] != "by_term":
                raise NotImplementedError(f"deploy.yaml cannot describe how the group {name} is joined.")
            parts.setdefault(group["input"], []).extend(x.ravel() for x in histories)
        inputs = self.config["inputs"]
        return {name: np.concatenate(parts[name]).reshape(x["shape"]).astype(x["dtype"]) for name, x in inputs.items()}

    def _raw(self, name: str, term: dict, terms: dict[str, Any]) -> np.ndarray:
        if name in terms:
            return np.asarray(terms[name], np.float32).ravel()
        if "last_action_of" in term:  # It may be left out, since the controller knows it.
            return np.concatenate([self.action_of(action) for action in term["last_action_of"]])
        raise KeyError(f"The observation term {name!r} is missing. Pass all of {list(self.config['observations'])}.")

    def _processed(self, name: str, term: dict, value: np.ndarray) -> np.ndarray:
        if value.size != term["width"] or np.isnan(value).any():
            raise ValueError(f"The observation term {name!r} must be {term['width']} numbers, and is {value}.")
        if term["clip"] is not None:
            value = np.clip(value, *np.array(term["clip"], np.float32))
        return value * np.float32(term["scale"])

    def act(self, observations: Arrays) -> np.ndarray:
        """Runs the network for one step, and returns its action, which it has clipped as in training."""
        inputs = observations | {f"{name}_in": x for name, x in self.hidden_state.items()}
        if self.config["has_time_step"]:
            inputs["time_step"] = np.full((1, 1), self.steps, np.float32)
        outputs = dict(zip((x.name for x in self.session.get_outputs()), self.session.run(None, inputs)))
        if not np.isfinite(outputs["actions"]).all():
            raise ValueError("The policy's action is not finite. Stop the robot, and check its sensors.")
        self.outputs = outputs
        self.hidden_state = {name: outputs[f"{name}_out"] for name in self.hidden_state}
        self.action = outputs["actions"].ravel()
        self.steps += 1
        return self.action

    def action_of(self, name: str) -> np.ndarray:
        """Returns one action term's part of the last action."""
        widths = [term["width"] for term in self.config["actions"].values()]
        return dict(zip(self.config["actions"], np.split(self.action, np.cumsum(widths)[:-1])))[name]

    def targets(self, name: str) -> np.ndarray:
        """Returns `clip(offset + scale * action)`. For a `relative_position`, add the joints' positions to that."""
        term = self.config["actions"][name]
        if term["kind"] == "undescribed":
            raise NotImplementedError(f"deploy.yaml cannot describe {name!r}. Override `targets` with what it does.")
        targets = np.float32(term["offset"]) + np.float32(term["scale"]) * self.action_of(name)
        if term["clip"] is not None:
            targets = np.clip(targets, *np.array(term["clip"], np.float32).T)
        return targets


def largest_error(controller: Controller, check_file: Path) -> float:
    """Returns how far the controller is from the recorded steps, which start at a reset."""
    controller.reset()
    errors = []
    for step in json.loads(check_file.read_bytes())["steps"]:
        errors.append(np.abs(controller.act(controller.observe(step["terms"])) - step["action"]).max())
        errors += [np.abs(controller.targets(name) - x).max() for name, x in step["targets"].items()]
    return float(np.max(errors))


if __name__ == "__main__":
    here = Path(__file__).parent
    error = largest_error(Controller(here), here / "check.json")
    print(f"The largest difference from check.json is {error:.1e}.")
    raise SystemExit(0 if error <= 1e-4 else 1)
