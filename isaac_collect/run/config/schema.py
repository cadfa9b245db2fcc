"""A run's settings. To add one, add its line here, or to the `Config` of its algorithm."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from isaac_collect.algorithms import ALGORITHMS, COMPANIONS, DEFAULT_ALGORITHM, REWARD_MODELS
from isaac_collect.algorithms.estimator import EstimatorConfig
from isaac_collect.collect.final_obs import FINAL_OBS
from isaac_collect.envs.held_out import count_held_out
from isaac_collect.envs.reward_groups import as_lists
from isaac_collect.graphs.executor import EXECUTIONS
from isaac_collect.guards import NONFINITE
from isaac_collect.learn.algorithm import METHODS, Settings, as_algorithm, declared_defaults
from isaac_collect.policy.actor_critic import check_settings, run_settings
from isaac_collect.policy.rnn.recurrent import RNN_KERNELS
from isaac_collect.resets.dataset import SPLITS
from isaac_collect.utils.errors import UsageError, check_choice, check_count
from isaac_collect.utils.imports import import_callable
from isaac_collect.utils.settings import (
    COLLECTING,
    FRACTION,
    LEARNING,
    REQUIRED,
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

PHYSICS = ("auto", "c")


def device_for(device: Any, physics: str) -> Any:
    """The C engine runs on the CPU, also on a machine that has a GPU."""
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


@dataclass(frozen=True, kw_only=True)
class ResetsConfig(Config):
    path: Any = setting(None, "A file of start states, or a list of them.", kind=Kind.PATHS)
    order: str = setting("shuffle", "Or `sequential`, `uniform`, `weighted` or `failures`.", read_by=COLLECTING)
    fields: Any = setting(None, "The fields to use, as `[names]` or as `{name:[columns]}`.", merged=False)
    weights: str | None = setting(
        None, "For `weighted`, the field that holds the weights.", kind=Kind.TEXT, read_by=COLLECTING
    )
    floor: float = setting(
        0.1, "For `failures`, the share of draws that is spread evenly over all rows.", read_by=COLLECTING
    )
    success: list[str] | None = setting(
        None,
        "For `failures`, the termination terms that mean success. By default `success`.",
        kind=Kind.LIST,
        read_by=COLLECTING,
    )
    apply: str | None = setting(
        None, "A `module:function` that writes the rest of a row into the simulator, or `motion_frame`.", code=True
    )
    states: str = setting("initial", "With `all`, every state of a recorder file is a row.")
    quaternions: str | None = setting(None, "The order in the file, `xyzw` or `wxyz`. By default the simulator's.")
    decimal: str | None = setting(None, "The decimal mark of a CSV file, `.` or `,`.", kind=Kind.TEXT)
    storage: str = setting("auto", "Whether the rows stay on the `device` or on the `host`.", read_by=COLLECTING)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.success and self.order != "failures":
            raise UsageError("resets.success is only used by resets.order=failures. Set that order, or drop it.")


@dataclass(frozen=True, kw_only=True)
class ValidationConfig(Config):
    path: Any = setting(
        None,
        "A file of held-out rows, read as `resets.path` is.",
        kind=Kind.PATHS,
        training_only=True,
        read_by=(*LEARNING, "evaluate"),
    )
    fraction: float | None = setting(
        None,
        "Or the share of `resets.path` to hold out.",
        check=FRACTION,
        training_only=True,
        read_by=(*LEARNING, "evaluate"),
    )
    by: str = setting(
        "episodes",
        "That share is made of whole episodes or clips where the rows have them, or with `rows` of single rows.",
        check=one_of(SPLITS),
        training_only=True,
        read_by=(*LEARNING, "evaluate"),
    )
    num_envs: int | None = setting(
        None, "How many of the envs play them. By default one in sixteen.", check=count(), training_only=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is not None and self.fraction is not None:
            raise UsageError("validation.path and validation.fraction exclude each other. Set one of them to null.")
        if self.num_envs is not None and not self.is_on:
            raise UsageError("validation.num_envs needs held-out rows. Add validation.path= or validation.fraction=.")

    @property
    def is_on(self) -> bool:
        return self.path is not None or self.fraction is not None


@dataclass(frozen=True, kw_only=True)
class WandbConfig(Config):
    project: str = setting("isaac-collect", "The project.", kind=Kind.TEXT)
    entity: str | None = setting(None, "The user or the team.", kind=Kind.TEXT)
    name: str | None = setting(None, "By default the run folder's name, or a sweep job's overrides.", kind=Kind.TEXT)
    group: str | None = setting(None, "By default the sweep's folder.", kind=Kind.TEXT)
    mode: str | None = setting(None, "`online`, `offline` or `disabled`.")


def _stock_sections() -> dict[str, Settings]:
    """A reward model's is empty until it is switched on."""
    return {name: defaults_of(kind.Config) for name, kind in ALGORITHMS.items()} | {name: {} for name in REWARD_MODELS}


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Config):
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
    learners: dict[str, Settings] = field(default_factory=_stock_sections)  # In a dict, each stands at the top.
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
        for name, kind in _STOCK_LEARNERS.items():
            build(kind.Config, self.learners[name])

    @property
    def env_device(self) -> str:
        return device_for(self.device, self.physics)

    def _check_datasets(self) -> None:
        resets = self.resets
        if self.validation.is_on:
            count_held_out(self.validation, self.validation.num_envs, self.num_envs)
        of_drawing = (
            resets.weights or resets.success or resets.order != "shuffle" or self.validation.fraction is not None
        )
        of_reading = (resets.fields or resets.apply) and self.validation.path is None
        if resets.path is None and (of_drawing or of_reading):
            raise UsageError("The resets settings, and validation.fraction, need a dataset. Add resets.path=<file>.")

    @classmethod
    def from_dict(cls, settings: Settings) -> "TrainConfig":
        """It imports the user's learners, so a run's settings must have passed `trust` first."""
        own = dict(settings)
        learners = {name: own.pop(name) for name in _STOCK_LEARNERS}
        for section, name in users_learners(settings).items():
            is_of_a_family = name == settings["algorithm"] and family_of(name) is not None
            learners[section] = _completed(section, learner_class(name), own.pop(section, None) or {}, is_of_a_family)
        for name, about in settings_in(cls).items():
            if about.section:
                own[name] = about.section(**own[name])
        if own["estimator"].target is not None:  # It is a part of the policy, which a checkpoint describes whole.
            own["policy"] = own["policy"] | {"estimator": dict(vars(own["estimator"]))}
        return cls(**own, learners=learners)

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
    """Only the containers. Under the prefix, a setting may hold an env."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value


def _describe_all() -> dict[str, Setting]:
    described = {}
    for key, about in settings_in(TrainConfig).items():
        if key != "learners":
            described[key] = about
            continue
        for name, kind in _STOCK_LEARNERS.items():
            described[name] = Setting(section=kind.Config, scope=Scope.OBJECTIVE if name in REWARD_MODELS else None)
            described |= settings_in(kind.Config, f"{name}.")
    return described


SETTINGS = _describe_all()  # by dotted key


def keys_where(applies: Callable[[Setting], object]) -> list[str]:
    return [key for key, about in SETTINGS.items() if applies(about)]


def commands_that_read(key: tuple[str, ...]) -> tuple[str, ...]:
    for length in range(len(key), 0, -1):
        about = SETTINGS.get(".".join(key[:length]))
        if about and about.read_by:
            return about.read_by
    return LEARNING


def keys_of(scope: Scope) -> list[str]:
    return keys_where(lambda about: about.scope is scope)


def learner_class(name: str, *more_methods: str) -> Any:
    kind = ALGORITHMS.get(name) or import_callable("algorithm", name)
    missing = [method for method in (*METHODS, *more_methods) if not hasattr(kind, method)]
    if missing:
        raise UsageError(f"{name} is no learner: it lacks {', '.join(missing)}. Add that, or derive from ic.Learner.")
    return kind


def family_of(algorithm: str) -> str | None:
    """The built-in algorithm that it is, or derives from."""
    kind = as_algorithm(learner_class(algorithm))
    return next((name for name, base in ALGORITHMS.items() if issubclass(kind, base)), None)


def needs_teacher(name: str, settings: Settings) -> bool:
    """`settings` are a whole run's."""
    own = settings.get(family_of(name) or "", {}) | (settings.get(section_of(name)) or {})
    return as_algorithm(learner_class(name)).needs_teacher(own)


