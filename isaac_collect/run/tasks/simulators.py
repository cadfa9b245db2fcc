"""Isaac Lab's and mjlab's registered tasks: their configs, agent defaults and launch."""

import importlib
import importlib.metadata
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Self

import gymnasium
import torch

from isaac_collect.envs.base import Env
from isaac_collect.envs.wrap import wrap
from isaac_collect.interop.agent_file import convert_any
from isaac_collect.interop.rsl_rl_config import check_runner, convert
from isaac_collect.run.tasks.loader import Launch, TaskLoader
from isaac_collect.sims import isaac_versions
from isaac_collect.utils.errors import UsageError, check_choice, unknown
from isaac_collect.utils.ranks import world_size
from isaac_collect.utils.tensors import dotted, flatten, nest

# The keys under which an Isaac Lab task registers agent configs. Without agent=, the first that it has applies.
_DEFAULT_AGENTS = [f"{library}_cfg_entry_point" for library in ("rsl_rl", "rl_games", "skrl_amp", "skrl")]
_MJLAB_NUM_ENVS = 4096  # Its configs say 1, and leave the count to the command line.

log = logging.getLogger("isaac_collect")


class SimulatorLoader(TaskLoader):
    """What the loaders of Isaac Lab and mjlab share."""

    def shipped_defaults(self) -> list[str]:
        return ["simulator"]

    def _for_play(self, play_config: Any, typed: dict[str, Any]) -> Self:
        """Return this loader without the stored run's env.* settings that the task's play config has no place for.

        `typed` are those given to `play` itself. They stay, so that a typo is an error. `play_config` is changed.
        """
        kept = {}
        for key, value in flatten(self.env).items():
            try:
                _with_overrides(play_config, {key: value})
            except UsageError:
                if key not in flatten(typed):
                    log.info(
                        "The task's play config has no env.%s, so that setting of the run is left out.", dotted(key)
                    )
                    continue
            kept[key] = value
        return replace(self, env=nest(kept))


class MjlabLoader(SimulatorLoader):
    """Opens a task of mjlab's registry."""

    may_be_mjlab = True

    def config(self, play: bool) -> Any:
        """Return the task's env config, for training or for play, with the run's env.* settings applied."""
        registry = importlib.import_module("mjlab.tasks.registry")
        config = registry.load_env_cfg(self.name, play=play)
        config.episode_length_s = registry.load_env_cfg(self.name).episode_length_s  # Play configs never time out.
        return _with_overrides(config, self.env)

    def agent_defaults(self, agent: str | None, user: dict[str, Any]) -> dict[str, Any]:
        count = self.config(play=False).scene.num_envs
        defaults = super().agent_defaults(agent, user)
        defaults |= {"num_envs": count if count > 1 else _MJLAB_NUM_ENVS, "stagger": True}
        if agent == "none":
            return defaults
        registry = importlib.import_module("mjlab.tasks.registry")
        check_runner(registry.load_runner_cls(self.name))
        return defaults | convert(registry.load_rl_cfg(self.name), user)

    @contextmanager
    def open(self, launch: Launch) -> Iterator[Env]:
        loader = self
        if launch.play:
            loader = self._for_play(replace(self, env={}).config(play=True), launch.typed_env)
        config = loader.config(launch.play)
        config.scene.num_envs = launch.num_envs
        config.seed = launch.seed
        if getattr(config.commands.get("motion"), "motion_file", True) == "":
            raise UsageError(f"{self.name} tracks a clip. Name it with env.commands.motion.motion_file=<file.npz>.")
        env_class = importlib.import_module("mjlab.envs").ManagerBasedRlEnv
        with closing(env_class(config, str(launch.device), "rgb_array" if launch.video else None)) as made:
            yield wrap(made)


