"""Classes of small pictures: drawn ones, scikit-learn's digits, and patches of its photographs."""

import numpy as np
from numpy.random import Generator

from ..tasks import Array, Task, family, log_uniform, pick, table
from .vectors import mislabelled

N = 16_000
MODELS = "cnn cnn cnn mlp"
WIDTHS = (16, 32, 32, 64)
SIDE = 16


def digits() -> tuple[Array, Array]:
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return pixels.reshape(-1, 8, 8) / 8, labels


def patches(rng: Generator, side: int, count: int = N) -> tuple[Array, Array]:
    """Draws squares of two photographs laid side by side, and their corners as shares of both."""
    from sklearn.datasets import load_sample_images

    stride = pick(rng, 1, 2, 3)
    scene = np.hstack(load_sample_images().images)[::stride, ::stride].astype(np.float32) / 64 - 2
    squares = np.lib.stride_tricks.sliding_window_view(scene, (side, side), (0, 1))
    corners = rng.random((count, 2))
    rows, columns = (corners * squares.shape[:2]).astype(int).T
    return squares[rows, columns], corners


def turned(rng: Generator, pictures: Array) -> tuple[Array, Array]:
    quarters = rng.integers(4, size=len(pictures))
    return np.stack(
        [np.rot90(p, k, (1, 2)) for p, k in zip(pictures, quarters, strict=True)]
    ), quarters


def _stamp(rng: Generator, canvas: Array, stamps: Array) -> None:
    """Adds each stamp to its canvas, at a random place."""
    top, left = rng.integers(SIDE - stamps.shape[1] + 1, size=(2, len(canvas), 1, 1))
    rows, columns = np.indices(stamps.shape[1:])
    canvas[np.arange(len(canvas))[:, None, None], top + rows, left + columns] += stamps


def _noisy(rng: Generator, canvas: Array, most: float) -> Array:
    return (canvas + rng.normal(0, log_uniform(rng, most / 10, most), canvas.shape))[:, None]


@family("cnn mlp mlp", (100, 6000), WIDTHS)
def noisy_digits(rng: Generator) -> list[Task]:
    pictures, labels = digits()
    return [
        table(
            rng,
            "digits",
            _noisy(rng, pictures, 2),
            mislabelled(rng, labels),
            rng.uniform(0.05, 0.7),
        )
    ]


@family("mlp", (3000, 30_000), (128, 256), groks=True)
def overscaled_digits(rng: Generator) -> list[Task]:
    """Draws few digits with very large inputs, so that the network first memorises them."""
    pictures, labels = digits()
    rows = pictures.reshape(len(labels), -1) - 0.6
    rows = np.hstack([rows, rng.normal(size=(len(rows), pick(rng, 100, 400)))])
    return [table(rng, "digits", log_uniform(rng, 3, 60) * rows, labels, rng.uniform(0.1, 0.5))]


@family(MODELS, (400, 8000), WIDTHS)
def cluttered_digits(rng: Generator) -> list[Task]:
    pictures, labels = digits()
    chosen, canvas = rng.integers(len(labels), size=N), np.zeros((N, SIDE, SIDE))
    _stamp(rng, canvas, pictures[chosen])
    for _ in range(pick(rng, 0, 3, 8)):
        _stamp(rng, canvas, pictures[rng.integers(len(labels), size=N), 2:6, 2:6])
    return [Task("digits", _noisy(rng, canvas, 1), labels[chosen])]


@family(MODELS, (400, 10_000), WIDTHS)
def photo_regions(rng: Generator) -> list[Task]:
    """Asks which cell of a grid a patch comes from."""
    pictures, corners = patches(rng, 12)
    rows = pick(rng, 2, 4, 7, 12)
    cells = (corners * [rows, 2 * rows]).astype(int) @ [2 * rows, 1]
    return [Task(f"cells{2 * rows * rows}", pictures, cells)]


@family(MODELS, (400, 10_000), WIDTHS)
def photo_rotation(rng: Generator) -> list[Task]:
    return [Task("quarters", *turned(rng, patches(rng, pick(rng, 8, 14))[0]))]


@family(MODELS, (400, 8000), WIDTHS)
def glyphs(rng: Generator) -> list[Task]:
    """Asks which of many random glyphs was damaged and put somewhere."""
    classes, side = pick(rng, 20, 100, 400), pick(rng, 4, 6, 9)
    labels, canvas = rng.integers(classes, size=N), np.zeros((N, SIDE, SIDE))
    stamps = rng.choice([-1.0, 1.0], (classes, side, side))[labels]
    _stamp(rng, canvas, stamps * (rng.random(stamps.shape) > rng.uniform(0, 0.4)))
    return [Task(f"classes{classes}", _noisy(rng, canvas, 1.2), labels)]


@family(MODELS, (200, 6000), WIDTHS)
def counting_dots(rng: Generator) -> list[Task]:
    most = pick(rng, 4, 9, 20)
    counts, canvas = rng.integers(most + 1, size=N), np.zeros((N, SIDE, SIDE))
    for dot in range(most):
        brightness = (dot < counts) * rng.uniform(1, 2, N)
        _stamp(rng, canvas, np.ones((N, 2, 2)) * brightness[:, None, None])
    return [Task(f"most{most}", _noisy(rng, canvas, 0.8), counts)]


@family(MODELS, (200, 5000), WIDTHS)
def gratings(rng: Generator) -> list[Task]:
    """Asks for the direction of stripes of any width and phase."""
    directions = pick(rng, 4, 12, 36)
    labels, (rows, columns) = rng.integers(directions, size=N), np.indices((SIDE, SIDE))
    angle = np.pi * labels[:, None, None] / directions
    across = rows * np.cos(angle) + columns * np.sin(angle)
    stripes = np.sin(across * rng.uniform(0.3, 2, (N, 1, 1)) + rng.uniform(0, 7, (N, 1, 1)))
    return [Task(f"directions{directions}", _noisy(rng, stripes, 5), labels)]
