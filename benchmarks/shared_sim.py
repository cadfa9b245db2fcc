"""Many training runs on one simulator, each with envs of its own.

On a CPU most of Isaac Lab's step is a fixed cost, so sixteen runs of 256 envs take little longer than two.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import isaac_collect as ic
from isaac_collect.envs.base import Request

POLICY = ("policy",)


class Share:
    """Some of the simulator's envs, with Isaac Lab's step contract. One run works at a time, so results repeat."""

    def __init__(self, simulator, envs, first_obs):
        self.num_envs = envs.stop - envs.start
        self.device = simulator.device
        self.single_action_space = simulator.single_action_space
        self.envs = envs
        self.action = self.result = None
        self._first_obs = first_obs[envs].clone()
        self._may_work = threading.Semaphore(0)
        self._has_paused = threading.Semaphore(0)

    def reset(self):
        return {"policy": self._first_obs}, {}

    def step(self, action):
        self.action = action
        self._has_paused.release()
        self._may_work.acquire()
        step = self.result
        obs, final = ({"policy": x[POLICY][self.envs].clone()} for x in (step.obs, step.final_obs or step.obs))
        outcome = (x[self.envs].clone() for x in (step.reward, step.terminated, step.truncated))
        return obs, *outcome, {"final_obs": final}

    def run(self, train):
        self._may_work.acquire()
        try:
            return train(ic.wrap(self))
        finally:
            self.action = None
            self._has_paused.release()

    def work_until_the_next_step(self, result):
        self.result = result
        self._may_work.release()
        self._has_paused.acquire()


def side_by_side(simulator, runs, seed):
    """Each of `runs` is called with an env, whose episodes are staggered. Returns what they return."""
    size = simulator.num_envs // len(runs)
    first_obs = simulator.reset()[POLICY]
    simulator.stagger(torch.Generator(simulator.device).manual_seed(seed))
    shares = [Share(simulator, slice(place * size, (place + 1) * size), first_obs) for place in range(len(runs))]
    action = simulator.spec.action.zeros(simulator.num_envs, device=simulator.device)
    with ThreadPoolExecutor(len(runs)) as threads:
        futures = [threads.submit(share.run, train) for share, train in zip(shares, runs)]
        result = None
        while shares:
            for share in shares:
                share.work_until_the_next_step(result)
            shares = [share for share in shares if share.action is not None]
            for share in shares:
                action[share.envs] = share.action
            result = simulator.step(action, Request((POLICY,), on_termination=True))
            simulator.log.clear()
    return [future.result() for future in futures]
