"""Small data sets. Each is a pair of inputs and targets, and is the same under every seed."""

from functools import cache, wraps

import torch
from sklearn.datasets import load_digits, make_friedman1, make_moons
from torch.nn import functional as F

VOCAB, LENGTH, MASK, SIZE = 32, 16, 1, 12_000


def fixed(make):
    """Makes a data set once, with random numbers of its own, and shuffles it."""

    @cache
    @wraps(make)
    def data():
        with torch.random.fork_rng():
            torch.manual_seed(7)
            x, y = make()
            order = torch.randperm(len(x))
        return x[order], y[order]

    return data


@fixed
def digits():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x).float().view(-1, 1, 8, 8) / 16, torch.tensor(y)


@fixed
def bitmaps():
    x = (digits()[0].flatten(1) > 0.5).float()
    return x, x


@fixed
def table():
    x, y = (torch.tensor(a).float() for a in make_friedman1(SIZE, noise=1.0, random_state=0))
    return (x - 0.5) / 0.29, (y[:, None] - y.mean()) / y.std()


@fixed
def moons():
    x = torch.tensor(make_moons(SIZE, noise=0.05, random_state=0)[0]).float() - 0.4
    return x, x


@fixed
def text():
    """Each token follows from the one before it, or from the one before that, or is noise."""
    near, far = torch.randperm(VOCAB - 2), torch.randperm(VOCAB - 2)
    x = torch.randint(VOCAB - 2, (SIZE, LENGTH + 1))
    for t in range(2, LENGTH + 1):
        u = torch.rand(SIZE)
        x[:, t] = near[x[:, t - 1]].where(u < 0.7, far[x[:, t - 2]].where(u < 0.9, x[:, t]))
    return x[:, :-1] + 2, x[:, 1:] + 2


@fixed
def documents():
    """Is for models that shift the labels themselves."""
    return text()[0], text()[0]


@fixed
def cloze():
    x = text()[0]
    hidden = torch.rand(x.shape).argsort(1) < 3
    return x.masked_fill(hidden, MASK), x.masked_fill(~hidden, -100)


@fixed
def sorting():
    x = torch.rand(SIZE, 16).argsort(1)[:, :10] + 2
    return x, x.sort(1).values


@fixed
def topics():
    """Each of six classes has its own token frequencies. Zeros pad the sequences."""
    y = torch.randint(6, (SIZE,))
    x = torch.multinomial(torch.randn(6, VOCAB - 2).exp()[y], LENGTH, replacement=True) + 2
    return x * (torch.arange(LENGTH) < torch.randint(8, LENGTH + 1, (SIZE, 1))), y


@fixed
def ratings():
    tastes, x = torch.randn(2, 100, 3), torch.randint(100, (SIZE, 2))
    y = (tastes[0, x[:, 0]] * tastes[1, x[:, 1]]).sum(1, keepdim=True) / 2
    return x, y + 0.4 * torch.randn_like(y)


@fixed
def discs():
    grid = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0))
    y = (torch.cdist(7 * torch.rand(SIZE, 2), grid) < 2.5 + torch.rand(SIZE, 1)).view(-1, 8, 8)
    return y[:, None] + 0.6 * torch.randn(SIZE, 1, 8, 8), y.long()


@fixed
def tones():
    y = torch.randint(6, (SIZE,))
    angle = (y[:, None] + 1) * 0.35 * torch.arange(24) + 6.3 * torch.rand(SIZE, 1)
    return (angle.sin() + 0.7 * torch.randn(SIZE, 24))[:, None], y


@fixed
def waves():
    angle = (0.3 + torch.rand(SIZE, 1)) * torch.arange(14) + 6.3 * torch.rand(SIZE, 1)
    series = angle.sin() + 0.15 * torch.randn(SIZE, 14)
    return series[:, :12, None], series[:, 12:]


@fixed
def graphs():
    """Has three communities in twelve nodes. A node's row is six features, then its edges."""
    y = torch.randint(3, (SIZE, 12))
    odds = torch.where(y[:, None] == y[..., None], 0.7, 0.04)
    edges = (odds.bernoulli().triu(1) + torch.ones(11).diag(1)).clamp(max=1)
    return torch.cat([F.one_hot(y, 6) + 0.7 * torch.randn(SIZE, 12, 6), edges + edges.mT], 2), y


@fixed
def views():
    z = torch.randn(SIZE, 6)
    x = torch.stack([(z @ torch.randn(6, 16) / 2).tanh() for _ in range(2)], 1)
    return x + 0.3 * torch.randn_like(x), (z[:, 0] > 0).long()
