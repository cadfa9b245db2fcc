"""A run's settings, with their defaults and their meaning."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any

from isaac_collect.algorithms.amp import AMPConfig
from isaac_collect.algorithms.distillation import Distillation, DistillationConfig
from isaac_collect.algorithms.ppo import PPO
from isaac_collect.algorithms.ppo_config import CriticConfig, PPOConfig
from isaac_collect.algorithms.rnd import RNDConfig
from isaac_collect.algorithms.sac import SAC
from isaac_collect.algorithms.sac_config import SACConfig
from isaac_collect.algorithms.symmetry import SymmetryConfig
from isaac_collect.collect.final_obs import FINAL_OBS
from isaac_collect.errors import UsageError, check_choice, check_count, check_flag
from isaac_collect.graphs.executor import EXECUTIONS
from isaac_collect.guards import NONFINITE
from isaac_collect.policy.actor_critic import check_settings, default_settings
from isaac_collect.policy.rnn.recurrent import RNN_KERNELS

ALGORITHMS: dict[str, type] = {"ppo": PPO, "distillation": Distillation, "sac": SAC}
# What a run optimises, beside the sections of its learners
OBJECTIVE = ["algorithm", "reward_models", "amp", "postproc", "resets", "clip_actions", "extras"]
OBJECTIVE += ["truncation_wins", "finite_horizon"]
_PARTS_OF_PPO: dict[str, Any] = {"symmetry_cfg": SymmetryConfig, "rnd_cfg": RNDConfig, "critic_cfg": CriticConfig}


def _setting(default: Any, meaning: str = "") -> Any:
    """A default that is callable makes the value."""
    value = {"default_factory": default} if callable(default) else {"default": default}
    return field(**value, metadata={"meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class ResetsConfig:
    path: str | None = _setting(None, "a file of start states")
    order: str = _setting("shuffle", "sequential, uniform, weighted or failures")
    fields: Any = _setting(None, "[names], or {name: [columns]}")
    weights: str | None = _setting(None, "the field that holds them")
    floor: float = _setting(0.1, "with order=failures, the share of draws that is spread evenly")
    success: list[str] | None = _setting(None, 'termination terms that mean success; by default one called "success"')
    apply: str | None = _setting(None, "motion_frame, or module:function")
    states: str = _setting("initial", "or all, for recorder files")
    quaternions: str | None = _setting(None, "xyzw or wxyz; by default the simulator's own")
    decimal: str | None = _setting(None, '"." or ","')
    storage: str = _setting("auto", "device or host")

    def __post_init__(self) -> None:
        if self.path is None and (self.fields or self.weights or self.apply or self.success or self.order != "shuffle"):
            raise UsageError("The resets settings need a dataset. Add resets.path=<file>.")
        if self.success and self.order != "failures":
            raise UsageError("resets.success is only used by resets.order=failures. Set that order, or drop it.")


@dataclass(frozen=True, kw_only=True)
class WandbConfig:
    project: str = _setting("isaac-collect")
    entity: str | None = _setting(None)
    name: str | None = _setting(None, "by default the run folder's, or a sweep job's overrides")
    group: str | None = _setting(None, "by default the sweep's folder")
    mode: str | None = _setting(None, "online, offline or disabled")


def _policy_defaults() -> dict[str, Any]:
    return default_settings() | {"one_hot": True}


def _ppo_defaults() -> dict[str, Any]:
    return asdict(PPOConfig()) | dict.fromkeys(("extra_loss", *_PARTS_OF_PPO))


def _sac_defaults() -> dict[str, Any]:
    return asdict(SACConfig()) | {"value_range": list(SACConfig.value_range), "symmetry_cfg": None}


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    task: str | None = _setting("cartpole", "built-in, an Isaac Lab, mjlab or Gymnasium id, or module:factory")
    imports: list[str] = _setting(list, "packages to import first, which register your own tasks")
    agent: str | None = _setting(
        None, "another registered config, or a YAML file of rsl_rl, rl_games or skrl. none ignores the task's"
    )
    presets: list[str] = _setting(list, "Isaac Lab's presets")
    env: dict[str, Any] = _setting(dict, "env.<path>=value reaches the task's config or options")
    sim: dict[str, Any] = _setting(dict, "sim.<name>=value reaches Isaac Lab's launcher")
    extras: list[str] = _setting(list, "entries of the env's extras to record as observation groups")

    num_envs: int = _setting(1024, "on each rank")
    num_steps_per_env: int = _setting(24)
    iterations: int = _setting(150, "in all, also when resuming")
    seed: int = _setting(0)
    device: str = _setting("auto", "cpu, cuda or cuda:<index>")
    execution: str = _setting("auto", "eager, cuda_graph or emulated")
    compile: bool = _setting(False)
    step_graphs: bool = _setting(False, "also replay the simulator's own step as graphs")
    rnn_kernel: str = _setting("auto", "triton or torch, for LSTM and GRU layers in the update")
    precision: str = _setting("fp32", "or bf16, for the update")
    tf32: bool = _setting(True, "on a GPU")

    policy: dict[str, Any] = _setting(_policy_defaults, "policy=mlp|lstm|gru, and the arguments of ic.ActorCritic")
    algorithm: str = _setting("ppo", "sac, distillation, or module:Class with my_class.<name>=")
    ppo: dict[str, Any] = _setting(_ppo_defaults, "rsl_rl's names, and extra_loss=module:function")
    sac: dict[str, Any] = _setting(_sac_defaults, "rsl_rl 6.1's names")
    distillation: dict[str, Any] = _setting(lambda: asdict(DistillationConfig()), "rsl_rl's names")
    amp: dict[str, Any] = _setting(dict, "amp.motions=env or a file switches adversarial motion priors on")
    teacher: str | None = _setting(None, "for distillation: a run or checkpoint, ours or rsl_rl's")
    teacher_policy: dict[str, Any] = _setting(dict, "as policy.*, for what the teacher's weights do not reveal")
    teacher_clip_actions: float | None = _setting(None, "the clip that the teacher acted under, by default its run's")
    reward_models: list[str] = _setting(list, "[module:Class] of learners that add to the reward")
    postproc: str | None = _setting(None, "module:function, run on every batch")
    init_from: str | None = _setting(None, "a run or checkpoint, ours or rsl_rl's, to take the weights from")

    final_obs: str = _setting("auto", "bootstrap, early or off. auto is early where that is free and loses no reward")
    truncation_wins: bool | None = _setting(None, "true: a step with both flags is a time-out")
    finite_horizon: bool | None = _setting(None, "true: a time-out is a termination")
    clip_actions: float | None = _setting(None)
    stagger: bool = _setting(False, "start each env at a random point of its time limit")
    nonfinite: str = _setting("skip", "or raise")
    resets: ResetsConfig = _setting(ResetsConfig)

    run_dir: str | None = _setting(None, "by default runs/<task>/<date and time>")
    save_interval: int = _setting(50)
    log_interval: int = _setting(1, "iterations for each line of metrics")
    keep_checkpoints: int | str = _setting(3, "beside the best one, or all")
    logger: list[str] = _setting(list, "wandb, tensorboard, or [wandb,tensorboard]")
    wandb: WandbConfig = _setting(WandbConfig)
    profile: bool = _setting(False, "write a profiler trace of one iteration")

    learners: dict[str, dict[str, Any]] = field(default_factory=dict)  # the settings of the user's classes

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "TrainConfig":
        """In a dict, the settings of each of the user's learners stand at the top, under its name."""
        own = dict(settings)
        learners = {name: own.pop(name, None) or {} for name in learner_sections(settings)}
        groups: dict[str, Any] = {
            "resets": ResetsConfig(**own["resets"]),
            "wandb": WandbConfig(**own["wandb"]),
            "learners": learners,
        }
        return cls(**own | groups)

    @property
    def uses_amp(self) -> bool:
        return bool(self.amp) and self.amp.get("motions", "env") is not None

    def to_dict(self) -> dict[str, Any]:
        settings = asdict(self)
        learners = settings.pop("learners")
        return settings | learners

    def __post_init__(self) -> None:
        for name in ("num_envs", "num_steps_per_env", "save_interval", "log_interval"):
            check_count(name, getattr(self, name))
        if self.keep_checkpoints != "all":
            check_count("keep_checkpoints", self.keep_checkpoints)
        check_count("iterations", self.iterations, least=0 if self.init_from else 1)  # 0 only converts the checkpoint
        check_count("seed", self.seed, least=0)
        for name in ("compile", "step_graphs", "tf32", "stagger", "profile"):
            check_flag(name, getattr(self, name))
        for name in ("truncation_wins", "finite_horizon"):
            check_flag(name, getattr(self, name) or False)
        check_choice("execution", self.execution, EXECUTIONS)
        check_choice("rnn_kernel", self.rnn_kernel, RNN_KERNELS)
        check_choice("precision", self.precision, ("fp32", "bf16"))
        check_choice("final_obs", self.final_obs, FINAL_OBS)
        check_choice("nonfinite", self.nonfinite, NONFINITE)
        for name in self.logger:
            check_choice("logger", name, ("wandb", "tensorboard"))
        check_settings(self.policy)
        for name in self.ppo:
            check_choice("PPO setting", name, _ppo_defaults())
        PPOConfig.from_settings({name: x for name, x in self.ppo.items() if name in PPOConfig.__dataclass_fields__})
        for name, kind in _PARTS_OF_PPO.items():
            if self.ppo.get(name) is not None:
                kind.from_settings(self.ppo[name])
        AMPConfig.from_settings(self.amp)
        DistillationConfig.from_settings(self.distillation)
        SACConfig.from_settings({name: x for name, x in self.sac.items() if name != "symmetry_cfg"})
        check_settings(self.teacher_policy)


