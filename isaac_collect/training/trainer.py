"""One iteration of training, and all the state that the next one depends on."""

import logging
import time
from collections import deque
from dataclasses import replace
from typing import Any

import torch

from isaac_collect.compat.rsl_rl_checkpoint import RslRlCheckpoint
from isaac_collect.devices import global_streams, load_global_streams
from isaac_collect.envs.base import Env
from isaac_collect.envs.sims.deployment import describe_deployment
from isaac_collect.resets.dataset import ResetDataset
from isaac_collect.training.assembly import build_collector, build_policy, build_ppo
from isaac_collect.training.config import TrainConfig
from isaac_collect.training.ranks import Ranks
from isaac_collect.training.run_folder import env_state, load_weights
from isaac_collect.version import __version__

_RECENT_EPISODES = 100

log = logging.getLogger("isaac_collect")


class Trainer:
    def __init__(
        self, config: TrainConfig, ranks: Ranks, env: Env, dataset: ResetDataset | None, fresh: bool = True
    ) -> None:
        self.config, self.ranks, self.env = config, ranks, env
        self.policy = build_policy(config, env)
        imported = RslRlCheckpoint(config.init_from) if fresh and config.init_from else None
        if imported:
            imported.load_into(self.policy)
            env.load_step_counter(imported.step_counter)
            log.info("The weights are from %s, which does not record its activation or strides.", config.init_from)
        self.collector = build_collector(config, ranks, env, self.policy, dataset)
        self.config = replace(config, final_obs=self.collector.final_obs)  # The run records the choice, and keeps it.
        self.ppo = build_ppo(config, ranks, self.collector)
        if imported and config.ppo["optimizer"] in ("adam", "adamw"):
            self.ppo._optimizer.adopt(imported.adam_state(), self.policy)
        self.collector._timer.enabled = True
        self.iteration = self.steps = 0
        self.seconds = 0.0
        self.best_return: float | None = None
        self._recent: deque[list[float]] = deque()  # per window: episodes, their returns, their lengths

    def run_iteration(self) -> dict[str, Any]:
        started, timer = time.perf_counter(), self.collector._timer
        batch = self.collector.collect()
        timer.switch("update")
        stats = self.ppo.update(batch)
        timer.switch(None)
        outcomes = self._count_episodes()
        terms = {f"env/{name}": value for name, value in self.env.log.means().items()}
        seconds = time.perf_counter() - started

        steps = batch["steps"].numel() * self.ranks.world_size
        self.iteration, self.steps, self.seconds = self.iteration + 1, self.steps + steps, self.seconds + seconds
        progress = {
            "iteration": self.iteration,
            "steps": self.steps,
            "steps_per_second": steps / seconds,
            "seconds": self.seconds,
        }
        return progress | outcomes | stats | {f"seconds/{name}": s for name, s in timer.drain().items()} | terms

    def _count_episodes(self) -> dict[str, Any]:
        """Means over the latest windows that together hold at least 100 episodes."""
        episodes = self.collector.episodes()
        whole = ~episodes["cut_short"]
        sums = [whole.sum(), (episodes["episode_return"] * whole).sum(), (episodes["episode_length"] * whole).sum()]
        sums.append(torch.full_like(sums[0], self.collector._health.dropped_steps))
        *window, dropped = self.ranks.sum(torch.stack([x.double() for x in sums])).tolist()
        if window[0]:
            self._recent.append(window)
        while sum(w[0] for w in self._recent) - (self._recent[0][0] if self._recent else 0) >= _RECENT_EPISODES:
            self._recent.popleft()
        count, returns, lengths = (sum(w[i] for w in self._recent) for i in range(3))
        means = {
            "episode_return": returns / count if count else None,
            "episode_length": lengths / count if count else None,
        }
        return means | {"episodes": int(window[0]), "nonfinite_steps": int(dropped)}

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it."""
        own = {
            "collector": self.collector.state_dict(),
            "shuffle": self.ppo.state_dict()["generator"],
            "rng": global_streams(self.env.device),
        }
        return {
            "version": __version__,
            "iteration": self.iteration,
            "progress": {
                "steps": self.steps,
                "seconds": self.seconds,
                "best": self.best_return,
                "recent": list(self._recent),
            },
            "spec": self.env.spec.to_plain(),
            "policy_settings": self.config.policy,
            "policy": self.policy.state_dict(),
            "ppo_settings": self.config.ppo,
            "ppo": self.ppo.state_dict(),
            "ranks": self.ranks.gather(own),
            "deployment": describe_deployment(self.env, self.policy.actor.vector_keys)
            | {"clip_actions": self.config.clip_actions},
        }

    def load_state_dict(self, state: dict[str, Any], typed: dict[str, Any]) -> None:
        """`typed` are the settings on the command line."""
        load_weights(self.policy, state)
        progress, saved_ranks = state["progress"], state["ranks"]
        self.iteration, self.steps, self.seconds = state["iteration"], progress["steps"], progress["seconds"]
        self.best_return, self._recent = progress["best"], deque(progress["recent"])
        if self.ranks.rank < len(saved_ranks):
            own = saved_ranks[self.ranks.rank]
            self.collector.load_state_dict(own["collector"])
            load_global_streams(own["rng"], self.env.device)
        else:  # A new rank keeps its own random streams, and takes over the curriculum.
            own = {"shuffle": self.ppo.state_dict()["generator"]}
            self.env.load_curriculum(env_state(state))
        self.ppo.load_state_dict(state["ppo"] | {"generator": own["shuffle"]})
        self._follow_overrides(state["ppo_settings"], typed)
        if self.env.not_saved:
            log.info("A checkpoint does not hold %s.", self.env.not_saved)

    def _follow_overrides(self, saved: dict[str, Any], typed: dict[str, Any]) -> None:
        for name in ("learning_rate", "entropy_coef"):
            if self.config.ppo[name] != saved[name] or name in typed.get("ppo", {}):
                log.info(
                    "ppo.%s goes from the saved %.3g to %.3g.", name, getattr(self.ppo, name), self.config.ppo[name]
                )
                setattr(self.ppo, name, self.config.ppo[name])
        if self.config.ppo["optimizer"].rstrip("w") != saved["optimizer"].rstrip("w"):  # adamw has adam's moments.
            self.ppo._optimizer.forget()
        if "seed" in typed:
            log.warning("The run's saved random streams go on, so seed= reaches only what the simulator builds anew.")
