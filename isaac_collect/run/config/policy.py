"""The `policy.*` settings, with their defaults and help texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from isaac_collect.utils.settings import setting


@dataclass(frozen=True, kw_only=True)
class PolicyConfig:
    """The arguments of `ActorCritic`, in its order, as `--help` and the manual list them.

    It only describes them: `TrainConfig.policy` is a plain dict, which `ActorCritic` takes as keywords and checks.
    The defaults are those of a new run, which differ from `ActorCritic`'s only in `one_hot`.
    """

    hidden_dims: Sequence[int] = setting((128, 128, 128), "The layers of the MLP.")
    rnn: str | None = setting(None, "`lstm` or `gru`, in front of the MLP.")
    rnn_hidden_dim: int = setting(256, "The RNN's width.")
    rnn_num_layers: int = setting(1, "The RNN's depth.")
    normalize_obs: bool = setting(False, "Normalises observations, but for images, by their running mean and variance.")
    activation: str = setting("elu", "One of rsl_rl's names.")
    cnn: dict[str, Any] | None = setting(
        None,
        "Any of `output_channels`, `kernel_size`, `stride`, `dilation`, `padding`, `norm`, `activation`, `max_pool` "
        "and `global_pool`.",
    )
    actor: Mapping[str, Any] | None = setting(
        None,
        "The settings above for the actor alone, or a module of your own. `network`, `encoder` and `head` name your "
        "classes, and `model` is the config of a model class for rsl_rl.",
    )
    critic: Mapping[str, Any] | bool | None = setting(None, "The same for the critic, or false for none.")
    obs_groups: Mapping[str, Sequence[str]] | None = setting(
        None, "The lists of groups that the `actor` and the `critic` read."
    )
    share_cnn: bool = setting(False, "The critic uses the actor's CNNs.")
    init_std: float = setting(1.0, "The actions' standard deviation at the start.")
    std_type: str = setting("scalar", "With `log`, the deviation's logarithm is learned.")
    state_dependent_std: bool = setting(False, "The network outputs the deviation.")
    std_range: Sequence[float] = setting((1e-6, 1e6), "The deviation's limits.")
    obs_shapes: Mapping[str, Any] | None = setting(
        None, "By group, the shape in which to read it. `[1,17,11]` sends a flat scan through a CNN."
    )
    image_channels: str = setting("auto", "`first` or `last`. `auto` warns if the shape leaves doubt.")
    one_hot: bool = setting(True, "Each choice of a Discrete observation gets an input.")
    distribution: Any = setting(
        None, "`beta`, `squashed`, `stretched` as in rl_games, or your class. By default Gaussian or categorical."
    )
    learn_std: bool = setting(True, "With false, the deviation stays as it starts.")
    action_range: Any = setting(
        None, "`[lowest,highest]` for those three distributions. `squashed` also takes `joint_limits`."
    )
    residual: bool = setting(False, "Uses residual blocks with batch norm in place of the MLP.")
    rsl_rl_algorithm: Mapping[str, Any] | None = setting(
        None, "The config of an rsl_rl algorithm class whose constructor changes the models."
    )
    normalizer: str = setting("rsl_rl", "Whose formula normalises. `rl_games` and `skrl` clamp the result to ±5.")
    clip_obs: float | None = setting(None, "Clamps raw observations to plus or minus this.")
    rnn_layer_norm: bool = setting(False, "Puts a LayerNorm after the RNN.")
    rnn_after_mlp: bool = setting(False, "Puts the MLP in front of the RNN.")
    share_trunk: bool = setting(False, "The critic is one more output layer on the actor.")
    auxiliary_value: bool = setting(False, "Beside the critic, the actor's layers learn values too.")
    estimator: Mapping[str, Any] | None = setting(None, "In Python, a dict of the `estimator.*` settings.")
