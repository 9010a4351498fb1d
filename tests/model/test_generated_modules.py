"""Modules and datasets with generated state, which they scramble whenever they are used."""

import random
import threading
import types
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kit import blobs
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import geomcallbacks as g


@dataclass
class Helper:
    inner: object

    def __call__(self, *_):
        scramble(self.inner)


class Slotted:
    __slots__ = ("inner", "later")

    def __init__(self, inner):
        self.inner = inner


LEAVES = {
    "number": lambda: 3,
    "array": lambda: np.arange(4.0),
    "tensor": lambda: torch.ones(3),
    "set": lambda: {1, 2},
    "bytes": lambda: bytearray(b"ab"),
    "counter": lambda: Counter("aab"),
    "torch generator": lambda: torch.Generator().manual_seed(5),
    "numpy generator": lambda: np.random.default_rng(5),
    "python generator": lambda: random.Random(5),
    "module": lambda: nn.BatchNorm1d(2),
}
BOXES = {
    "list": list,
    "tuple": tuple,
    "deque": lambda parts: deque(parts, maxlen=3),
    "dict": lambda parts: dict(enumerate(parts)),
    "ordered": lambda parts: OrderedDict(enumerate(parts)),
    "default": lambda parts: defaultdict(list, enumerate(parts)),
    "helper": Helper,
    "method": lambda parts: Helper(parts).__call__,
    "slotted": Slotted,
    "namespace": lambda parts: types.SimpleNamespace(inner=parts),
}
RECIPES = st.recursive(
    st.sampled_from([*LEAVES, "tie"]),
    lambda inner: st.tuples(st.sampled_from(list(BOXES)), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=8,
)


def build(recipe, made):
    """A tie is something that was made before."""
    if recipe == "tie":
        return made[len(made) // 2] if made else None
    is_leaf = isinstance(recipe, str)
    made.append(
        LEAVES[recipe]() if is_leaf else BOXES[recipe[0]]([build(r, made) for r in recipe[1]])
    )
    return made[-1]


def parts_of(value):
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | deque | set | bytearray):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, Slotted):
        return [value.inner, getattr(value, "later", None)]
    is_object = isinstance(value, Helper | types.SimpleNamespace | nn.Module | Dataset)
    return [*vars(value).keys(), *vars(value).values()] if is_object else []


def scramble(value):
    if isinstance(value, nn.Module):
        value.train()(torch.randn(4, 2))
        value.weight.data.add_(1)
        value.register_forward_hook(lambda *_: None)
        return
    for part in parts_of(value):
        scramble(part)
    if isinstance(value, np.ndarray | Tensor):
        value += 1
    elif isinstance(value, list | deque | bytearray):
        value.reverse()
        value.append(7)
    elif isinstance(value, dict):
        value.pop(next(iter(value)))
        value["new"] = 1
    elif isinstance(value, set):
        value.add(len(value) + 1)
    elif isinstance(value, torch.Generator):
        torch.rand(1, generator=value)
    elif isinstance(value, np.random.Generator | random.Random):
        value.random()
    elif isinstance(value, Helper | Slotted | types.SimpleNamespace):
        value.later = 1


def portrait(value):
    """The identity and content of all that can be reached."""
    content = None
    if isinstance(value, Tensor):
        content = value.tolist(), value._version, value.data_ptr(), value.requires_grad
        content += (None if value.grad is None else value.grad.tolist(),)
    elif isinstance(value, np.ndarray):
        content = value.tolist()
    elif isinstance(value, torch.Generator):
        content = value.get_state().numpy().tobytes()
    elif isinstance(value, np.random.Generator):
        content = value.bit_generator.state
    elif isinstance(value, random.Random):
        content = value.getstate()
    return id(value), content, [portrait(part) for part in parts_of(value)]


class Stateful(nn.Module):
    def __init__(self, state, in_hook, ties, hook):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.norm, self.state = nn.BatchNorm1d(8).eval(), state
        if "weight" in ties:
            self.second.weight = self.first.weight
        if "module" in ties:
            self.alias = self.first
        if "list" in ties:
            self.listed = [self.head.weight, self.norm.running_mean]
        register = self.first.register_forward_hook if hook else self.register_forward_pre_hook
        register(Helper(in_hook))
        self.head.weight.register_hook(lambda _: self.seen_gradients.append(1))
        self.head.weight.grad, self.seen_gradients = torch.ones(3, 8), []

    def forward(self, x):
        scramble(self.state)
        self.last_input = x
        return self.head(self.norm(self.second(self.first(x).tanh())))


class StatefulData(Dataset):
    def __init__(self, state):
        self.state, self.examples = state, blobs(9)

    def __len__(self):
        return 9

    def __getitem__(self, index):
        scramble(self.state)
        torch.manual_seed(index)
        self.latest = index
        return self.examples[index]


MEASURES = [
    g.RankMe,
    g.TaskAccuracy,
    lambda data, **options: g.GradientRank(data, per_example=False, **options),
    lambda data, **options: g.HessianSpectrum(data, k=1, max_products=4, trace_probes=2, **options),
    lambda data, **options: g.LLC(data, chains=2, draws=4, step_size=1e-4, **options),
]


def global_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.slow
@settings(
    max_examples=120, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(
    recipes=st.tuples(RECIPES, RECIPES, RECIPES),
    ties=st.sets(st.sampled_from(["weight", "module", "list"])),
    hook=st.booleans(),
    make=st.sampled_from(MEASURES),
)
def test_nothing_that_can_be_reached_is_changed(recipes, ties, hook, make):
    made = []
    state, in_hook, in_data = (build(recipe, made) for recipe in recipes)
    model, data = Stateful(state, in_hook, ties, hook), StatefulData(in_data)
    before = portrait(model), portrait(data), global_state()
    measure = make(g.HeldOut(DataLoader(data, 5)), strict=True)
    with g.Monitor(model, measure) as monitor:
        monitor.step()
    assert monitor.history.to_frame()["step"].max() == 1
    assert (portrait(model), portrait(data), global_state()) == before


def test_the_portrait_shows_every_kind_of_scrambling():
    for recipe in [*((box, ["array"]) for box in BOXES), *(LEAVES.keys() - {"number"})]:
        before = portrait(state := build(recipe, []))
        scramble(state)
        assert portrait(state) != before, recipe


def test_another_thread_that_saves_meanwhile_gets_the_true_weights():
    model, saved = nn.Linear(8, 3), []

    def meddle(module, batches):
        module.weight.add_(1)
        saver = threading.Thread(target=lambda: saved.append(model.state_dict()))
        saver.start()
        saver.join()
        return {"one": 1}

    true = model.weight.detach().clone()
    g.Monitor(model, g.Measure(g.HeldOut(blobs()), function=meddle, metrics="one", strict=True))
    assert torch.equal(saved[0]["weight"], true)


def test_a_write_that_the_dry_run_did_not_show_is_undone():
    model, late = nn.Linear(8, 3), []

    @model.register_forward_pre_hook
    def erase(module, _):
        if late:
            module.weight.data.zero_()

    true, rank = model.weight.detach().clone(), g.RankMe(g.HeldOut(blobs()), every=1, strict=True)
    with g.Monitor(model, rank) as monitor:
        late.append(True)
        monitor.step()
    assert rank.history.last("rankme/val") == (1, pytest.approx(1))
    assert torch.equal(model.weight, true)
