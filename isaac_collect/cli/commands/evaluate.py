"""Run an episode from each row of a dataset."""

from itertools import chain, count

from isaac_collect.cli.commands.of_a_run import OVERRIDES, RUN_KEYS, config_of, open_run, take_path
from isaac_collect.cli.layers import Given
from isaac_collect.training.evaluation import evaluate_run

KEYS = f"""{RUN_KEYS}\
  resets.path=<file>  # by default the run's own
  repeats=1  # episodes from each row
  out=<run>/evaluation.csv
{OVERRIDES}"""


def run(given: Given) -> None:
    folder, checkpoint = open_run(given)
    names = chain(["evaluation.csv"], (f"evaluation_{number}.csv" for number in count(2)))
    out = take_path(given, "out", next(folder.path / name for name in names if not (folder.path / name).exists()))
    repeats, has_own_file = given.take("repeats", 1), "path" in given.merged().get("resets", {})
    defaults = {"resets": {"order": "shuffle", "weights": None, "success": None}} if has_own_file else {}
    evaluate_run(config_of(folder, given, defaults), checkpoint, out, repeats)
