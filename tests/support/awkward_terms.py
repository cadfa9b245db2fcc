"""Terms with hidden state, for a real env or a toy one. `edit` changes what they read."""

import collections
import dataclasses
import enum
import functools
import itertools
import math
import os
import random
import types
import warnings
import weakref
from typing import NamedTuple

import numpy as np
import torch

from support import HAS_TORCHSCRIPT

GAIN = 1.0
SETTINGS = {"gain": 1.0, "columns": [0, 0], "nested": {"gains": [1.0, 2.0]}}
MODULE = types.ModuleType("settings")
SHARED = types.SimpleNamespace()
TERMS, REPLAYED = {}, set()


class Gait(enum.Enum):
    TROT = {"gain": 1.0}

    def doubled(self):
        return 2 * self.value["gain"]


async def serve():
    """A term's file may hold one of these."""
    return 1


def base(env):
    return env.action_manager.action[:, 0] * 1.5 + 0.1


def plain(term):
    TERMS[term.__name__] = term
    return term


def replayed(term):
    """It must not only stay exact, but also run as a graph."""
    REPLAYED.add(term.__name__)
    return plain(term)


def edit(gain, device):
    global GAIN, helper
    GAIN = SETTINGS["gain"] = SETTINGS["nested"]["gains"][1] = MODULE.gain = Term.SCALE = gain
    Gait.TROT.value["gain"] = gain
    SETTINGS["columns"][1] = 0 if gain == 1 else -1
    SHARED.sparse = {n: (gain * torch.eye(n)).to_sparse() for n in (4, 5)}
    SHARED.name = LazyName("a" * int(gain))
    if hasattr(SHARED, "network"):
        SHARED.network.gain = gain
    SHARED.array = np.full(2, gain)
    SHARED.tensor = torch.tensor(gain, device=device)
    SHARED.on_the_host = torch.tensor(gain)
    os.environ["AWKWARD_GAIN"] = str(gain)
    set_closed(gain)
    default_argument.__defaults__ = (gain,)
    function_attribute.gain = gain
    helper = torch.sin if gain == 1 else torch.cos
    if gain == 1:
        vars(SHARED).pop("late", None)
        SETTINGS.pop("late", None)
    else:
        SHARED.late = SETTINGS["late"] = gain


class Term:
    SCALE = 1.0

    def __init__(self, cfg, env):
        self.n, self.seen = 0, []
        self.now, self.before = torch.zeros(2, env.num_envs, device=env.device).unbind()


@replayed
class counts(Term):
    def __call__(self, env):
        self.n += 1
        return base(env) * (2.0 if self.n % 3 == 0 else 1.0)


@replayed
class cycles(Term):
    def __call__(self, env):
        self.n = (self.n + 1) % 3
        return base(env) * self.n


@replayed
class swaps(Term):
    def __call__(self, env):
        self.before, self.now = self.now, base(env) * 2
        return self.now - self.before


@replayed
class swaps_buffers_in_place(Term):
    def __call__(self, env):
        self.before, self.now = self.now, self.before
        self.now.copy_(base(env))
        return self.now - 0.5 * self.before


@replayed
class rebinds_then_writes(Term):
    def __call__(self, env):
        self.before = self.now
        self.before += 1
        self.now = base(env)
        return self.before * self.now


@replayed
class writes_in_place(Term):
    def __call__(self, env):
        self.before += base(env)
        self.before[2] = 1.5
        return self.before * 2


@replayed
class keeps_a_view(Term):
    def __call__(self, env):
        result = base(env) - self.before
        self.before = torch.stack([result, base(env)], 1)[:, 1]
        return result


