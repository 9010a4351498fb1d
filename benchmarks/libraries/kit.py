"""What every set-up gives, and the hand calculations that it is judged by."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn

SETUPS = {}
STEPS = 30


@dataclass
class Case:
    """A model with its data.

    Attributes:
        fit: Trains it, with these callbacks.
        layer: One that a researcher would choose, as a path. ``.input`` is what it receives.
        call: Runs the model on one of the held-out ``batches``.
        pool: Makes rows of the layer's tensor and the batch.
        loss: The library's own, on the same batches.
        noise: By what share that varies, if the step draws random numbers.
    """

    model: nn.Module
    fit: Callable
    batches: Callable
    layer: str
    call: Callable
    pool: Callable
    loss: Callable | None
    noise: float = 0.0


def setup(name):
    return lambda make: SETUPS.setdefault(name, make)


def seed():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def weights_of(model):
    return {name: each.numpy().tobytes() for name, each in model.state_dict().items()}


def flat(states, batch):
    return states.flatten(0, -2)


def mean_of_pixels(states, batch):
    return states.flatten(2).mean(2)


def pixels(states, batch):
    return states.movedim(1, -1).flatten(0, -2)


def mean_of_tokens(states, batch):
    return states.mean(1)


def first_token(states, batch):
    return states[:, 0]


@torch.no_grad()
def hand_rankme(case):
    path, seen, rows = case.layer.removesuffix(".input"), [], []

    def keep(module, inputs, output):
        found = inputs if path != case.layer else output
        while not isinstance(found, torch.Tensor):
            found = found[0]
        seen.append(found.as_subclass(torch.Tensor).clone())

    with case.model.eval().get_submodule(path).register_forward_hook(keep):
        for batch in case.batches():
            case.call(batch)
            rows.append(case.pool(seen[0], batch))
            seen.clear()
    values = torch.linalg.svdvals(torch.cat(rows).double())
    shares = values[values > 0] / values.sum()
    return float((-shares * shares.log()).sum().exp())


def trainer(callbacks=(), package=pl, steps=STEPS):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    return package.Trainer(
        callbacks=list(callbacks),
        max_steps=steps,
        accelerator="cpu",
        enable_model_summary=False,
        **quiet,
    )


def lightning_case(model, train, val, layer, call, pool, package=pl, steps=STEPS, **options):
    """Its loss is the ``val_loss`` that Lightning logs, unless another is given."""

    def fit(callbacks):
        trainer(callbacks, package, steps).fit(model, train, val)

    def validate():
        return trainer(package=package).validate(model, val, verbose=False)[0]["val_loss"]

    options = {"batches": lambda: val, "loss": validate} | options
    return Case(model, fit, layer=layer, call=call, pool=pool, **options)


@torch.no_grad()
def mean_loss(model, loss, batches):
    """For batches of one size."""
    model.eval()
    return float(np.mean([float(loss(batch)) for batch in batches]))


def shapes(count, side=32):
    """Returns images with one bright square, its corners, and which of three channels it is in."""
    images, classes = 0.3 * torch.randn(count, 3, side, side), torch.randint(3, (count,))
    starts = torch.randint(side // 2, (count, 2))
    boxes = torch.cat([starts, starts + side // 2], 1)
    for image, channel, (left, top, right, bottom) in zip(images, classes, boxes, strict=True):
        image[channel, top:bottom, left:right] += 1.5
    return images, boxes, classes


def masks_of(boxes, classes, side=32):
    """Returns 0 for the background, and otherwise the class plus one."""
    masks = torch.zeros(len(boxes), side, side, dtype=torch.long)
    for mask, kind, (left, top, right, bottom) in zip(masks, classes, boxes, strict=True):
        mask[top:bottom, left:right] = kind + 1
    return masks