def section_of(learner: str) -> str:
    """Under which name a learner's settings and state go: `my_module:MyClass` -> `my_class`."""
    name = re.split(r"[:.]", learner)[-1]
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def learner_sections(settings: dict[str, Any]) -> list[str]:
    """Those of the user's own classes. A class that is called PPO shares `ppo`."""
    algorithm, reward_models = str(settings["algorithm"]), list(map(str, settings["reward_models"]))
    if ":" not in algorithm:
        check_choice("algorithm", algorithm, (*ALGORITHMS, "module:Class"))
    sections = [section_of(algorithm)] * (section_of(algorithm) not in ALGORITHMS) + [*map(section_of, reward_models)]
    for name in sections:
        if name in {*TrainConfig.__dataclass_fields__, "rnd"} - {"amp"} or sections.count(name) > 1:
            raise UsageError(f"A learner's settings would go under {name!r}, which is taken. Rename its class.")
    return sections


def help_lines(config: Any = None, prefix: str = "") -> Iterator[str]:
    config = config or TrainConfig()
    for setting in fields(config):
        value, meaning = getattr(config, setting.name), setting.metadata.get("meaning")
        if is_dataclass(value):
            yield from help_lines(value, f"{setting.name}.")
        elif meaning is not None:
            shown = ".<name>=" if isinstance(value, dict) else "=null" if value is None else f"={value}".lower()
            yield f"  {prefix}{setting.name}{shown}" + (f"  # {meaning}" if meaning else "")


def is_agent_file(agent: object) -> bool:
    return str(agent).lower().endswith((".yaml", ".yml"))
