"""The algorithms, each with its config and its loss. The rest of the package knows them only through these tables.

Start at `ppo/ppo.py`. PPO, SAC and distillation train the policy. AMP and RND learn beside them, and add to the reward.
`symmetry.py` has the mirroring that PPO and SAC share.
"""

from isaac_collect.algorithms.amp import AMP
from isaac_collect.algorithms.distillation import Distillation
from isaac_collect.algorithms.ppo import PPO
from isaac_collect.algorithms.sac import SAC
from isaac_collect.learn.algorithm import Algorithm

# Each has a section of this name in a run's config.
ALGORITHMS: dict[str, type[Algorithm]] = {"ppo": PPO, "sac": SAC, "distillation": Distillation}
REWARD_MODELS = {"amp": AMP}  # They come before the user's, since AMP scales the task's reward and not theirs.

DEFAULT_ALGORITHM = "ppo"
COMPANIONS = ("rnd",)  # the names of learners that an algorithm's settings bring along
