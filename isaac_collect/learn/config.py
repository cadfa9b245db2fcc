"""What a `Learner` is built from: the settings that a user gives, and the options that an algorithm's code gives."""

from dataclasses import dataclass

from isaac_collect.learn.optimizer import OPTIMIZERS
from isaac_collect.utils.settings import POSITIVE, Config, count, number, one_of, setting


@dataclass(frozen=True, kw_only=True)
class LearnerConfig(Config):
    """The settings that all learners share."""

    num_learning_epochs: int = setting(5, "The passes over each batch.", check=count())
    num_mini_batches: int = setting(4, "The gradient steps in each pass.", check=count())
    learning_rate: float = setting(1e-3, "The rate at the start.", check=number())
    max_grad_norm: float | None = setting(1.0, "Each network's gradient is clipped to this.", check=POSITIVE)
    joint_grad_norm: bool = setting(False, "Clips the gradient of all networks as a whole, as rsl_rl 3 does.")
    optimizer: str = setting("adam", "Or `adamw`, `sgd` or `rmsprop`.", check=one_of(OPTIMIZERS))
    use_mixed_precision: bool = setting(False, "The update's matmuls use bf16.")
    sequence_length: int | None = setting(
        None, "Recurrent minibatches hold sequences of this length, in place of whole rollouts.", check=count()
    )


@dataclass(frozen=True, kw_only=True)
class LearnerOptions:
    """What an algorithm tells `Learner` about its loss. The defaults are safe for any loss.

    skipped_roles: the policy's networks that the loss does not run, such as "critic".
    is_builtin_loss: the loss reads only what the networks read, and can be computed in pieces of a minibatch whose
        gradients add up. Neither is known of a user's loss.
    needs_full_batch: a built-in loss reads more of the batch than the steps' observations that the networks read.
    standardise_per_minibatch: `Learner.standardised` entries use each minibatch's mean and deviation, not the batch's.
    """

    skipped_roles: tuple[str, ...] = ()
    is_builtin_loss: bool = False
    needs_full_batch: bool = False
    standardise_per_minibatch: bool = False
