"""The runs on which the rules and their thresholds were chosen."""

import copy
import math
from functools import cache, partial
from types import SimpleNamespace

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from geomcallbacks import HeldOut, Monitor

from .case import Case

STEPS = 400


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qk, self.value = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 96), nn.GELU(), nn.Linear(96, width))

    def forward(self, x):
        normed = self.before(x)
        parts = (*self.qk(normed).chunk(2, -1), self.value(normed))
        heads = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.mlp(self.between(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(24, 32), nn.Embedding(12, 32)
        self.blocks = nn.Sequential(Block(32), Block(32), Block(32))
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 24)

    def forward(self, x):
        x = self.tokens(x) + self.places(torch.arange(x.shape[1]))
        return self.head(self.norm(self.blocks(x)))


def mlp(activation=nn.ReLU, depth=2):
    hidden = (x for _ in range(depth) for x in (nn.Linear(64, 64), activation()))
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))


def convnet():
    first, second = nn.Conv2d(1, 12, 3, padding=1), nn.Conv2d(12, 24, 3, stride=2, padding=1)
    features = [first, nn.ReLU(), second, nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(384, 64), nn.ReLU(), nn.Linear(64, 10))


@cache
def digits():
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(data.images, dtype=torch.float32)[order, None] / 16
    return images, torch.tensor(data.target)[order]


@cache
def chain():
    """Returns sequences in which each token depends on the two before it."""
    random = torch.Generator().manual_seed(0)
    last, before = (2 * torch.randn(24, 24, generator=random) for _ in range(2))
    tokens = list(torch.randint(24, (2, 8000), generator=random))
    for _ in range(11):
        odds = (last[tokens[-1]] + before[tokens[-2]]).softmax(-1)
        tokens.append(odds.multinomial(1, generator=random)[:, 0])
    rows = torch.stack(tokens, 1)
    return rows[:, :-1], rows[:, 1:]


MODELS = {"mlp": (mlp, digits), "convnet": (convnet, digits), "decoder": (Decoder, chain)}


def train(architecture, change, suite):
    """Trains with AdamW on cross-entropy, after ``change`` has altered any of that."""
    make, data = MODELS[architecture]
    (x, y), model = data(), make()
    run = SimpleNamespace(model=model, x=x[256:], y=y[256:], batch=32, gives_loss=True)
    run.optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    run.rate, run.spoil, run.after_backward = lambda t: 1, lambda t, *batch: batch, lambda t: None
    change(run)
    scheduler, losses = torch.optim.lr_scheduler.LambdaLR(run.optimizer, run.rate), []
    dtype = next(run.model.parameters()).dtype
    held_out = HeldOut((x[:256].to(dtype) if x.is_floating_point() else x[:256], y[:256]))
    with Monitor(run.model, suite(held_out), total_steps=STEPS) as monitor:
        for t in range(STEPS):
            rows = torch.randint(len(run.x), (run.batch,))
            inputs, targets = run.spoil(t, run.x[rows], run.y[rows])
            loss = functional.cross_entropy(run.model(inputs).flatten(0, -2), targets.flatten())
            run.model.zero_grad()
            loss.backward()
            run.after_backward(t)
            run.optimizer.step()
            scheduler.step()
            losses.append(loss.item())
            monitor.step({"loss": loss} if run.gives_loss else None)
    return losses


def setting(**values):
    return lambda run: vars(run).update(values)


def optimizer(kind, *arguments, keep=lambda name: True, rates=None, **options):
    def change(run):
        own = {n: p for n, p in run.model.named_parameters() if keep(n)}
        prefix, rate = rates or ("no layer", 0)
        special = [own.pop(name) for name in list(own) if name.startswith(prefix)]
        groups = [{"params": own.values()}, {"params": special, "lr": rate}]
        run.optimizer = kind(groups, *arguments, **options)

    return change


def after(layer, action):
    def change(run):
        run.model.get_submodule(layer).register_forward_hook(lambda _, __, out: action(out))

    return change


def remade(make):
    return both(lambda run: setting(model=make(run.model))(run), adam())


def both(*changes):
    return lambda run: [change(run) for change in changes]


def starting_at(name, value):
    return lambda run: nn.init.constant_(run.model.get_parameter(name), value)


def few_examples(count, noise=0.0):
    def change(run):
        run.x, y = run.x[:count], run.y[:count]
        run.y = torch.where(torch.rand(y.shape) < noise, torch.randint_like(y, 10), y)

    return change


def poisoned_gradient(layer, step):
    def change(run):
        weight = run.model.get_submodule(layer).weight
        run.after_backward = lambda t: weight.grad.mul_(math.nan if t == step else 1)

    return change


