"""A run's settings. To add one, add its line here, or to the `Config` of its algorithm.

`Setting` in `utils/settings.py` explains the keywords of `setting()`, such as `scope`, `fixed` and `read_by`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from isaac_collect.algorithms import ALGORITHMS, COMPANIONS, DEFAULT_ALGORITHM, REWARD_MODELS
from isaac_collect.collect.final_obs import FINAL_OBS
from isaac_collect.envs.held_out import count_held_out
from isaac_collect.envs.reward_groups import as_lists
from isaac_collect.graphs.executor import EXECUTIONS
from isaac_collect.guards import NONFINITE
from isaac_collect.learn.algorithm import Settings
from isaac_collect.policy.actor_critic import check_settings, run_settings
from isaac_collect.policy.estimator import EstimatorConfig
from isaac_collect.policy.rnn.recurrent import RNN_KERNELS
from isaac_collect.run.config.learners import (
    complete_section,
    family_of,
    learner_class,
    snake_case,
)
from isaac_collect.run.config.sections import ResetsConfig, ValidationConfig, WandbConfig
from isaac_collect.utils.errors import UsageError, check_choice, check_count
from isaac_collect.utils.settings import (
    COLLECTING,
    STEPPING,
    TRAIN,
    Config,
    Kind,
    Scope,
    Setting,
    build,
    count,
    defaults_of,
    one_of,
    setting,
    settings_in,
)

PHYSICS = ("auto", "c")  # `c` is MuJoCo's C engine, in place of mjlab's own physics.


def device_for(device: Any, physics: str) -> Any:
    """Returns the env's device. The C engine runs on the CPU, also on a machine that has a GPU."""
    if physics != "c":
        return device
    if str(device) not in ("auto", "cpu"):
        raise UsageError(f"physics=c runs on the CPU, and not on device={device}. Set device=cpu, or physics=auto.")
    return "cpu"


def is_agent_file(agent: object) -> bool:
    return str(agent).lower().endswith((".yaml", ".yml"))


def _check_loggers(name: str, loggers: list[str]) -> None:
    for logger in loggers:
        check_choice(name, logger, ("wandb", "tensorboard"))


def _check_kept(name: str, kept: Any) -> None:
    if kept != "all" and (type(kept) is not int or kept < 1):
        raise UsageError(f"{name}={kept!r} is not valid. Set it to a whole number of at least 1, or to all.")


def _check_policy(name: str, policy: Settings) -> None:
    check_settings(policy)


