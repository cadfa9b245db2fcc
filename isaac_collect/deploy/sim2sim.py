"""Steps a task with the exported files alone, beside the policy, and tells where the two differ.

A controller for each env gets the raw terms and chooses the action. The task's own managers compute the observation
and the joint targets, and the policy its action, so each of the controller's three stages has a reference.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from isaac_collect.deploy.bundle import Plain, deploy_config
from isaac_collect.deploy.model import Deployed
from isaac_collect.envs.base import Env, Request
from isaac_collect.policy.actor_critic import ActorCritic
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.imports import import_named
from isaac_collect.utils.tensors import Key, Leaves, dotted, snapshot

TOLERANCE = 1e-5  # of a value's size, or of 1 for a smaller one
_STEPS_BETWEEN_TIME_OUTS = 30  # So often one of the envs is made to time out.
# These keys of deploy.yaml say where it came from, or change with a curriculum.
_NOT_COMPARED = ("format", "run", "iteration", "weights", "undescribed", "commands")


class Difference(NamedTuple):
    size: float
    step: int
    what: str


class Result(NamedTuple):
    """What `compare_with_the_task` has found."""

    largest: Difference
    first: Difference | None  # the first that is beyond the tolerance
    resets: int
    unchecked: list[str]  # the action terms whose targets the controller cannot compute


def config_differences(exported: Plain, policy: ActorCritic, env: Env) -> list[str]:
    """Returns a sentence for each entry of deploy.yaml that is not what the task has now."""
    deployment = env.deployment(policy.actor.vector_keys)
    if "description" not in deployment:
        raise UsageError(f"sim2sim has nothing to compare with: {deployment['not_described']}")
    actor = policy.actor
    live = deploy_config(Deployed(actor, deployment.get("motion", {}), None), deployment)
    return [x for key in live if key not in _NOT_COMPARED for x in _differences(key, exported.get(key), live[key])]


def _differences(path: str, exported: Any, live: Any) -> Iterator[str]:
    """Yields how two values differ. The user may add keys, and may fill in what the task does not tell."""
    if isinstance(live, dict) and isinstance(exported, dict):
        if path in ("actions", "observations") and list(exported) != list(live):
            yield f"{path} are {list(exported)} in deploy.yaml, and the task has {list(live)}."
        elif live.get("kind") != "undescribed":
            for key, value in live.items():
                yield from _differences(f"{path}.{key}", exported.get(key), value)
    elif isinstance(live, list) and isinstance(exported, list) and len(live) == len(exported):
        for i, pair in enumerate(zip(exported, live)):
            yield from _differences(f"{path}[{i}]", *pair)
    elif live is not None and exported != live:
        yield f"{path} is {exported} in deploy.yaml, and the task has {live}."


class _Comparison:
    """Keeps the largest difference, and the first that is too large."""

    def __init__(self) -> None:
        self.step = 0
        self.largest = Difference(0.0, 0, "nothing")
        self.first: Difference | None = None

    def add(self, found: np.ndarray, expected: np.ndarray, names: Sequence[str]) -> None:
        """Compares two arrays. `names` says what each entry is."""
        found, expected = (np.ravel(x).astype(np.float64) for x in (found, expected))
        with np.errstate(invalid="ignore"):
            errors = np.where(found == expected, 0.0, np.abs(found - expected) / np.maximum(np.abs(expected), 1.0))
        errors = np.nan_to_num(errors, nan=np.inf)
        if errors.max() > self.largest.size:
            self.largest = Difference(errors.max(), self.step, names[int(errors.argmax())])
        if self.first is None and errors.max() > TOLERANCE:
            position = int((errors > TOLERANCE).argmax())
            self.first = Difference(errors[position], self.step, names[position])


def _term_names(config: Plain, input_name: str) -> list[str]:
    """Returns the term that each number of one of the network's inputs belongs to."""
    names = []
    for group_name, group in config["observation_groups"].items():
        terms = {name: term for name, term in config["observations"].items() if term["group"] == group_name}
        histories = [np.full((term["history_length"], term["width"]), name) for name, term in terms.items()]
        if group["layout"] == "by_step":
            histories = [np.concatenate(histories, axis=1)]
        if group["input"] == input_name:
            names += [f"the observation {name}" for history in histories for name in history.ravel()]
    return names


