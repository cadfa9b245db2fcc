"""The recorder of step graphs, without a simulator. Each test compares with the same code run plainly."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import GRAPH_MODES, assert_same, awkward_terms, device_of
from support.regions import load_module, plainly, region_for

import isaac_collect as ic
from isaac_collect.cli.meter import Cost, Meter
from isaac_collect.graphs.step import region as regions
from isaac_collect.graphs.step.device import stretch
from isaac_collect.graphs.step.python import trusted
from isaac_collect.graphs.step.region import Region


def play(term, call, device, steps=40, grad_mode=torch.inference_mode, edit=awkward_terms.edit):
    """All that the calls give. Nothing is cloned, so a buffer that is used again shows."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    edit(1.0, device)
    env = SimpleNamespace(num_envs=5, device=device, common_step_counter=0, extras={})
    env.action_manager = SimpleNamespace(action=torch.zeros(5, 2, device=device))
    term = term(None, env) if isinstance(term, type) else term
    seen = {}
    with grad_mode():
        for step in range(steps):
            if step == 25:
                edit(3.0, device)
            env.common_step_counter += 1
            env.action_manager.action.normal_()
            env.extras["log"] = {}
            seen[step] = {"result": call(term, env), "log": env.extras["log"]}
    return seen


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("name", awkward_terms.TERMS)
def test_a_term_with_hidden_state_stays_exact(name, mode):
    term = awkward_terms.TERMS[name]
    region = region_for(mode)
    assert_same(play(term, region, device_of(mode)), play(term, plainly, device_of(mode)))
    if name in awkward_terms.REPLAYED:
        assert region.refusal is None
        assert region.counts["replays"] >= 15


def test_it_also_works_under_no_grad():
    region = region_for("emulated")
    term = awkward_terms.rebinds_then_writes
    assert_same(*(play(term, call, "cpu", grad_mode=torch.no_grad) for call in (region, plainly)))
    assert region.counts["replays"] > 30


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("to_a_list", "reads a tensor on the host"),
        ("formats_a_number", "uses the number in a way that we cannot follow"),
        ("python_random", "calls Random.random"),
        ("indexes_by_a_counter", "`common_step_counter`, which keeps changing"),
    ],
)
def test_a_refusal_says_why_with_its_line(name, reason):
    region = region_for("emulated")
    term = awkward_terms.TERMS[name]
    play(term, region, "cpu", steps=60)
    assert reason in region.refusal.reason
    assert region.refusal.place.line.endswith(f"awkward_terms.py:{term.__code__.co_firstlineno + 2}")


def test_a_replay_reads_nothing_and_leaves_the_code_as_it_was():
    region = region_for("emulated")
    term = awkward_terms.global_dict
    code = term.__code__, awkward_terms.base.__code__
    env = SimpleNamespace(action_manager=SimpleNamespace(action=torch.ones(3, 2)))
    for _ in range(5):
        region(term, env)
    with Meter(torch.device("cpu")) as meter:
        region(term, env)
    assert meter.costs[""] == Cost(launches=1, waits=0)  # the copy of the result
    assert code == (term.__code__, awkward_terms.base.__code__)


def add_in_place(state):
    state.a += 1
    return state.b * 2


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_tensors_that_come_to_share_their_memory_are_noticed(mode):
    def results(call):
        state = SimpleNamespace()
        for step in range(14):
            state.a = torch.full((3,), float(step), device=device_of(mode))
            state.b = [state.a + 5, state.a, state.a.view(3)][step % 3 if step > 5 else 0]
            yield torch.cat([call(add_in_place, state), state.a])

    region = region_for(mode)
    assert_same(*(torch.stack([*results(call)]) for call in (region, plainly)))
    assert region.counts["replays"] > 3


def test_an_error_of_the_term_is_raised_as_without_us():
    def term(x):
        if x.shape[0] > 2:
            raise KeyError("too many")
        return x * 2 + 1

    region = region_for("emulated")
    for _ in range(4):
        region(term, torch.ones(2))
    with pytest.raises(KeyError, match="too many"):
        region(term, torch.ones(3))
    assert region(term, torch.zeros(2)).tolist() == [1, 1]


