"""A run's settings. `configs/train.yaml` gives each its default and its meaning."""

from dataclasses import asdict, dataclass
from typing import Any

from isaac_collect.collect.final_obs import FINAL_OBS
from isaac_collect.collect.health import NONFINITE
from isaac_collect.errors import UsageError, check_choice, check_count, check_flag
from isaac_collect.graphs.executor import EXECUTIONS
from isaac_collect.learn.config import PPOConfig
from isaac_collect.policy.actor_critic import check_settings
from isaac_collect.policy.rnn.choice import RNN_KERNELS


@dataclass(frozen=True, kw_only=True)
class ResetsConfig:
    path: str | None
    order: str
    fields: Any
    weights: str | None
    floor: float
    success: list[str] | None
    apply: str | None
    states: str
    quaternions: str | None
    decimal: str | None
    storage: str

    def __post_init__(self) -> None:
        if self.path is None and (self.fields or self.weights or self.apply or self.success or self.order != "shuffle"):
            raise UsageError("The resets settings need a dataset. Add resets.path=<file>.")
        if self.success and self.order != "failures":
            raise UsageError("resets.success is only used by resets.order=failures. Set that order, or drop it.")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    task: str
    imports: list[str]
    agent: str | None
    presets: list[str]
    env: dict[str, Any]
    sim: dict[str, Any]
    num_envs: int
    num_steps_per_env: int
    iterations: int
    seed: int
    device: str
    execution: str
    compile: bool
    rnn_kernel: str
    precision: str
    tf32: bool
    policy: dict[str, Any]
    ppo: dict[str, Any]
    init_from: str | None
    final_obs: str
    truncation_wins: bool | None
    clip_actions: float | None
    stagger: bool
    nonfinite: str
    resets: ResetsConfig
    run_dir: str | None
    save_interval: int
    keep_checkpoints: int
    logger: list[str]
    wandb: dict[str, Any]
    profile: bool

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "TrainConfig":
        typed: dict[str, Any] = settings | {"resets": ResetsConfig(**settings["resets"])}
        return cls(**typed)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __post_init__(self) -> None:
        for name in ("num_envs", "num_steps_per_env", "save_interval", "keep_checkpoints"):
            check_count(name, getattr(self, name))
        check_count("iterations", self.iterations, least=0 if self.init_from else 1)  # 0 only converts the checkpoint
        check_count("seed", self.seed, least=0)
        for name in ("compile", "tf32", "stagger", "profile"):
            check_flag(name, getattr(self, name))
        check_flag("truncation_wins", self.truncation_wins or False)
        check_choice("execution", self.execution, EXECUTIONS)
        check_choice("rnn_kernel", self.rnn_kernel, RNN_KERNELS)
        check_choice("precision", self.precision, ("fp32", "bf16"))
        check_choice("final_obs", self.final_obs, FINAL_OBS)
        check_choice("nonfinite", self.nonfinite, NONFINITE)
        for name in self.logger:
            check_choice("logger", name, ("wandb", "tensorboard"))
        check_settings(self.policy)
        PPOConfig.from_settings(self.ppo)
