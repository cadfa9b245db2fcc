"""A clip as legged_gym's forks save it: JSON, with one list of numbers for each frame under "Frames"."""

import json
import re
from pathlib import Path

import numpy as np

from isaac_collect.errors import UsageError
from isaac_collect.resets.fields import Names
from isaac_collect.resets.readers.memory import from_memory
from isaac_collect.resets.table import Table

_ABOUT = {"FrameDuration": "frame_duration", "MotionWeight": "weight"}


def is_json(text: str) -> bool:
    return bool(re.match(r'\s*(\{\s*"|\[\s*[\[{])', text))


def read_frames(path: Path, text: str, names: Names) -> Table:
    clip = json.loads(text)
    if not isinstance(clip, dict) or "Frames" not in clip:
        raise UsageError(f'{path} holds JSON without "Frames". Load it yourself and pass its arrays, or save as .npz.')
    rows = Table.from_columns({"frames": clip["Frames"]}, str(path))  # It names a row that is ragged, or is text.
    table = from_memory(np.asarray(rows.columns["frames",]), str(path), names, array_name="frames")
    table.about = {ours: clip[theirs] for theirs, ours in _ABOUT.items() if theirs in clip}
    return table
