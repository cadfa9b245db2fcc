"""Compile, capture and check the graphs of a training config, without stepping a simulator."""

from isaac_collect.cli.commands import train
from isaac_collect.cli.layers import Given
from isaac_collect.training.warmup import warm_up

KEYS, configure = train.KEYS, train.configure


def run(given: Given) -> None:
    warm_up(configure(given))