@pytest.fixture
def hole_in_the_proof(monkeypatch):
    """`next` is made to look harmless."""
    monkeypatch.setattr(trusted, "_TYPE_QUERIES", (next,))


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_mismatch_before_any_replay_harms_nothing(mode, hole_in_the_proof):
    region, values = region_for(mode), iter([1.0, 2.0, 3.0] * 3)
    x = torch.ones(1, device=device_of(mode))
    assert [region(draws_a_number, x, values).item() for _ in range(9)] == [2, 3, 4] * 3
    assert region.refusal.reason == "runs other ops than were recorded"


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_later_audit_finds_what_the_proof_has_missed(mode, hole_in_the_proof, monkeypatch):
    monkeypatch.setattr(regions, "_AUDIT_INTERVAL", 11)
    region, values = region_for(mode), iter([1.0] * 3 + [2.0] * 50)
    x = torch.ones(3, device=device_of(mode))
    with pytest.raises(ic.CaptureError, match=r"the term does not match.*test_regions.py:\d+"):
        for _ in range(20):
            region(draws_a_number, x, values)


def draws_a_number(x, values):
    return x * next(values) + 1


def sum_of_terms(configs, x, values):
    return sum(config.func(x, values) for config in configs)


def test_a_mismatch_within_a_manager_names_the_term(hole_in_the_proof):
    configs = [SimpleNamespace(func=func) for func in (lambda x, _: x + 1, draws_a_number, lambda x, _: x - 1)]
    names = {id(config): f"rewards/{name}" for config, name in zip(configs, ("first", "second", "third"))}
    region = Region("rewards", region_for("emulated").backend, lambda: names)
    values, x = iter([1.0, 2.0, 3.0]), torch.ones(2)
    for _ in range(3):
        region(sum_of_terms, configs, x, values)
    assert region.refusal.place.term == "rewards/second"


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("fault", ["values", "random numbers"])
def test_a_graph_that_is_wrong_at_its_capture_is_undone_and_not_used(mode, fault, monkeypatch):
    def results(call):
        torch.manual_seed(0)
        state.a.fill_(1.0)
        return [(call(add_in_place, state), state.a.clone(), torch.rand_like(state.a)) for _ in range(8)]

    state = SimpleNamespace(a=torch.ones(3, device=device_of(mode)), b=torch.ones(3, device=device_of(mode)))
    harm = {"values": lambda: state.a.mul_(1.01), "random numbers": lambda: torch.rand_like(state.a)}[fault]
    captured = stretch._Captured
    monkeypatch.setattr(stretch, "_Captured", lambda launch, outputs: captured(lambda: (launch(), harm()), outputs))
    region = region_for(mode)
    torch.testing.assert_close(results(region), results(plainly), rtol=0, atol=0)
    assert f"other {fault} in a graph" in region.refusal.reason


def test_a_later_audit_finds_a_graph_that_computes_something_else(monkeypatch):
    monkeypatch.setattr(stretch, "AUDIT_INTERVAL", 13)
    region = region_for("emulated")
    state = SimpleNamespace(a=torch.ones(3), b=torch.ones(3))
    for _ in range(5):
        region(add_in_place, state)
    (graph,) = region.variants[0].graph.pieces[0].stretch.graphs.values()
    launch = graph.launch
    graph.launch = lambda: (launch(), state.a.mul_(1.001))
    with pytest.raises(ic.CaptureError, match="gives other values"):
        for _ in range(20):
            region(add_in_place, state)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rebinds_then_writes", "draws_in_torch", "writes_in_place"])
def test_compiled_graphs_give_the_same_up_to_rounding(name):
    region = region_for("emulated", compile=True)
    term = awkward_terms.TERMS[name]
    torch.testing.assert_close(play(term, region, "cpu"), play(term, plainly, "cpu"))
    assert all(piece.stretch.fused for piece in region.variants[0].graph.pieces)
    assert region.counts["replays"] > 30