def _taps(env: Env) -> AbstractContextManager[Any]:
    """Returns a context that yields what reads a simulator's raw terms and joint targets, or None for other envs."""
    if not hasattr(env.unwrapped, "observation_manager"):
        return nullcontext()
    return import_named("isaac_collect.sims.taps:tapped")(env.unwrapped)


def _raw_terms(config: Plain, obs: Leaves, raw: dict[Key, torch.Tensor]) -> dict[str, np.ndarray]:
    """Returns each term's raw values [envs, ...]. The last action is left to the controller, as on a robot."""
    by_name = {dotted(key): x for key, x in (obs | raw).items()}
    terms = {}
    for name, term in config["observations"].items():
        group = term["group"].partition(".")[0]
        if "last_action_of" not in term and (found := by_name.keys() & {name, f"{group}.{name}"}):
            terms[name] = by_name[max(found, key=len)].cpu().numpy()
    return terms


@torch.no_grad()
def compare_with_the_task(env: Env, policy: ActorCritic, controller_class: Any, folder: Path, steps: int) -> Result:
    """Runs so many steps, with resets. Sensor noise and delays are off, since they stand for the robot's own."""
    actor = policy.actor
    model = Deployed(actor, {}, None)
    controllers = [controller_class(folder) for _ in range(env.num_envs)]
    config = controllers[0].config
    names = {name: _term_names(config, name) for name in model.obs_names}
    action_names = [f"the action of {name}" for name, term in config["actions"].items() for _ in range(term["width"])]
    comparison = _Comparison()
    unchecked: set[str] = set()
    resets = 0
    with _taps(env) as taps, env.holding_curriculum():
        obs = snapshot(env.reset())
        memory = actor.fresh_memory(env.num_envs)
        for comparison.step in range(steps):
            terms = _raw_terms(config, obs, taps.raw if taps else {})
            expected_inputs = dict(zip(model.obs_names, (x.cpu().numpy() for x in model.pack_obs(obs))))
            params, memory = actor(obs, memory)
            expected_action = env.action_that_runs(actor.distribution.mode(params))
            expected_actions = expected_action.cpu().numpy()
            for i, controller in enumerate(controllers):
                inputs = controller.observe({name: x[i] for name, x in terms.items()})
                for name, x in inputs.items():
                    comparison.add(x, expected_inputs[name][i], names[name])
                comparison.add(controller.act(inputs), expected_actions[i], action_names)
            action = torch.from_numpy(np.stack([controller.action for controller in controllers]))
            if (comparison.step + 1) % _STEPS_BETWEEN_TIME_OUTS == 0:
                env.time_out(comparison.step // _STEPS_BETWEEN_TIME_OUTS % env.num_envs)
            step = env.step(action.to(expected_action).view_as(expected_action), Request())
            if taps:
                unchecked.update(_compare_targets(comparison, controllers, taps.targets))
            done = (step.terminated | step.truncated).bool()
            if env.resets_late(with_inputs=False) and done.any():  # Such an env spends its next step on the reset.
                step = step._replace(obs=env.reset())
                done = torch.ones_like(done)
            for i in done.nonzero().flatten().tolist():
                controllers[i].reset()
                resets += 1
            memory = actor.clear(memory, done)
            obs = snapshot(step.obs)
    env.make_writable()
    if not taps:
        unchecked.update(name for name, term in config["actions"].items() if term["kind"] == "undescribed")
    return Result(comparison.largest, comparison.first, resets, sorted(unchecked))


def _compare_targets(comparison: _Comparison, controllers: list[Any], simulated: Plain) -> Iterator[str]:
    """Compares each action term's targets, joint by joint and by name. Yields the terms that cannot be compared."""
    for name, term in controllers[0].config["actions"].items():
        try:
            found = np.stack([controller.targets(name) for controller in controllers])
        except NotImplementedError:
            yield name
            continue
        if name not in simulated:
            yield name
            continue
        joints, targets = simulated[name]
        claimed = term["joint_names"] or joints or list(range(found.shape[1]))
        if joints and sorted(claimed) == sorted(joints):  # Other names show among deploy.yaml's differences.
            targets = targets[:, [joints.index(joint) for joint in claimed]]
        for row, expected in zip(found, targets.cpu().numpy()):
            comparison.add(row, expected, [f"the target of {joint} in {name}" for joint in claimed])
