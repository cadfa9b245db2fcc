import pytest
import torch
from support import ScriptedEnv, Walk, device_of, needs_cuda, small_policy, train
from support.rl_games_peer import config_like_factorys

from benchmarks.peer_rl_games import our_trainer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("mode", "rnn"),
    [
        ("eager", "lstm"),
        ("emulated", "gru"),
        ("eager", None),
        *(pytest.param("cuda_graph", k, marks=needs_cuda) for k in (None, "lstm", "gru")),
    ],
)
def test_compiled_training_matches_uncompiled(mode, rnn):
    policies, rates = [], []
    for compile in (False, True):
        env = (Walk if rnn == "gru" else ScriptedEnv.random)(device=device_of(mode))
        policies.append(small_policy(env, rnn, normalize_obs=True))
        graphs_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        stats = train(
            env, policies[-1], 3, mode, 3, {"compile": compile}, compile=compile, optimizer="sgd", learning_rate=1e-3
        )[2]
        rates.append([s["learning_rate"] for s in stats])
        assert (torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs_before) == compile
    torch.testing.assert_close(policies[0].state_dict(), policies[1].state_dict(), atol=1e-5, rtol=1e-4)
    assert rates[0] == pytest.approx(rates[1]) and 1e-3 < rates[1][0] < rates[1][2]
    assert max(s["first_ratio_error"] for s in stats) < 1e-4 and not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.long
def test_the_options_from_rl_games_compile():
    """A shared trunk is one program with its loss, which here also writes what the schedule compares."""
    config, results = config_like_factorys(central=False, rnn=None, horizon_length=4, minibatch_size=12), []
    for compile in (False, True):
        policy, collector, ppo = our_trainer(config, ScriptedEnv.random(), compile=compile)
        results.append(([ppo.update(collector.collect()) for _ in range(2)], policy.state_dict()))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    assert not torch._dynamo.utils.counters["graph_break"]