def unfreezing(run):
    layers = [*run.model.children()]
    run.model.requires_grad_(False)
    layers[-1].requires_grad_(True)
    run.after_backward = lambda t: [x.requires_grad_(True) for x in layers[-1 - t // 50 :]]


def unused_head(run):
    run.model[0].spare = nn.Linear(64, 3)
    adam()(run)


def stale_optimizer(run):
    run.model = copy.deepcopy(run.model)


def late_zeroing(run):
    run.after_backward = lambda t: run.model.zero_grad()


def from_step(first, spoil, last=STEPS):
    return setting(spoil=lambda t, x, y: spoil(x, y) if first <= t < last else (x, y))


def shuffled(x, y):
    return x, y[torch.randperm(len(y))]


adam = partial(optimizer, torch.optim.Adam, 3e-3)
sgd = partial(optimizer, torch.optim.SGD, momentum=0.9)
BURST = setting(rate=lambda t: 100 if 250 <= t < 258 else 1)
SILENT = setting(gives_loss=False)
HALF = both(remade(lambda net: net.bfloat16()), from_step(0, lambda x, y: (x.bfloat16(), y)))
BLOWN = ("diverged", "spike")

SICK = {
    "mlp/rate ramps up": (both(sgd(0.05), setting(rate=lambda t: 1.02**t)), BLOWN, None, 100),
    "decoder/rate ramps up": (both(sgd(0.05), setting(rate=lambda t: 1.02**t)), BLOWN, None, 100),
    "decoder/burst of rate": (BURST, BLOWN, None, 250),
    "convnet/burst of rate": (BURST, BLOWN, None, 250),
    "mlp/burst, no loss given": (both(BURST, SILENT), ("regressed", "dead_units"), None, 250),
    "mlp/NaN input": (from_step(303, lambda x, y: (x * math.nan, y), 304), "diverged", None, 303),
    "mlp/unscaled batch": (
        from_step(222, lambda x, y: (255 * (1 - x), y), 223),
        "spike",
        None,
        222,
    ),
    "convnet/NaN gradient": (poisoned_gradient("2", 141), "diverged", "2", 141),
    "decoder/block left out": (adam(keep=lambda n: "s.1" not in n), "not_learning", "blocks.1", 0),
    "decoder/group at rate zero": (adam(rates=("head", 0.0)), "not_learning", "head", 0),
    "convnet/detached": (after("3", torch.detach), "not_learning", "2", 0),
    "mlp/rounded": (after("2", torch.round), "not_learning", "1", 0),
    "mlp/optimizer of another model": (stale_optimizer, "not_learning", None, 0),
    "convnet/zero_grad before step": (late_zeroing, "not_learning", None, 0),
    "mlp/bfloat16 weights": (both(HALF, setting(rate=lambda t: 0.003)), "not_learning", None, 0),
    "mlp/decay at every step": (setting(rate=lambda t: 0.5**t), "not_learning", None, 10),
    "mlp/deep sigmoids": (
        both(remade(lambda _: mlp(nn.Sigmoid, 10)), sgd(0.01)),
        "not_learning",
        None,
        0,
    ),
    "convnet/shuffled labels": (from_step(0, shuffled), "not_learning", None, 0),
    "convnet/high rate": (setting(rate=lambda t: 25), "dead_units", "", 0),
    "mlp/negative bias": (starting_at("3.bias", -3), "dead_units", "3", 0),
    "decoder/hot queries": (adam(rates=("blocks.1.qk", 0.4)), "attention_saturated", "blocks.1", 0),
    "decoder/few examples": (few_examples(64), "overfitting", None, 0),
    "convnet/noisy labels": (few_examples(200, 0.4), "overfitting", None, 0),
    "decoder/few, no loss given": (both(few_examples(64), SILENT), "overfitting", None, 0),
    "convnet/bad shard": (from_step(200, shuffled), ("regressed", "spike"), None, 200),
    "mlp/forgetting": (from_step(200, lambda x, y: (x[y < 3], y[y < 3])), "regressed", None, 200),
}
HEALTHY = {
    "plain": setting(),
    "no loss given": SILENT,
    "momentum": sgd(0.05),
    "warm-up and decay": setting(rate=lambda t: min(t / 100, (STEPS - t) / (STEPS - 100))),
    "restarts": setting(rate=lambda t: 1 + math.cos(math.pi * (t % 100) / 100)),
    "batches of two": setting(batch=2),
    "low rate": setting(rate=lambda t: 0.01),
    "unfreezing": unfreezing,
}


def _sick(name, change, events, layer, onset):
    run = partial(train, name.partition("/")[0])
    events, layers = (events,) if isinstance(events, str) else events, (layer,) if layer else ()
    return Case(name, partial(run, change), events, layers, onset, partial(run, setting()))


CASES = [
    *(_sick(name, *each) for name, each in SICK.items()),
    *(Case(f"{a}/{name}", partial(train, a, x)) for a in MODELS for name, x in HEALTHY.items()),
    Case("mlp/unused head", partial(train, "mlp", unused_head)),
    Case("mlp/bfloat16 weights, high rate", partial(train, "mlp", HALF)),
    Case("mlp/zero head", partial(train, "mlp", starting_at("5.weight", 0))),
]