def _stock_sections() -> dict[str, Settings]:
    """Returns the default settings of each built-in learner. A reward model's are empty until it is switched on."""
    return {name: defaults_of(cls.Config) for name, cls in ALGORITHMS.items()} | {name: {} for name in REWARD_MODELS}


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Config):
    """All of a run's settings, as its config.yaml stores them. `policy.py` lists the keys within `policy`."""

    task: str | None = setting(
        "cartpole",
        "A built-in task, an id of Isaac Lab, mjlab or Gymnasium, or your own function as `module:name`.",
        kind=Kind.TEXT,
        scope=Scope.TASK,
        code=True,
        fixed=True,
        read_by=STEPPING,
    )
    imports: list[str] = setting(
        list,
        "Modules to import first, which register your own tasks.",
        kind=Kind.LIST,
        scope=Scope.TASK,
        read_by=STEPPING,
    )
    agent: str | None = setting(
        None,
        "Another of the task's agent configs, or a YAML file of rsl_rl, rl_games or skrl. `none` ignores the task's.",
        kind=Kind.PATH,
        is_path=is_agent_file,
        scope=Scope.TASK,
        fixed=True,
        read_by=STEPPING,
    )
    presets: list[str] = setting(
        list, "Isaac Lab's presets.", kind=Kind.LIST, swept=True, scope=Scope.TASK, read_by=STEPPING
    )
    env: Settings = setting(
        dict, "A field of the task's config, or an option of a built-in task.", scope=Scope.TASK, read_by=STEPPING
    )
    sim: Settings = setting(dict, "An option of Isaac Lab's launcher.", scope=Scope.TASK, read_by=STEPPING)
    physics: str = setting(
        "auto",
        "With `c`, MuJoCo's C engine steps an mjlab task, on the CPU.",
        check=one_of(PHYSICS),
        scope=Scope.TASK,
        prefix=True,
        read_by=STEPPING,
    )
    extras: list[str] = setting(
        list,
        "Entries of the env's `extras` to record as observation groups.",
        kind=Kind.LIST,
        scope=Scope.OBJECTIVE,
        read_by=STEPPING,
    )
    num_envs: int = setting(
        1024, "The number of envs on each rank.", check=count(), scope=Scope.ROLLOUT, read_by=STEPPING
    )
    num_steps_per_env: int = setting(
        24, "The length of a rollout.", check=count(), scope=Scope.ROLLOUT, read_by=COLLECTING
    )
    iterations: int = setting(150, "The total number, also when you resume.", read_by=COLLECTING)
    seed: int = setting(0, "It seeds the env, the networks and the sampling.", check=count(least=0), read_by=STEPPING)
    device: str = setting("auto", "`cpu`, `cuda` or `cuda:<index>`.", training_only=True, read_by=STEPPING)
    execution: str = setting(
        "auto",
        "`cuda_graph` on a GPU, and `eager` on a CPU. `emulated` checks graphs on a CPU.",
        check=one_of(EXECUTIONS),
        training_only=True,
        prefix=True,
        read_by=STEPPING,
    )
    compile: bool = setting(False, "Adds `torch.compile`.", training_only=True, prefix=True, read_by=STEPPING)
    step_graphs: bool = setting(
        False, "Also replays the simulator's own step as graphs.", training_only=True, prefix=True, read_by=STEPPING
    )
    rnn_kernel: str = setting(
        "auto", "`triton` or `torch`, for LSTM and GRU layers in the update.", check=one_of(RNN_KERNELS), prefix=True
    )
    precision: str = setting(
        "fp32",
        "With `bf16`, the update's matmuls use bf16. Acting stays in fp32.",
        check=one_of(["fp32", "bf16"]),
        prefix=True,
    )
    tf32: bool = setting(True, "Allows TF32 on a GPU. `cudnn.benchmark` is always on there.", read_by=STEPPING)
    policy: Settings = setting(
        run_settings,
        "The arguments of `ic.ActorCritic`. `policy=mlp`, `policy=lstm` and `policy=gru` are short forms.",
        check=_check_policy,
        fixed=True,
        read_by=STEPPING,
    )
    algorithm: str = setting(
        DEFAULT_ALGORITHM,
        f"One of {', '.join(f'`{name}`' for name in ALGORITHMS)}, or a learner of your own as `module:Class`.",
        scope=Scope.OBJECTIVE,
        code=True,
        fixed=True,
        training_only=True,
        prefix=True,
    )
    learners: dict[str, Settings] = field(default_factory=_stock_sections)  # by section; top-level keys in to_dict
    estimator: EstimatorConfig = setting(EstimatorConfig, section=EstimatorConfig, scope=Scope.OBJECTIVE)
    reward_groups: Settings = setting(
        dict,
        "The reward terms of that group, which gets its own value and advantage.",
        check=lambda _, groups: as_lists(groups),
        scope=Scope.OBJECTIVE,
        fixed=True,
        read_by=STEPPING,
    )
    teacher: str | None = setting(
        None, "A run or a checkpoint to learn from, ours or rsl_rl's.", kind=Kind.PATH, fixed=True
    )
    teacher_policy: Settings = setting(
        dict, "As `policy`, for what the teacher's weights do not reveal.", check=_check_policy, fixed=True
    )
    teacher_clip_actions: float | None = setting(None, "The clip that the teacher acted under, by default its run's.")
    reward_models: list[str] = setting(
        list,
        "Learners of your own that add to the reward, as `module:Class`.",
        kind=Kind.LIST,
        scope=Scope.OBJECTIVE,
        code=True,
        training_only=True,
    )
    extra_learners: list[str] = setting(
        list,
        "More learners beside the algorithm, each with its own optimizer, as `module:Class`.",
        kind=Kind.LIST,
        scope=Scope.OBJECTIVE,
        code=True,
        training_only=True,
    )
    postproc: str | None = setting(
        None,
        "A `module:function` that is run on every batch.",
        scope=Scope.OBJECTIVE,
        code=True,
        training_only=True,
        prefix=True,
        read_by=COLLECTING,
    )
    callbacks: list[str] = setting(
        list,
        "Each `module:function` is called with the trainer and the metrics after every iteration.",
        kind=Kind.LIST,
        code=True,
        training_only=True,
        read_by=TRAIN,
    )
    init_from: str | None = setting(
        None, "A run or a checkpoint, ours or rsl_rl's, to take the weights from.", kind=Kind.PATH, fixed=True
    )
    final_obs: str = setting(
        "auto",
        "How time-outs are bootstrapped: `bootstrap`, `early`, `all` or `off`.",
        check=one_of(FINAL_OBS),
        prefix=True,
    )
    truncation_wins: bool | None = setting(
        None,
        "With true, a step that both terminates and times out is a time-out.",
        scope=Scope.OBJECTIVE,
        prefix=True,
        read_by=STEPPING,
    )
    finite_horizon: bool | None = setting(
        None,
        "With true, every time-out is a termination. By default the task's config decides.",
        scope=Scope.OBJECTIVE,
        read_by=STEPPING,
    )
    clip_actions: float | None = setting(
        None,
        "Actions are clamped to plus or minus this on their way to the env.",
        scope=Scope.OBJECTIVE,
        read_by=STEPPING,
    )
    stagger: bool = setting(False, "Each env starts at a random point of its time limit.", scope=Scope.ROLLOUT)
    nonfinite: str = setting(
        "skip",
        "Steps with NaN are left out. With `raise` they end the run.",
        check=one_of(NONFINITE),
        scope=Scope.ROLLOUT,
        prefix=True,
        read_by=STEPPING,
    )
    resets: ResetsConfig = setting(
        ResetsConfig, section=ResetsConfig, scope=Scope.OBJECTIVE, prefix=True, read_by=STEPPING
    )
    validation: ValidationConfig = setting(ValidationConfig, section=ValidationConfig, scope=Scope.OBJECTIVE)
    run_dir: str | None = setting(
        None,
        "The run's folder. By default it is `runs/<task>/<time>`.",
        kind=Kind.TEXT,
        swept=False,
        fixed=True,
        read_by=TRAIN,
    )
    save_interval: int = setting(50, "The number of iterations between checkpoints.", check=count(), read_by=TRAIN)
    log_interval: int = setting(
        1, "The iterations for each line of metrics. One that saves also logs.", check=count(), read_by=TRAIN
    )
    video_interval: int | None = setting(
        None, "The iterations between videos of the training envs.", check=count(), training_only=True, read_by=TRAIN
    )
    video_length: int = setting(200, "The steps in each of those.", check=count(), read_by=TRAIN)
    keep_checkpoints: int | str = setting(
        3, "How many are kept beside the best one, or `all`.", check=_check_kept, read_by=TRAIN
    )
    logger: list[str] = setting(
        list, "`wandb`, `tensorboard` or `[wandb,tensorboard]`.", kind=Kind.LIST, check=_check_loggers, read_by=TRAIN
    )
    wandb: WandbConfig = setting(WandbConfig, section=WandbConfig, read_by=TRAIN)
    profile: bool = setting(False, "Writes a profiler trace of one iteration to `trace.json`.", read_by=TRAIN)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("iterations", self.iterations, least=0 if self.init_from else 1)  # 0 only converts the checkpoint
        self._check_datasets()
        for name, learner in _STOCK_LEARNERS.items():
            build(learner.Config, self.learners[name])

    @property
    def env_device(self) -> str:
        return device_for(self.device, self.physics)

    def _check_datasets(self) -> None:
        resets = self.resets
        if self.validation.is_on:
            count_held_out(self.validation, self.validation.num_envs, self.num_envs)
        draws_rows = resets.weights or resets.success or resets.order != "shuffle"
        splits_rows = self.validation.fraction is not None
        reads_rows = (resets.fields or resets.apply) and self.validation.path is None
        if resets.path is None and (draws_rows or splits_rows or reads_rows):
            raise UsageError("The resets settings, and validation.fraction, need a dataset. Add resets.path=<file>.")

    @classmethod
    def from_dict(cls, settings: Settings) -> "TrainConfig":
        """Builds the config. It imports the user's learners, so a run's settings must have passed `trust` first."""
        values = dict(settings)
        learners = {name: values.pop(name) for name in _STOCK_LEARNERS}
        for section, name in user_learner_classes(settings).items():
            has_family_section = name == settings["algorithm"] and family_of(name) is not None
            chosen = values.pop(section, None) or {}
            learners[section] = complete_section(section, learner_class(name), chosen, has_family_section)
        for name, spec in settings_in(cls).items():
            if spec.section:
                values[name] = spec.section(**values[name])
        if values["estimator"].target is not None:  # It is a part of the policy, which a checkpoint describes whole.
            values["policy"] = values["policy"] | {"estimator": dict(vars(values["estimator"]))}
        return cls(**values, learners=learners)

    def to_dict(self) -> Settings:
        settings: Settings = {}
        for name, value in vars(self).items():
            if name == "learners":
                settings |= {section: value[section] for section in _STOCK_LEARNERS}
            else:
                settings[name] = vars(value) if isinstance(value, Config) else value
        return _copied(settings | self.learners)


