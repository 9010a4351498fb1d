"""Small models, and their derivatives written out densely in float64."""

import copy

import lightning.pytorch as pl
import torch
from kit import make_trainer
from torch import nn
from torch.func import functional_call, grad, jacrev
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

from geomrecipes.transformer import Size, language_model


class Still(pl.LightningModule):
    """Is measured at step 0, and never trains."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def on_train_start(self):
        self.trainer.should_stop = True

    def training_step(self, batch, _):
        assert not self.trainer.training, "it should have stopped"
        return cross_entropy(self(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class Readings(dict):
    """Values by metric, with ``notes`` and ``curves`` beside them."""


def measure(net, callback, **options):
    callback.strict = True
    module = net if isinstance(net, Still) else Still(net)
    make_trainer([callback], **options).fit(module, [0])
    history, found = callback.history, Readings()
    found.notes, found.curves = {}, {}
    for key in history.keys():  # noqa: SIM118
        metric = key.partition("/")[0]
        found[metric] = (history.last(key) or (0, None))[1]
        found.notes[metric] = history.notes(key).get(0)
    for key in history.curve_keys():
        found.curves[key.partition("/")[0]] = history.curves(key)[-1].columns
    return found


def mlp(middle=None):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 10), middle or nn.Tanh(), nn.Linear(10, 4))
    return net, (2 * torch.randn(21, 6), torch.randint(4, (21,)))


def cnn():
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(12, 4)),
    )
    x = 2 * torch.randn(21, 2, 6, 6) + 1
    net(x)  # moves the running statistics
    return net, (x, torch.randint(4, (21,)))


def transformer():
    """Tied weights, fused attention, and a different number of targets in each example."""
    torch.manual_seed(0)
    net = language_model(Size(1, 6, 2, 1), vocabulary=7, context=5)
    for parameter in net.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    tokens, targets = torch.randint(7, (2, 11, 5))
    targets[torch.arange(5) >= torch.arange(11)[:, None] % 4] = -100
    return net, (tokens, targets)


def mean_cross_entropy(logits, targets):
    return cross_entropy(logits.flatten(0, -2), targets.flatten())


class Dense:
    """``net`` in eval mode and float64, as a function of the named parameters."""

    def __init__(self, net, batch, prefix="", loss=mean_cross_entropy):
        self.net, self.loss = copy.deepcopy(net).double().eval(), loss
        self.x, self.y = (t.double() if t.is_floating_point() else t for t in batch)
        self.named = {n: p for n, p in self.net.named_parameters() if n.startswith(prefix)}
        self.weights = torch.cat([p.detach().flatten() for p in self.named.values()])

    def output(self, weights, rows=slice(None)):
        parts = weights.split([p.numel() for p in self.named.values()])
        values = {n: v.view_as(p) for (n, p), v in zip(self.named.items(), parts, strict=True)}
        with sdpa_kernel(SDPBackend.MATH):
            return functional_call(self.net, values, self.x[rows])

    def gradient(self, weights, rows=slice(None)):
        return grad(lambda w: self.loss(self.output(w, rows), self.y[rows]))(weights)

    def eigenvalues(self, rows=slice(None)):
        return torch.linalg.eigvalsh(jacrev(self.gradient)(self.weights, rows).detach()).flip(0)

    def gauss_newton_eigenvalues(self):
        output = self.output(self.weights).detach()
        jacobian = jacrev(self.output)(self.weights).detach().flatten(0, -2)
        inner = jacrev(grad(lambda o: self.loss(o.view_as(output), self.y)))(output.flatten())
        return torch.linalg.eigvalsh(jacobian.T @ inner @ jacobian).flip(0)


def top(found, k=5):
    return [found["hessian_top"], *(found[f"hessian_top_{rank}"] for rank in range(2, k + 1))]
