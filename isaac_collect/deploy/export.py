"""Exports a policy for a robot. Each network's file is checked against the policy before it is kept."""

import copy
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from isaac_collect.deploy.bundle import deploy_config, read_config, weights_digest, write_bundle
from isaac_collect.deploy.model import CHECKED_STEPS, Deployed
from isaac_collect.deploy.onnx_file import write_onnx
from isaac_collect.deploy.torchscript import write_torchscript
from isaac_collect.envs.wrap import wrap
from isaac_collect.graphs.executor import uncompiled
from isaac_collect.policy.actor_critic import Policy, is_policy
from isaac_collect.policy.any_policy import as_policy
from isaac_collect.policy.network import Network, StockNetwork
from isaac_collect.run.migrations import describes_other_inputs
from isaac_collect.utils.errors import UsageError
from isaac_collect.utils.tensors import dotted

_TOLERANCE = 1e-4  # for `Deployed.largest_error`
_NETWORK_FILES = ("policy.onnx", "policy.pt")
_NO_ENV = "the policy does not know its env. Pass env=, or use isaac-collect export for an older run."


def export(policy: Any, folder: str | os.PathLike, env: Any = None) -> list[Path]:
    """Write the actor to `folder`, as `isaac-collect export` does, and return the files of its networks.

    policy: an ActorCritic, or with `env` also a module or a TensorDictModule.
    env: gives the action's clip and deploy.yaml. A policy from `load_policy` has those already.
    """
    if not is_policy(policy):
        policy = _on_the_cpu(policy, env)
    deployment = getattr(policy, "deployment", {})
    if env is not None:
        origin = {key: deployment[key] for key in ("run", "iteration") if key in deployment}
        deployment = origin | wrap(env).deployment(policy.actor.vector_keys)
    folder = Path(folder).expanduser()
    lines = export_policy(policy, folder, deployment)
    for line in lines:
        if not line.startswith("Wrote"):
            warnings.warn(line, stacklevel=2)
    return [folder / name for name, line in zip(_NETWORK_FILES, lines) if line.startswith("Wrote")]


def _on_the_cpu(module: Any, env: Any) -> Policy:
    """Returns a copy of a user's module as a deterministic policy for one robot."""
    if not isinstance(module, torch.nn.Module):
        raise UsageError("export takes an ic.ActorCritic, a module or a TensorDictModule. For a run, use load_policy.")
    if env is None:
        raise UsageError("Only an ic.ActorCritic knows its observations. For this module, pass its env as env=.")
    cpu = torch.device("cpu")
    one_robot: Any = SimpleNamespace(spec=replace(wrap(env).spec, device=cpu), num_envs=1, device=cpu)
    return as_policy(copy.deepcopy(module).cpu().eval(), one_robot, deterministic=True)


def export_policy(policy: Policy, folder: Path, deployment: dict[str, Any]) -> list[str]:
    """Write policy.onnx, policy.pt where torch still has TorchScript, and the bundle. Returns a line about each."""
    actor = copy.deepcopy(policy.actor).cpu().eval().requires_grad_(False)
    read_config(folder)  # refuses a deploy.yaml that is someone else's
    folder.mkdir(parents=True, exist_ok=True)
    bounds = _action_bounds(deployment)
    model = Deployed(actor, deployment.get("motion", {}), bounds).eval()
    metadata = _metadata(actor, deployment)
    with warnings.catch_warnings(), uncompiled():
        warnings.simplefilter("ignore")  # Both exporters warn about their own internals.
        lines = [_keep_if_right(folder / "policy.onnx", lambda path: write_onnx(model, path, metadata))]
        obstacle = _why_no_torchscript(actor)
        if obstacle:
            (folder / "policy.pt").unlink(missing_ok=True)  # It would be another policy's.
            lines.append(f"No policy.pt: {obstacle}")
        else:
            without_motion = Deployed(actor, {}, bounds).eval()
            lines.append(_keep_if_right(folder / "policy.pt", lambda path: write_torchscript(without_motion, path)))
    if "description" not in deployment:
        return [*lines, f"No deploy.yaml: {deployment.get('not_described', _NO_ENV)}"]
    return lines + write_bundle(folder, deploy_config(model, deployment), model)


def _action_bounds(deployment: dict[str, Any]) -> list | None:
    """Returns the lowest and the highest action that ran. An older run has stored only `clip_actions`."""
    limit = deployment.get("clip_actions")
    return deployment.get("action_bounds", None if limit is None else [-limit, limit])


def _why_no_torchscript(actor: Network) -> str | None:
    if not hasattr(torch.jit, "script"):
        return "this version of torch has no TorchScript."
    if actor.recurrent and (actor.image_keys or not isinstance(actor, StockNetwork)):
        return "rsl_rl's TorchScript has no form for custom memory, or memory with images."
    return None


def _keep_if_right(path: Path, write: Callable[[Path], float]) -> str:
    """Keep the file only if its error, which `write` returns, is within the tolerance. Return a line about it."""
    partial = path.with_name(f".partial{path.suffix}")
    try:
        error = write(partial)
        if not error <= _TOLERANCE:
            raise UsageError(
                f"{path.name} differs from the policy by {error:.2g}, so it was not kept. "
                "Remove Python state and randomness from the network."
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return f"Wrote {path}. Over {CHECKED_STEPS} steps it matches the policy to {error:.1e}."


def _metadata(actor: Network, deployment: dict[str, Any]) -> dict[str, str]:
    """Return the texts that the ONNX file carries for a robot's code. `deployment` is from `Env.deployment`."""
    metadata = {"obs_groups": ",".join(map(dotted, actor.inputs)), **deployment.get("metadata", {})}
    if describes_other_inputs(deployment, actor.vector_keys):
        metadata = {name: text for name, text in metadata.items() if not name.startswith("observation_")}
    facts = {name: deployment.get(name) for name in ("run", "iteration", "clip_actions")}
    facts |= {"step_dt": deployment.get("description", {}).get("step_dt"), "weights": weights_digest(actor)}
    return metadata | {name: str(value) for name, value in facts.items() if value is not None}
