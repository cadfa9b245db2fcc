"""A critic that shares all of the actor but its last layer."""

from torch import Tensor, nn

from isaac_collect.errors import UsageError
from isaac_collect.policy.network import BuiltinNetwork, Network
from isaac_collect.tensors import Leaves


class ValueHead(BuiltinNetwork):
    """Alone it runs as any network does. Beside its actor, `unroll` runs their trunk once for both."""

    def __init__(self, actor: Network, setting: str) -> None:
        if type(actor) is not BuiltinNetwork or actor.config.residual:
            raise UsageError(f"{setting} needs an actor of our plain layers. Set {setting}=false.")
        Network.__init__(self, actor.reading, False, None)
        self._actor = (actor,)  # in a tuple, so that its last layer and its deviation do not become the critic's
        self.config, self.recurrent = actor.config, actor.recurrent
        self.normalizer, self.cnns, self.stem, self.rnn = actor.normalizer, actor.cnns, actor.stem, actor.rnn
        *trunk, last = actor.mlp
        self.mlp = nn.Sequential(*trunk, nn.Linear(last.in_features, 1))

    def is_head_of(self, network: object) -> bool:
        return network is self._actor[0]

    def decode_both(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The actor's output, and this one's."""
        x, (*trunk, last) = features.flatten(0, -2), self.mlp
        for layer in trunk:
            x = layer(x)
        leading = features.shape[:-1]
        return self._actor[0].mlp[-1](x).unflatten(0, leading), last(x).unflatten(0, leading)

    def update_normalizer(self, obs: Leaves, valid: Tensor, distributed: bool) -> None:
        """The actor does that."""

    def describe(self) -> str:
        return "the actor's trunk -> the value"