def random_term(rng):
    def number():
        sources = ["2.0", "GAIN", "TABLE['gain']", "self.k", "self.numbers[0]", "len(self.numbers)", "Random.SCALE"]
        rare = ["env.common_step_counter // 9", "float(x[0])", "sum(self.numbers)", "TABLE.get('late', 1)"]
        return rng.choice(sources * 3 + rare)

    def place():
        return rng.choice(["self.a", "self.b", "self.table['t']", "self.pair[0]", "self.pair[1]", "x", "y"])

    def value(depth=0):
        forms = [place, place, lambda: "torch.rand_like(x)", lambda: "env.action_manager.action[:, 1].clone()"]
        if depth < 2:
            forms += [
                lambda: f"({value(depth + 1)} * ({number()})).sin()",
                lambda: f"({value(depth + 1)} - {value(depth + 1)})",
                lambda: f"torch.stack([{value(depth + 1)}, x])[0]",
                lambda: f"{value(depth + 1)}[[1, 0, 2, 4, 3]]",
                lambda: f"{place()}.view(-1)",
            ]
        return rng.choice(forms)()

    statements = [
        lambda: f"{place()} = {value()}",
        lambda: f"{place()} = {value()}",
        lambda: f"{place()} += {value()} * 0.5",
        lambda: f"{place()}[{rng.randrange(5)}].fill_({number()})",
        lambda: "self.a, self.b = self.b, self.a",
        lambda: f"self.k = (self.k + 1) % {rng.randint(1, 3)}",
        lambda: f"if {number()} > 1: {place()} = {value()}",
        lambda: f"if {value()}[0] > 0.3: {place()} = {value()}",
        lambda: f"self.numbers[0] = {number()} % 2",
        lambda: f"self.pair = [{value()}, {value()}]",
        lambda: f"self.table = dict(t={value()})",
        lambda: f"env.extras['log']['x'] = {value()}.clone()",
        lambda: rng.choice(["self.pair.reverse()", "self.numbers.append(1)", "pass", "pass"]),
    ]
    body = "\n        ".join(rng.choice(statements)() for _ in range(rng.randint(2, 7)))
    return f"""
import torch
GAIN, TABLE = 1.0, {{}}
def edit(gain, device):
    global GAIN
    GAIN = TABLE["gain"] = Random.SCALE = gain
    TABLE.pop("late", None) if gain == 1 else TABLE.update(late=gain)
class Random:
    def __init__(self, cfg, env):
        self.a, self.b, t, *self.pair = (torch.rand(5, device=env.device) for _ in range(5))
        self.table, self.k, self.numbers = dict(t=t), 0, [0.5]
    def __call__(self, env):
        x = env.action_manager.action[:, 0] * 2
        y = x + 1
        {body}
        return torch.stack([self.a, self.b, self.table["t"], *self.pair, x, y])
"""


@pytest.mark.parametrize("mode", GRAPH_MODES)
@pytest.mark.parametrize("seed", range(4))
def test_small_random_terms_stay_exact(seed, mode, tmp_path):
    rng = random.Random(seed)
    replays = 0
    for number in range(12 if mode == "emulated" else 3):
        module = load_module(tmp_path / f"term_{number}.py", random_term(rng))
        region = region_for(mode)
        assert_same(*(play(module.Random, call, device_of(mode), edit=module.edit) for call in (region, plainly)))
        replays += region.counts["replays"]
    assert replays > 10 * number


@pytest.mark.parametrize("mode", GRAPH_MODES)
def test_a_later_path_without_ops_passes_its_audit(mode):
    def term(x, is_on):
        return (x + 1) * 2 if is_on else None

    region, x = region_for(mode), torch.ones(3, device=device_of(mode))
    assert [region(term, x, is_on) is None for is_on in [True] * 4 + [False] * 4] == [False] * 4 + [True] * 4


def test_a_replay_gives_the_warnings_of_the_plain_call():
    def warnings_of(call):
        with pytest.warns(PendingDeprecationWarning) as caught:
            play(awkward_terms.warns, call, "cpu", steps=9)
        return [(str(x.message), x.filename, x.lineno) for x in caught]

    region = region_for("emulated")
    assert warnings_of(region) == warnings_of(plainly)
    assert region.counts["replays"] > 4


def stamps_on_a_rare_branch(env):
    if (awkward_terms.base(env) > 1).any():
        env.stamp = env.common_step_counter
    return env.action_manager.action + 1


def test_a_counter_that_only_a_branch_reads_is_learned():
    region = region_for("emulated")
    play(stamps_on_a_rare_branch, region, "cpu", steps=80)
    assert len(region.variants) == 2 and region.counts["recordings"] <= 8
