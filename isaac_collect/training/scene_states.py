"""`collect states=`: the states that a policy visits, as a file that `resets.path=` reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isaac_collect.envs.base import Env
from isaac_collect.envs.sims.internals import replaced
from isaac_collect.errors import UsageError
from isaac_collect.tensors import Leaves, dotted
from isaac_collect.training.run_folder import write_atomically

_MOST_BYTES = 2**31


def check_states_path(path: Path) -> None:
    if path.suffix != ".npz":
        raise UsageError(f"states={path} must end in .npz.")
    if path.exists():
        raise UsageError(f"{path} exists. Remove it, or pick another states=.")


@contextmanager
def recording_states(env: Env, path: Path, steps: int) -> Iterator[None]:
    """Each env's state before each of its steps: by time, and then by env. Rows that are not finite are left out."""
    example, step = env.read_state(), env.step
    if (size := steps * sum(x.nbytes for x in example.values())) > _MOST_BYTES:
        raise UsageError(f"The states would take {size / 2**30:.1f} GiB, and the limit is 2. Lower iterations=.")
    seen: list[Leaves] = []

    def note_and_step(*arguments: Any) -> Any:
        seen.append({key: x.to("cpu", copy=True) for key, x in env.read_state().items()})
        return step(*arguments)

    with replaced(env, "step", note_and_step), replaced(env, "capturable", False):  # A graph would not take notes.
        yield
    fields = {dotted(key): torch.cat([state[key] for state in seen]) for key in example}
    is_finite = torch.stack([x.reshape(len(x), -1).isfinite().all(1) for x in fields.values()]).all(0)
    arrays: Any = {name: x[is_finite].numpy() for name, x in fields.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, lambda file: np.savez(file, **arrays))
    print(f"Wrote {int(is_finite.sum())} states to {path}")