@plain
class appends(Term):
    def __call__(self, env):
        self.seen.append(base(env).clone())
        return self.seen[len(self.seen) // 2]


@plain
class extends_through_a_name(Term):
    def __call__(self, env):
        seen = self.seen
        seen += [1]
        return base(env) * len(seen)


@plain
class rotates_a_deque(Term):
    def __call__(self, env):
        self.seen = self.seen or collections.deque([self.now] * 3, 3)
        self.seen.append(base(env))
        return self.seen[0] * 2


@replayed
class shifts_a_list(Term):
    def __call__(self, env):
        self.seen = [*self.seen[-2:], base(env)]
        return self.seen[0] * 2


@replayed
class class_attribute(Term):
    def __call__(self, env):
        return base(env) * self.SCALE


@replayed
class inherits(class_attribute):
    @property
    def offset(self):
        return GAIN

    def __call__(self, env):
        return super().__call__(env) + self.offset


@replayed
class counts_on_its_class(Term):
    def __call__(self, env):
        counts_on_its_class.calls = self.n = self.n + 1
        return base(env) * counts_on_its_class.calls


@plain
class makes_a_closure_late(Term):
    def __call__(self, env):
        self.n = min(self.n + 1, 3)
        if self.n == 2:
            settings = SETTINGS["nested"]["gains"]
            self.gain = lambda: settings[1]
        return base(env) * (self.gain() if self.n > 1 else 1.0)


@plain
class draws_from_an_iterator(Term):
    def __call__(self, env):
        self.seen = self.seen or itertools.cycle([1.0, 2.0, 3.0])
        return base(env) * next(self.seen)


@plain
class through_its_dict(Term):
    def __call__(self, env):
        self.__dict__["n"] += 1
        return base(env) * vars(self)["n"]


class Descriptor:
    def __get__(self, owner, kind):
        return GAIN


@plain
class through_a_descriptor(Term):
    gain = Descriptor()

    def __call__(self, env):
        return base(env) * self.gain


@replayed
class own_generator(Term):
    def __init__(self, cfg, env):
        self.generator = torch.Generator(env.device).manual_seed(3)

    def __call__(self, env):
        return base(env) + torch.rand(env.num_envs, generator=self.generator, device=env.device)


@plain
class reseeds(own_generator):
    def __call__(self, env):
        self.generator.manual_seed(5)
        return super().__call__(env)


@plain
class runs_a_network(Term):
    def __init__(self, cfg, env):
        self.network = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Tanh()).to(env.device)

    def __call__(self, env):
        return self.network(base(env)[:, None]).sum(1)


@replayed
def threshold(env):
    return base(env) * (2.0 if env.common_step_counter > 35 else 1.0)


@replayed
def ramp(env):
    return base(env) * min(env.common_step_counter / 1000, 1.0)


@replayed
def global_float(env):
    return base(env) * math.sqrt(GAIN)


@replayed
def global_dict(env):
    return base(env) * SETTINGS["gain"]


@replayed
def nested_list(env):
    return base(env) * sum(SETTINGS["nested"]["gains"])


@replayed
def list_as_an_index(env):
    return torch.stack([base(env), -base(env)], 1)[:, SETTINGS["columns"]].sum(1)


@replayed
def module_attribute(env):
    return base(env) * MODULE.gain


@replayed
def default_argument(env, gain=1.0):
    return base(env) * gain


@replayed
def function_attribute(env):
    return base(env) * function_attribute.gain


@replayed
def rebound_helper(env):
    return helper(base(env))


@replayed
def entry_that_appears(env):
    return base(env) * SETTINGS.get("late", 1.0) + ("late" in SETTINGS)


@replayed
def attribute_that_appears(env):
    try:
        return base(env) * SHARED.late
    except AttributeError:
        return base(env) + getattr(SHARED, "late", 0.5)


@replayed
def rebound_tensor(env):
    return base(env) * SHARED.tensor


@replayed
def callback(env):
    return sum(map(lambda name: base(env) * SETTINGS[name], ["gain"]))


def _closure():
    closed = 1.0

    def closure(env):
        return base(env) * closed

    def set_closed(value):
        nonlocal closed
        closed = value

    return closure, set_closed


closure, set_closed = _closure()
replayed(closure)


class Overloaded:
    def __add__(self, x):
        return x + GAIN


OVERLOADED = Overloaded()


@replayed
def overloaded_operator(env):
    return OVERLOADED + base(env)


