"""Classes of vectors and of time series. Most level off, at a height set by their noise."""

import numpy as np
from numpy.random import Generator

from ..tasks import EXAMPLES as N
from ..tasks import Array, Task, at, family, log_uniform, pick, shuffles, table

MLP = "mlp residual"
WIDTHS = (16, 64, 128, 256)
SERIES = "conv conv gru transformer"


def mislabelled(rng: Generator, labels: Array) -> Array:
    wrong = rng.random(len(labels)) < pick(rng, 0, 0, 0.05, 0.2, 0.4)
    return np.where(wrong, rng.permutation(labels), labels)


@family(MLP, (100, 5000), WIDTHS)
def long_tail(rng: Generator) -> list[Task]:
    """Asks for one of many classes of very unequal size, each a few clusters."""
    classes, size, clusters = pick(rng, 10, 50, 200), pick(rng, 16, 48), pick(rng, 1, 3, 10)
    share = 1 / np.arange(1, classes + 1) ** rng.uniform(0, 1.2)
    labels = rng.choice(classes, N, p=share / share.sum())
    centres = rng.normal(size=(classes, clusters, size)) * rng.uniform(1.5, 5) / size**0.5
    points = centres[labels, rng.integers(clusters, size=N)] + rng.normal(size=(N, size))
    return [Task(f"classes{classes}", points, labels)]


@family(MLP, (300, 10_000), WIDTHS)
def spirals(rng: Generator) -> list[Task]:
    arms, turns = pick(rng, 2, 3, 6), log_uniform(rng, 0.7, 6)
    labels, radius = rng.integers(arms, size=N), rng.random(N) ** 0.5
    angle = 2 * np.pi * (turns * radius + (labels + rng.normal(0, rng.uniform(0, 0.4), N)) / arms)
    return [Task(f"arms{arms}", 2 * (radius * [np.cos(angle), np.sin(angle)]).T, labels)]


@family(MLP, (500, 14_000), WIDTHS)
def checkerboard(rng: Generator) -> list[Task]:
    axes, cells = pick(rng, (2, 4), (2, 8), (2, 12), (3, 3), (3, 5), (4, 2), (5, 2))
    points = rng.random((N, axes + pick(rng, 0, 0, 6)))
    labels = (points[:, :axes] * cells).astype(int).sum(1) % pick(rng, 2, 3)
    return [Task(f"{axes}x{cells}", 4 * points - 2, mislabelled(rng, labels))]


@family(MLP, (200, 8000), WIDTHS)
def decision_tree(rng: Generator) -> list[Task]:
    size, depth = pick(rng, 8, 24, 60), pick(rng, 3, 5, 7, 9)
    points, node = rng.normal(size=(N, size)), np.ones(N, int)
    feature, cut = rng.integers(size, size=2**depth), rng.normal(0, 0.5, 2**depth)
    for _ in range(depth):
        node = 2 * node + (at(points, feature[node]) > cut[node])
    labels = rng.integers(pick(rng, 2, 5, 20), size=2 ** (depth + 1))[node]
    return [Task(f"depth{depth}", points, mislabelled(rng, labels))]


@family(MLP, (200, 10_000), WIDTHS)
def teacher_network(rng: Generator) -> list[Task]:
    points = state = rng.normal(size=(N, pick(rng, 6, 20, 50)))
    depth, gain = pick(rng, 1, 2, 3), rng.uniform(0.7, 2.2)
    for _ in range(depth):
        state = np.sin(gain * state @ rng.normal(size=(state.shape[1], 24)) / state.shape[1] ** 0.5)
    labels = (state @ rng.normal(size=(24, pick(rng, 3, 10, 100)))).argmax(1)
    return [Task(f"depth{depth}", points, labels)]


@family(MLP, (300, 10_000), WIDTHS)
def boolean_formula(rng: Generator) -> list[Task]:
    """Asks whether any of several conjunctions holds, as it does about half the time."""
    size, literals = pick(rng, 16, 32, 64), pick(rng, 3, 4, 5, 6)
    signs, holds = rng.choice([-1.0, 1.0], (N, size)), np.zeros(N, bool)
    for _ in range(int(0.7 * 2**literals)):
        chosen = signs[:, rng.choice(size, literals, replace=False)]
        holds |= (chosen == rng.choice([-1, 1], literals)).all(1)
    return [Task(f"literals{literals}", signs, holds.astype(int))]


