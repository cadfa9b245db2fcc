"""`play`: a trained policy's deterministic episodes, with a video or a viewer."""

import sys
from contextlib import nullcontext
from pathlib import Path

from isaac_collect.collect.evaluate import Episodes
from isaac_collect.envs.gym_vector import GymnasiumEnv
from isaac_collect.envs.sims.isaac_lab import IsaacLabEnv
from isaac_collect.envs.sims.mjlab import MjlabEnv
from isaac_collect.errors import UsageError, check_count
from isaac_collect.resets.sampler import for_env
from isaac_collect.tasks.mjlab_viewers import choose_viewer, watch
from isaac_collect.tasks.video import check_video, filming
from isaac_collect.training.assembly import open_task
from isaac_collect.training.checkpoints import Checkpoint, env_state, policy_from
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.evaluation import summary
from isaac_collect.training.ranks import join_ranks


def play(
    config: TrainConfig, checkpoint: Checkpoint, count: int | None, video: Path | None, viewer: bool | str
) -> None:
    if count is not None:
        check_count("episodes", count)
    if video:
        check_video(video, bool(viewer))
    with (
        join_ranks(config.device) as ranks,
        open_task(config, ranks, play=True, video=bool(video), viewer=bool(viewer)) as (env, dataset),
    ):
        opens_its_own = viewer is True and isinstance(env, IsaacLabEnv | GymnasiumEnv)
        if viewer and not opens_its_own and not isinstance(env, MjlabEnv):
            raise UsageError(f"This task has no viewer of that kind. Drop viewer={str(viewer).lower()}.")
        kind = choose_viewer(viewer) if viewer and not opens_its_own else None
        # A web page takes a while to open, so it plays until it is stopped.
        count = count or (sys.maxsize if kind == "viser" else 1 if video or viewer else 32)
        has_play_config = isinstance(env, IsaacLabEnv | MjlabEnv)  # It chooses its own stage.
        (env.load_wrappers if has_play_config else env.load_curriculum)(env_state(checkpoint))
        table = None if dataset is None else for_env(dataset, env)
        inputs_of = None if table is None else lambda numbers: table.rows(numbers % len(table))
        episodes = Episodes(env, policy_from(checkpoint, env.device), count, inputs_of, nonfinite=config.nonfinite)
        if kind:
            watch(env, kind, episodes.steps)
        else:
            with filming(env, video) if video else nullcontext(lambda: None) as film:
                for _ in episodes.steps():
                    film()
    print(summary(episodes.records()) if episodes.finished else "No episode has ended.")