@dataclasses.dataclass
class Cache:
    value: torch.Tensor
    gain: float


class Pair(NamedTuple):
    first: torch.Tensor
    second: Cache


@replayed
class leaves_objects_behind(Term):
    def __call__(self, env):
        old = self.seen.second.value if self.seen else self.now
        self.seen = Pair(base(env), Cache(base(env) + 1, GAIN))
        return self.seen.first * old * self.seen.second.gain


@replayed
def writes_a_log(env):
    env.extras["log"]["mean"] = base(env).mean()
    return base(env)


@replayed
def writes_to_a_literal(env):
    weights = torch.tensor([1.0, GAIN], device=env.device)
    weights *= base(env).mean()
    return base(env) * weights.sum()


@replayed
def fills_a_mask(env):
    x = base(env)
    x[x > 0] = GAIN
    return x


@replayed
def draws_in_torch(env):
    return base(env) + torch.randn_like(base(env))


if HAS_TORCHSCRIPT:

    @torch.jit.script
    def scripted(x: torch.Tensor, gain: float) -> torch.Tensor:
        return (x * gain).sin() + x.size(0)

    @replayed
    def calls_torchscript(env):
        return scripted(base(env), GAIN)

    @torch.jit.script
    def scripted_with_a_literal(x: torch.Tensor) -> torch.Tensor:
        return torch.where(x > 1.0, torch.tensor([0.25], device=x.device), x)

    @replayed
    def builds_a_tensor_in_torchscript(env):
        return scripted_with_a_literal(base(env)) * 2

    traced = torch.jit.trace(lambda x: (x * 3).cos() + x, torch.zeros(2))

    @replayed
    def calls_a_traced_function(env):
        return traced(base(env))


@replayed
def dict_in_an_enum(env):
    return base(env) * Gait.TROT.value["gain"] + Gait.TROT.doubled()


@replayed
def fills_a_part_of_a_scratch_tensor(env):
    env.scratch = torch.empty(env.num_envs, 64, device=env.device)
    env.scratch[:, 0] = base(env)
    return env.scratch[:, :1].sum(1)


@plain
def splits_by_a_tensor(env):
    first, _ = torch.tensor_split(base(env), (base(env) > 0).sum()[None].cpu() if base(env).is_cuda else _split(env))
    return base(env) + first.sum() + len(first)


def _split(env):
    return (base(env) > 0).sum()[None]


@plain
def multiplies_by_a_sparse_matrix(env):
    if base(env).is_cuda:  # The stand-in has no cuSPARSE.
        return base(env)
    return torch.sparse.mm(SHARED.sparse[env.num_envs], base(env)[:, None])[:, 0]


@plain
def makes_a_sparse_tensor(env):
    return base(env) if base(env).is_cuda else (base(env).to_sparse() * 2).to_dense()


@plain
def reshapes_in_place(env):
    return base(env).unsqueeze_(1).sum(1)


@plain
def catches_an_error(env):
    try:
        return base(env) + base(env)[base(env) > 0]
    except RuntimeError:
        return -base(env)


@plain
def formats_a_number(env):
    return base(env) * len(f"{base(env).max().item():.3g}")


@replayed
def logs_numbers(env):
    env.extras["log"].update({"mean": base(env).mean().item(), "count": ((base(env) > 0).sum() + 2**60).item()})
    return base(env)


@replayed
def item(env):
    return base(env) * base(env).mean().item()


@replayed
def branches_on_data(env):
    return base(env) * 2 if base(env)[0] > 0 else base(env)


@replayed
def indexes_only_if_that_is_safe(env):
    index = (base(env) > 0).long() * 99
    if (index[0] < 2).all():
        return base(env) + base(env)[index[:1]]
    return base(env)


@replayed
class branches_after_a_write(Term):
    def __call__(self, env):
        self.now += base(env)
        return self.now * 2 if self.now[0] > 0 else self.now + 1


@replayed
def branches_after_a_draw(env):
    return base(env) * 2 if torch.rand_like(base(env))[0] > 0.5 else base(env)


