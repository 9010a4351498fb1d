"""Real-valued targets, scored by R² and squared error."""

import numpy as np
from numpy.random import Generator

from ..tasks import EXAMPLES as N
from ..tasks import Task, family, log_uniform, pick, table
from .images import patches

MLP = "mlp residual"
WIDTHS = (16, 64, 128, 256)


@family(MLP, (200, 8000), WIDTHS)
def smooth_function(rng: Generator) -> list[Task]:
    """Asks for a sum of random waves, with noise."""
    size = pick(rng, 2, 5, 12)
    points = rng.normal(size=(N, size))
    waves = rng.normal(0, log_uniform(rng, 0.7, 5) / size**0.5, (size, 30))
    values = np.cos(points @ waves + rng.uniform(0, 7, 30)) @ rng.normal(size=(30, 1))
    noise = rng.normal(0, pick(rng, 0, 0.1, 0.5, 1) * values.std(), values.shape)
    return [Task(f"inputs{size}", points, values + noise)]


@family(MLP, (300, 10_000), WIDTHS)
def robot_arm(rng: Generator) -> list[Task]:
    """Asks for the position of the hand, from the angles of the joints."""
    joints = pick(rng, 2, 4, 8)
    angles = rng.uniform(-1, 1, (N, joints))
    hand = np.exp(1j * rng.uniform(1, 3.2) * angles.cumsum(1)).sum(1)
    return [Task(f"joints{joints}", 2 * angles, np.column_stack([hand.real, hand.imag]))]


@family(MLP, (400, 12_000), WIDTHS)
def chaos(rng: Generator) -> list[Task]:
    """Asks where the Lorenz system will be some time later."""
    start = state = rng.normal([0, 0, 24], 8, (N, 3))
    ahead = pick(rng, 20, 50, 100, 180)
    for _ in range(ahead):
        x, y, z = state.T
        state = state + 0.008 * np.column_stack([10 * (y - x), x * (28 - z) - y, x * y - 8 * z / 3])
    return [Task(f"ahead{ahead}", (start - start.mean(0)) / 8, state)]


@family(MLP, (400, 12_000), WIDTHS)
def photo_field(rng: Generator) -> list[Task]:
    """Asks for a photograph's colour, from the coordinates."""
    pixels, places = patches(rng, 1, N)
    angles = places @ rng.normal(0, log_uniform(rng, 3, 80), (2, 24))
    return [Task("colour", np.hstack([np.sin(angles), np.cos(angles)]), pixels.reshape(N, 3))]


@family(MLP, (200, 6000), WIDTHS)
def denoising(rng: Generator) -> list[Task]:
    """Asks for the noise that was added to a patch, as a diffusion model predicts it."""
    clean = patches(rng, pick(rng, 3, 5), N)[0].reshape(N, -1)
    noise, level = rng.normal(size=clean.shape), rng.uniform(0.02, rng.uniform(0.2, 1), (N, 1))
    return [Task("noise", np.hstack([(1 - level**2) ** 0.5 * clean + level * noise, level]), noise)]


@family("transformer", (1500, 16_000))
def incontext_regression(rng: Generator) -> list[Task]:
    size, shots = pick(rng, 1, 2, 4), pick(rng, 8, 16)
    points = rng.normal(size=(N, shots, size))
    values = points @ rng.normal(size=(N, size, 1)) + rng.normal(
        0, pick(rng, 0, 0.5), (N, shots, 1)
    )
    shown = values * (np.arange(shots) < shots - 1)[:, None]
    return [Task(f"inputs{size}", np.dstack([points, shown]), values[:, -1])]


@family("gru gru conv transformer", (400, 8000), (16, 32, 64))
def marked_product(rng: Generator) -> list[Task]:
    """Asks for the product of the two numbers that are marked in a long list."""
    length = pick(rng, 10, 24, 48)
    numbers = rng.normal(pick(rng, 0, 1), 1, (N, length))
    marked = rng.random((N, length)).argsort(1) < 2
    product = np.where(marked, numbers, 1).prod(1, keepdims=True)
    return [Task(f"length{length}", np.dstack([numbers, marked]), product)]


@family("mlp transformer", (1000, 20_000), (64, 128), groks=True)
def matrix_completion(rng: Generator) -> list[Task]:
    side, rank = pick(rng, 50, 100), pick(rng, 2, 4, 8)
    entries = rng.normal(size=(side, rank)) @ rng.normal(size=(rank, side))
    places = np.indices((side, side)).reshape(2, -1).T + np.array([0, side])
    return [table(rng, f"rank{rank}", places, entries.reshape(-1, 1), rng.uniform(0.1, 0.6))]


@family(MLP, (500, 14_000), WIDTHS)
def linear_algebra(rng: Generator) -> list[Task]:
    side = pick(rng, 2, 3, 4, 5)
    matrices = rng.normal(size=(N, side, side))
    answers = {
        "determinant": np.linalg.det(matrices)[:, None],
        "singular_values": np.linalg.svd(matrices, compute_uv=False),
        "square": (matrices @ matrices).reshape(N, -1),
    }
    name = pick(rng, *answers)
    return [Task(name, matrices.reshape(N, -1), answers[name])]