class IsaacLabLoader(SimulatorLoader):
    """Opens a task of Isaac Lab, within its launcher."""

    has_launcher = True

    def configs(self, agent: str | None, play: bool) -> tuple[Any, Any]:
        """Return the task's env config with the run's settings applied, and the agent config of that entry point."""
        sim = {name: self.sim[name] for name in ("physics", "renderer") if name in self.sim}
        choices = [f"{name}={value}" for name, value in sim.items()] + [f"presets={p}" for p in self.presets]
        # A preset is a named variant of a part of the config, in Isaac Lab 3.0. A bare word may name one, which only
        # Isaac Lab can tell, so it applies those settings (`named`) itself.
        texts = {key: value for key, value in flatten(self.env).items() if isinstance(value, str)}
        named = [f"env.{dotted(key)}={value}" for key, value in texts.items() if re.fullmatch(r"[a-zA-Z_]\w*", value)]
        try:
            _with_overrides(isaac_versions.load_configs(self.name, None, choices, play)[0], self.env)  # finds typos
            if isaac_versions.is_version_2():
                named = []
            config, agent_config = isaac_versions.load_configs(self.name, agent, choices + named, play)
        except (ValueError, ImportError) as error:
            raise UsageError(str(error)) from error
        rest = {key: value for key, value in flatten(self.env).items() if f"env.{dotted(key)}={value}" not in named}
        return _with_overrides(config, rest), agent_config

    def agent_defaults(self, agent: str | None, user: dict[str, Any]) -> dict[str, Any]:
        entries = gymnasium.spec(self.name).kwargs
        registered = [key for key, value in entries.items() if key.startswith(("rsl_rl", "rl_games", "skrl")) and value]
        if agent not in (None, "none"):
            check_choice(f"agent config of {self.name}:", agent, [*registered, "none"])
        candidates = [agent] if agent else _DEFAULT_AGENTS
        entry = next((name for name in candidates if name in registered), None)
        config, agent_config = self.configs(entry, play=False)
        defaults = {"num_envs": config.scene.num_envs, "stagger": True}
        if entry is None:
            others = [key for key, value in entries.items() if key.endswith("_cfg_entry_point") and value]
            others = [key for key in others if key != "env_cfg_entry_point"]
            if agent is None and others:
                raise UsageError(
                    f"{self.name} has none of the agent configs that apply by default, only {', '.join(others)}. Name "
                    "one of rsl_rl, rl_games or skrl with agent=, or use agent=none and settings of your own."
                )
            return defaults
        converted = convert_any(agent_config, defaults | user)
        if agent or entry.startswith("rsl_rl"):
            return defaults | converted
        log.info("%s has no rsl_rl config, so its %s applies. agent=none ignores that.", self.name, entry)
        if _needs_networks_apart(user):
            converted["policy"]["share_trunk"] = False
        return defaults | converted | {"agent": entry}

    @contextmanager
    def open(self, launch: Launch) -> Iterator[Env]:
        isaac_versions.check_no_env_is_open()
        loader = self
        if launch.play:
            play_config, _ = replace(self, env={}).configs(None, play=True)
            loader = self._for_play(play_config, launch.typed_env)
        config, _ = loader.configs(None, launch.play)
        config.log_dir = config.log_dir or launch.log_dir
        config.scene.num_envs = launch.num_envs
        config.seed = launch.seed
        config.sim.device = str(launch.device)
        options = isaac_versions.with_display(launcher_options(self.sim, launch.device), launch.viewer, launch.video)
        with isaac_versions.launched(config, options):
            try:
                made = self._build(config)
            except FileNotFoundError as error:
                raise UsageError(
                    f"{error} If this machine is offline, set ISAACSIM_ASSET_ROOT to local assets."
                ) from error
            with closing(made):
                yield wrap(made)

    def _build(self, config: Any) -> Any:
        """Build the env. With sim.frontend=warp it is a Warp env, whose task code is Warp kernels and not torch."""
        if self.sim.get("frontend", "torch") == "torch":
            made = gymnasium.make(self.name, cfg=config)
            if hasattr(config, "possible_agents"):  # One policy acts for all, as under rsl_rl.
                return importlib.import_module("isaaclab.envs").multi_agent_to_single_agent(made)
            return made
        frontend = importlib.import_module("isaaclab_experimental.envs.frontend")
        try:
            return frontend.WarpFrontend.build_env(config, self.name)
        except frontend.FrontendIncompatibleError as error:
            raise UsageError(
                f"{self.name} cannot run as a Warp env: {error}\n"
                "Warp envs need sim.physics=newton_mjwarp, and a Warp form of the task. Otherwise drop sim.frontend."
            ) from error


def _needs_networks_apart(user: dict[str, Any]) -> bool:
    """Return whether the user's settings rule out the shared trunk that rl_games' and skrl's configs often have."""
    keys = {dotted(key) for key in flatten(user)}
    return any(key.startswith(("policy.critic", "policy.obs_groups", "policy.share_cnn")) for key in keys)


def register_isaac_lab_tasks(sim: dict[str, Any], device: torch.device) -> None:
    isaac_versions.register_tasks(launcher_options(sim, device))
    for entry_point in importlib.metadata.entry_points(group="isaaclab.tasks"):  # as Isaac Lab's own commands do
        entry_point.load()


def launcher_options(sim: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the options for Isaac Lab's launcher. Without the rank's device, all would render on the first GPU."""
    check_choice("sim.frontend", sim.get("frontend", "torch"), ("torch", "warp"))
    if sim.get("frontend") == "warp" and isaac_versions.is_version_2():
        raise UsageError("Isaac Lab 2.3 has no Warp envs. Drop sim.frontend, or upgrade to 3.0.")
    options = {name: value for name, value in sim.items() if name not in ("physics", "renderer", "frontend")}
    options["device"] = str(device)
    if world_size() > 1 and device.type == "cuda":  # Both launchers take `distributed` to mean a GPU.
        options["distributed"] = True
    return options


def _with_overrides(config: Any, overrides: Mapping) -> Any:
    """Set values in a tree of dataclasses and dicts. Unlike the simulators' own overrides, a typo is an error."""
    for key, value in flatten(overrides).items():
        node = config
        for depth, name in enumerate(key):
            entries = node if isinstance(node, dict) else getattr(node, "__dict__", {})
            is_last = depth == len(key) - 1
            is_term_param = is_last and isinstance(node, dict) and depth > 0 and key[depth - 1] == "params"
            if name not in entries and not is_term_param:  # A term's function may take more than its config lists.
                prefix = ".".join(("env", *key[:depth]))
                raise unknown(
                    "key", f"{prefix}.{name}", (f"{prefix}.{n}" for n in entries if not str(n).startswith("_"))
                )
            if not is_last:
                node = entries[name]
            elif isinstance(entries.get(name), tuple) and isinstance(value, list):
                entries[name] = tuple(value)
            elif _is_a_range(entries.get(name)) and type(value) in (int, float):
                entries[name] = value, value
            else:
                entries[name] = value
    return config


def _is_a_range(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(type(x) in (int, float) for x in value)
