"""Made-up learning curves from a broad prior, in the corpus's format.

The zoo's models are small. These add shapes of larger runs that it rarely shows: slow power laws
with little noise, gains that wait for the learning rate to fall, and scores that leave chance late.
"""

from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.signal import lfilter
from scipy.special import expit

from .zoo.settings import DECAYS, SPACINGS, learning_rates, measured_steps
from .zoo.tasks import Array, log_uniform, pick

FAMILY = "synthetic"


def synthetic_run(seed: int) -> dict[str, Any]:
    rng = np.random.default_rng([seed, *FAMILY.encode()])
    horizon = int(log_uniform(rng, 300, 200_000))
    rates = learning_rates(horizon, pick(rng, *DECAYS), pick(rng, 0, 0, 0.01, 0.05))
    steps = measured_steps(horizon, pick(rng, *SPACINGS), pick(rng, 10, 15, 25, 40, 70, 100, 200))
    # Training's own clock runs slower as the rate falls.
    clock = np.cumsum(np.append(0, rates[:-1]) ** rng.uniform(0.3, 1))
    time, rate = clock[steps] / clock[-1], rates[steps]
    skill, harm, memory = pick(rng, *[_ordinary] * 6, _grokking)(rng, time, rate)
    chance = pick(rng, 0.0, 0.001, 0.01, 0.05, 0.1, 0.1, 0.25, 0.33, 0.5)
    accuracy = _accuracy(rng, skill * (1 - rng.uniform(0, 0.1) * np.tanh(harm)), chance, rate)
    trained = _accuracy(rng, skill + memory * (1 - skill), chance, rate)
    wobble = _noise(rng, len(steps)) * log_uniform(rng, 3e-4, 0.04) * (0.2 + rate**0.5)
    loss = (_loss(rng, time, skill) + harm) * np.exp(wobble)
    named = {"heldout_accuracy": accuracy, "heldout_loss": loss, "train_accuracy": trained}
    series = {name: values.tolist() for name, values in named.items()}
    return {
        "run": f"{FAMILY}-{seed}",
        "settings": {"family": FAMILY},
        "horizon": horizon,
        "steps": steps,
        "learning_rate": rate.tolist(),
        "groups": {"val": {"chance": chance, "unlearnable": False, "series": series}},
    }


def _rise(rng: Generator, time: Array, middle: float, steepness: float) -> Array:
    """Draws a rise from 0 to 1, with a tail that is a power law of its own exponent."""
    tail = log_uniform(rng, 0.15, 3) if rng.random() < 0.7 else steepness
    return 1 - (1 + (time / middle) ** steepness) ** (-tail / steepness)


def _skill(rng: Generator, time: Array, rate: Array) -> Array:
    """Draws a skill curve, from 0 at chance to 1 at a perfect score."""
    ceiling = pick(rng, 1, 1, rng.uniform(0.85, 1), rng.uniform(0.5, 1), rng.uniform(0, 1))
    gradual = _rise(rng, time, log_uniform(rng, 1e-3, 1), rng.uniform(0.8, 2.5))
    sudden = _rise(rng, time, log_uniform(rng, 0.01, 8), log_uniform(rng, 2, 14))
    share = pick(rng, 0, 0, 0, 0, rng.random(), rng.random(), 1, 1)
    skill = ceiling * ((1 - share) * gradual + share * sudden)
    # A high rate holds the score down, and lets go as it falls.
    heat = pick(rng, 0, log_uniform(rng, 0.05, 1.3)) * rate ** rng.uniform(0.4, 1)
    skill = skill / (skill + (1 - skill) * np.exp(heat) + 1e-12)
    diverged = time > (rng.random() ** 2 if rng.random() < 0.03 else 2)
    return np.where(diverged, 0, skill)


def _ordinary(rng: Generator, time: Array, rate: Array) -> tuple[Array, Array, Array]:
    """Draws the skill, what overfitting adds to the loss, and the memorised share of the rest."""
    skill = _skill(rng, time, rate)
    if rng.random() < 0.65:
        return skill, 0 * time, 0 * time
    onset = log_uniform(rng, 0.03, 0.7)
    since = np.logaddexp(0, 3 * np.log(time / onset + 1e-9)) / 3
    return skill, log_uniform(rng, 0.01, 0.4) * since, np.tanh(rng.uniform(0.3, 2) * since)


def _grokking(rng: Generator, time: Array, rate: Array) -> tuple[Array, Array, Array]:
    """Draws a task that is memorised early and understood late, if at all.

    The loss turns before the accuracy does.
    """
    memorised = log_uniform(rng, 0.002, 0.1)
    understood = max(2 * memorised, log_uniform(rng, 0.03, 3))
    memory = expit(4 * np.log(time / memorised + 1e-9))
    late = np.log(time / understood + 1e-9)
    creep = pick(rng, 0, rng.uniform(0, 0.3)) * memory * expit(2 * late + 2)
    skill = creep + (1 - creep) * expit(log_uniform(rng, 3, 15) * late)
    relief = expit(-rng.uniform(1.5, 5) * (late + 0.4)) * (1 - skill)
    return skill, log_uniform(rng, 0.2, 3) * memory * relief, memory


def _accuracy(rng: Generator, skill: Array, chance: float, rate: Array) -> Array:
    examples = log_uniform(rng, 200, 50_000)
    expected = (chance + (1 - chance) * skill).clip(1e-5, 1 - 1e-5)
    setbacks = np.abs(_noise(rng, len(skill))) * log_uniform(rng, 0.003, 0.3) * rate**0.5
    expected = expit(np.log(expected / (1 - expected)) - setbacks * np.minimum(1, 5 * skill))
    sampling = _noise(rng, len(skill)) * np.sqrt(expected * (1 - expected) / examples)
    return (expected + sampling).clip(0, 1)


def _loss(rng: Generator, time: Array, skill: Array) -> Array:
    """Draws a loss from about 1, of which a part falls early even if the task is never learned."""
    early = pick(rng, 0, rng.uniform(0, 0.2), rng.uniform(0, 0.7))
    prior = early * _rise(rng, time, log_uniform(rng, 3e-4, 0.05), 1.5)
    floor = pick(rng, 0.003, rng.uniform(0, 0.3), rng.uniform(0, 0.6))
    gained = skill ** log_uniform(rng, 0.4, 1.3)
    return (1 - prior) * (floor + (1 - floor) * (1 - gained))


def _noise(rng: Generator, count: int) -> Array:
    memory = pick(rng, 0, 0, 0.3, 0.7)
    shocks = rng.standard_t(pick(rng, 3, 6, 30), count)
    return lfilter([(1 - memory**2) ** 0.5], [1, -memory], shocks)