def snake_case(learner: str) -> str:
    name = re.split(r"[:.]", learner)[-1]
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def section_of(learner: str) -> str:
    """Where a learner's settings and state go: `my_module:MyClass` -> `my_class`. A name of ours gets `my_`."""
    name = snake_case(learner)
    is_taken = name in (*TrainConfig.__dataclass_fields__, *REWARD_MODELS, *COMPANIONS)
    return f"my_{name}" if is_taken else name


def users_learners(settings: Mapping[str, Any]) -> dict[str, str]:
    """The user's own classes, by section. An algorithm that has the name of one of ours shares that section."""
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


def settings_of_learner(kind: Any) -> dict[str, Setting]:
    """Those of its own `Config`, and of ours below that."""
    described = as_algorithm(kind)
    own = settings_in(described.Config) if is_dataclass(described.Config) else {}
    return settings_in(described.StockConfig) | own


def added_settings(algorithm: str) -> set[str]:
    """The names of those that a class takes beyond the built-in algorithm that it derives from."""

    def names_of(kind: Any) -> set[str]:
        return {*inspect.signature(kind).parameters, *settings_of_learner(kind)}

    family = family_of(algorithm)
    return names_of(learner_class(algorithm)) - names_of(ALGORITHMS[family]) if family else set()


def _completed(section: str, kind: Any, chosen: Settings, is_of_a_family: bool) -> Settings:
    """With the defaults of the class's own `Config`, so that a later change of one cannot change the run."""
    described = as_algorithm(kind)
    known = settings_of_learner(kind)
    added, changed = declared_defaults(described)
    settings = added | ({} if is_of_a_family else changed) | chosen
    settings |= {name: known[name].in_stored_form(value) for name, value in settings.items() if name in known}
    if is_dataclass(described.Config) and described.Config is not described.StockConfig:
        for name in settings:
            check_choice("key", f"{section}.{name}", (f"{section}.{key}" for key in known))
        declared = [own.name for own in fields(described.Config)]
        build(described.Config, {name: value for name, value in settings.items() if name in declared})
    return settings


def shown(value: Any) -> str:
    """As it would be typed."""
    if isinstance(value, list):
        return f"[{','.join(map(shown, value))}]"
    return "null" if value is None else str(value).lower()


def as_typed(key: str, about: Setting) -> str:
    """The setting with its default."""
    if about.section or isinstance(about.default, dict):
        return f"{key}.<name>="
    return f"{key}={'' if about.default is REQUIRED else shown(about.default)}"


def help_lines() -> list[str]:
    described = {key: about for key, about in SETTINGS.items() if about.meaning}
    return [f"  {as_typed(key, about)}  # {about.meaning.replace('`', '')}" for key, about in described.items()]
