"""A small plain loop, with room for a fault."""

import torch
from kit import blobs, small_mlp
from torch.nn.functional import cross_entropy

import geomcallbacks as g

X, Y = blobs(512)[:]
HELD_OUT = g.HeldOut(blobs(128, 1))


def seeded(make=small_mlp):
    torch.manual_seed(0)
    return make()


def adam(parameters, rate=0.01):
    return torch.optim.Adam(parameters, rate)


def train(net, optimizer=None, callbacks=None, steps=60, loss_of=None, before_step=None, **options):
    """Returns the history. ``loss_of(step, x, y)`` and ``before_step(step)`` count from 1."""
    optimizer, random = optimizer or adam(net.parameters()), torch.Generator().manual_seed(0)
    callbacks = g.geometry_suite(HELD_OUT, strict=True) if callbacks is None else callbacks
    with g.Monitor(net, callbacks, total_steps=steps, **options) as monitor:
        for step in range(1, steps + 1):
            rows = torch.randint(len(X), (32,), generator=random)
            x, y = X[rows].to(next(net.parameters()).dtype), Y[rows]
            loss = loss_of(step, x, y) if loss_of else cross_entropy(net(x), y)
            net.zero_grad()
            loss.backward()
            if before_step:
                before_step(step)
            optimizer.step()
            monitor.step({"loss": loss})
            if monitor.should_stop:
                break
    return monitor.history


def watched(**options):
    return [g.TrainingHealth(strict=True, **options)]


def problems(history):
    usual = ("collapse", "recovery", "relapse", "compression", "precursor", "acquired", "stall")
    return [event for event in history.events if not event.kind.startswith(usual)]


def found(history):
    return [(event.kind, event.layer) for event in problems(history)]
