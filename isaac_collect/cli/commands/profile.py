"""Show where a step and an iteration go, term by term, and what step_graphs gains."""

from isaac_collect.cli.commands import train
from isaac_collect.cli.layers import Given
from isaac_collect.training.profile import profile

KEYS, configure = train.KEYS, train.configure


def run(given: Given) -> None:
    profile(configure(given))