_STOCK_LEARNERS: dict[str, Any] = {**ALGORITHMS, **REWARD_MODELS}


def _copied(value: Any) -> Any:
    """Returns a copy of the containers alone. Under `isaac-collect run`, a setting may hold an env."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value


def _describe_all() -> dict[str, Setting]:
    """Returns the settings of `TrainConfig`, with each built-in learner's section in place of `learners`."""
    described = {}
    for key, spec in settings_in(TrainConfig).items():
        if key != "learners":
            described[key] = spec
            continue
        for name, cls in _STOCK_LEARNERS.items():
            described[name] = Setting(section=cls.Config, scope=Scope.OBJECTIVE if name in REWARD_MODELS else None)
            described |= settings_in(cls.Config, f"{name}.")
    return described


SETTINGS = _describe_all()  # by dotted key


def keys_where(applies: Callable[[Setting], object]) -> list[str]:
    return [key for key, spec in SETTINGS.items() if applies(spec)]


def keys_of(scope: Scope) -> list[str]:
    return keys_where(lambda spec: spec.scope is scope)


def section_of(learner: str) -> str:
    """Returns the key for a learner's settings and state: `my_class` for `module:MyClass`. A taken key gets `my_`."""
    name = snake_case(learner)
    is_taken = name in (*TrainConfig.__dataclass_fields__, *REWARD_MODELS, *COMPANIONS)
    return f"my_{name}" if is_taken else name


def user_learner_classes(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the user's learner classes by section. An algorithm named as a built-in one shares that section."""
    algorithm = str(settings["algorithm"])
    if ":" not in algorithm:
        check_choice("algorithm", algorithm, (*ALGORITHMS, "module:Class"))
    found = {} if section_of(algorithm) in ALGORITHMS else {section_of(algorithm): algorithm}
    for name in map(str, [*settings["reward_models"], *settings["extra_learners"]]):
        section = section_of(name)
        if section in found or section in ALGORITHMS:
            raise UsageError(f"A learner's settings would go under {section!r}, which is taken. Rename its class.")
        found[section] = name
    return found