@plain
def to_a_list(env):
    return base(env) * base(env).tolist()[0]


@plain
def through_numpy(env):
    return base(env) * float(np.tanh(base(env).cpu().numpy())[0])


@plain
def tensor_of_tensors(env):
    return base(env) * torch.tensor([base(env)[0], base(env)[1]], device=env.device).sum()


@replayed
def selects_by_a_mask(env):
    return base(env) + base(env)[base(env) > 0].sum()


@plain
def numpy_array(env):
    return base(env) * float(SHARED.array[0])


@plain
def host_tensor(env):
    return base(env) * SHARED.on_the_host


@plain
def python_random(env):
    return base(env) * random.random()


@plain
def numpy_random(env):
    return base(env) * np.random.rand()


@plain
def environment_variable(env):
    return base(env) * float(os.environ["AWKWARD_GAIN"])


class Memo:
    __getitem__ = staticmethod(functools.partial(os.getenv, default="0"))


@plain
def through_a_special_method_in_c(env):
    return base(env) * float(Memo()["AWKWARD_GAIN"])


@replayed
class through_a_weak_proxy(Term):
    def __call__(self, env):
        self.seen = self.seen or [weakref.proxy(self)]
        return base(env) * self.seen[0].SCALE


@plain
def through_its_variables(env):
    return base(vars()["env"]) * max([GAIN, 2.0], key=abs)


@plain
def through_globals(env):
    return base(env) * globals()["GAIN"]


@plain
def imports_late(env):
    from support.awkward_terms import GAIN as gain

    return base(env) * gain


@plain
def counts_in_a_global(env):
    global CALLS
    CALLS = CALLS + 1 if env.common_step_counter > 1 else 1
    return base(env) * CALLS


@functools.lru_cache
def _cached(step):
    return step % 4


@plain
def through_a_cache(env):
    return base(env) * _cached(env.common_step_counter)


TERMS["without_source"] = eval("lambda env: base(env) * GAIN")


@plain
def indexes_by_a_counter(env):
    return base(env) * list(range(100))[env.common_step_counter]


class Counted:
    calls = 0


class CountedToo(Counted):
    pass


@plain
def reads_what_it_set_on_a_base_class(env):
    Counted.calls = env.common_step_counter
    return base(env) * CountedToo.calls


@functools.lru_cache
def _cached_gain(gain, device):
    return torch.tensor([gain], device=device)


@replayed
def tensor_from_a_cache(env):
    return base(env) * _cached_gain(GAIN, env.device)


class LazyName(str):
    """A callable that is named by a text, and answers for some of its attributes itself."""

    def __getattribute__(self, name):
        return GAIN if name == "gain" else super().__getattribute__(name)

    def __call__(self, x):
        return x * self.gain * len(self)


@replayed
def calls_a_text(env):
    return SHARED.name(base(env)) if not isinstance(SHARED.name, int) else base(env)


@replayed
def warns(env):
    warnings.warn("This term is old.", PendingDeprecationWarning, stacklevel=1)
    return base(env)


@replayed
def assigns_to_a_global_once(env):
    global IS_SET_UP
    if not IS_SET_UP:
        IS_SET_UP = True
    return base(env)


IS_SET_UP = False


@replayed
class keeps_timestamps(Term):
    def __call__(self, env):
        self.n += 0.02
        if not self.seen or self.stamp < self.n - 0.03:
            self.now = base(env) / (self.n - (self.stamp if self.seen else 0.0))
            self.stamp, self.seen = self.n, True
        return self.now * 2 + base(env)


if HAS_TORCHSCRIPT:

    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.gain = torch.nn.LSTM(1, 3), 1.0

        def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
            y, state = self.cell(x[None, :, None])
            return y.sum((0, 2)) * self.gain, state

    @replayed
    class runs_a_scripted_network(Term):
        def __init__(self, cfg, env):
            self.network = SHARED.network = torch.jit.script(Scaled().to(env.device))

        def __call__(self, env):
            with torch.inference_mode():
                y, (hidden, _) = self.network(base(env))
            return y + hidden[0, :, 0]
