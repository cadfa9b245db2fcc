"""isaac_collect, in the form that the benchmarks drive."""

from contextlib import contextmanager, nullcontext

import isaac_collect as ic
from isaac_collect.sims.step_parts import step_parts


def private_step_graphs(simulator, compile):
    """Trainers take turns on one simulator. Returns the graphs, and a context within which its step has them."""
    places = [(simulator, "step"), (simulator, "_step_graphs"), *((x.owner, x.method) for x in step_parts(simulator))]
    parked = [vars(owner).get(name) for owner, name in places]

    def swap():
        for i, (owner, name) in enumerate(places):
            parked[i], incoming = vars(owner).pop(name, None), parked[i]
            if incoming is not None:
                vars(owner)[name] = incoming

    @contextmanager
    def with_graphs():
        swap()
        try:
            yield
        finally:
            swap()

    graphs = ic.graph_step(simulator, "emulated" if str(simulator.device) == "cpu" else "auto", compile)
    swap()
    return graphs, with_graphs


class OurTrainer:
    def __init__(
        self,
        env,
        steps,
        hidden_dims,
        rnn=None,
        rnn_hidden_dim=0,
        rnn_num_layers=1,
        normalize_obs=False,
        compile=False,
        seed=0,
        collector=None,
        step_graphs=False,
        **ppo,
    ):
        self.policy = ic.ActorCritic(env, hidden_dims, rnn, rnn_hidden_dim or 1, rnn_num_layers, normalize_obs)
        self.collector = ic.Collector(env, self.policy, steps, compile=compile, seed=seed, **collector or {})
        self.ppo = ic.PPO(self.policy, self.collector.fake_tensordict(), compile=compile, seed=seed, **ppo)
        self.own_step = nullcontext
        if step_graphs:
            self.graphs, self.own_step = private_step_graphs(env.unwrapped, compile)

    def collect(self):
        with self.own_step():
            self.batch = self.collector.collect()

    def advantages(self):
        """PPO.update does this itself. It is here to time collection with advantages, as the peers do it."""
        ic.shifted_gae(self.batch, 0.99, 0.95)

    def update(self):
        self.ppo.update(self.batch)

    def batch_bytes(self):
        return self.batch.bytes()