@family("mlp transformer", (600, 14_000))
def poker(rng: Generator) -> list[Task]:
    """Asks how many pairs of equal rank a hand holds."""
    ranks, cards = pick(rng, 6, 13, 20), pick(rng, 5, 7, 9)
    hand = shuffles(rng, 4 * ranks)[:, :cards]
    pairs = ((hand[:, :, None] // 4 == hand[:, None] // 4).sum((1, 2)) - cards) // 2
    return [Task(f"cards{cards}", hand, pairs.clip(max=6))]


@family(MLP, (50, 2000), WIDTHS)
def small_tables(rng: Generator) -> list[Task]:
    """Draws tasks from real measurements, with columns of noise beside them."""
    from sklearn.datasets import load_breast_cancer, load_wine

    rows, labels = pick(rng, load_breast_cancer, load_wine)(return_X_y=True)
    noise = rng.normal(size=(len(rows), pick(rng, 0, 50, 400)))
    rows = np.hstack([(rows - rows.mean(0)) / rows.std(0), noise])
    return [table(rng, "rows", rows, mislabelled(rng, labels), rng.uniform(0.15, 0.5))]


@family(MLP, (500, 12_000), WIDTHS)
def shortcut(rng: Generator) -> list[Task]:
    """Draws an easy feature that is right only some of the time, and a hard one that always is."""
    points = rng.normal(size=(N, pick(rng, 10, 30, 80)))
    hard = pick(rng, 2, 3)
    labels = (points[:, :hard].prod(1) > 0) + 2 * (points[:, hard : 2 * hard].prod(1) > 0)
    hint = np.where(rng.random(N) < rng.uniform(0.2, 0.8), labels, rng.permutation(labels))
    return [Task(f"degree{hard}", np.hstack([points, 2 * np.eye(4)[hint]]), labels)]


@family(SERIES, (200, 6000), (16, 32, 64))
def tones(rng: Generator) -> list[Task]:
    pitches, length = pick(rng, 5, 16, 40), pick(rng, 24, 40)
    labels = rng.integers(pitches, size=N)
    phase = (0.3 + 2.4 * labels[:, None] / pitches) * np.arange(length) + 7 * rng.random((N, 1))
    sound = np.sin(phase) + rng.normal(0, log_uniform(rng, 0.2, 2), (N, length))
    return [Task(f"pitches{pitches}", sound[:, :, None], labels)]


@family(SERIES, (200, 6000), (16, 32, 64))
def dynamics(rng: Generator) -> list[Task]:
    """Asks which of several noisy linear systems made a recording."""
    systems, channels = pick(rng, 3, 8, 30), pick(rng, 2, 4)
    turns = np.linalg.qr(rng.normal(size=(systems, channels, channels)))[0]
    labels, state = rng.integers(systems, size=N), rng.normal(size=(N, channels))
    turn, states = rng.uniform(0.25, 0.9) * turns[labels], []
    for _ in range(pick(rng, 12, 28)):
        state = np.einsum("nij,nj->ni", turn, state) + rng.normal(size=state.shape)
        states.append(state)
    return [Task(f"systems{systems}", np.stack(states, 1), labels)]


@family("transformer", (1000, 14_000))
def few_shot(rng: Generator) -> list[Task]:
    """Asks for the label of the shown example that a query is a noisy copy of."""
    ways, size = pick(rng, 3, 5, 8), pick(rng, 4, 12)
    shown, labels = rng.normal(size=(N, ways, size)), shuffles(rng, ways)
    asked = rng.integers(ways, size=N)
    query = at(shown, asked) + rng.normal(0, rng.uniform(0.1, 1), (N, size))
    marks = np.eye(ways + 1)[np.column_stack([labels, np.full(N, ways)])]
    inputs = np.dstack([np.hstack([shown, query[:, None]]), marks])
    return [Task(f"ways{ways}", inputs, at(labels, asked))]
