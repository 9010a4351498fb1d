"""Unmodified models and tasks, each with an independent account of its numbers.

Examples in a batch, positions, features and classes all number 8, so no shape tells them apart.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils.data import default_collate

N, SIZE = 24, 8
CASES = {}


@dataclass
class Case:
    """
    Attributes:
        layer: Empty for the one that RankMe chooses by itself.
        step: Gives the loss, the predictions and the targets, the last two where they count.
        rows: From the output of ``layer`` on all examples, what RankMe should be of.
    """

    net: nn.Module
    examples: list
    step: Callable
    layer: str
    rows: Callable = lambda z, batch: z
    collate: Callable = default_collate
    hint: dict = field(default_factory=dict)


class Steps(pl.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.net, self.step = case.net, case.step

    def training_step(self, batch, _):
        return self.step(self.net, batch)[0]

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.01)


def case(make):
    CASES[make.__name__] = make
    return make


def examples(*columns, **named):
    if named:
        return [dict(zip(named, row, strict=True)) for row in zip(*named.values(), strict=True)]
    return list(zip(*columns, strict=True))


def classes(*shape):
    return torch.randint(SIZE, (N, *shape))


def padded_tokens():
    real = torch.arange(SIZE) < torch.randint(3, SIZE + 1, (N, 1))
    real[::SIZE] = True
    return torch.randint(2, SIZE, (N, SIZE)) * real, real


def masked_mean(z, real):
    return (z * real[..., None]).sum(1) / real.sum(1, keepdim=True)


def last_real(z, real):
    return z[torch.arange(len(z)), real.sum(1) - 1]


def pixels(z, _):
    return z.movedim(1, -1).flatten(0, -2)


def first_token(z, _):
    return z[:, 0]


def classify(logits, targets, ignored=-100, **options):
    logits, targets = logits.flatten(0, -2), targets.flatten()
    loss = F.cross_entropy(logits, targets, ignore_index=ignored, **options)
    return loss, logits.argmax(-1)[targets != ignored], targets[targets != ignored]


def plain(net, batch):
    return classify(net(*batch[:-1]), batch[-1])


def stack(outputs=SIZE, *ending):
    return nn.Sequential(nn.Linear(SIZE, SIZE), nn.Tanh(), nn.Linear(SIZE, outputs), *ending)


def tabular(step, targets, net=None, **options):
    return Case(net or stack(), examples(torch.randn(N, SIZE), targets), step, "1", **options)


class Net(nn.Module):
    """Layers by name, and a function of them."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


class PairNet(Net):
    def forward(self, x, other):
        return self.run(self, x, other)


@case
def binary_logits():
    def step(net, batch):
        z = net(batch[0])[:, 0]
        return F.binary_cross_entropy_with_logits(z, batch[1]), z > 0, batch[1]

    return tabular(step, (classes() > 5).float(), stack(1))


@case
def multi_label_with_weights():
    def step(net, batch):
        z, weight = net(batch[0]), torch.arange(1.0, SIZE + 1)
        loss = F.binary_cross_entropy_with_logits(z, batch[1].float(), pos_weight=weight)
        return loss, z > 0, batch[1]

    return tabular(step, (classes(SIZE) > 6).long())


@case
def multi_label_probabilities():
    def step(net, batch):
        return nn.BCELoss()(p := net(batch[0]), batch[1]), p > 0.5, batch[1]

    return tabular(step, (classes(SIZE) > 5).float(), stack(SIZE, nn.Sigmoid()))


@case
def one_hot_as_labels():
    def step(net, batch):
        return F.binary_cross_entropy_with_logits(z := net(batch[0]), batch[1]), z > 0, batch[1]

    return tabular(step, torch.eye(SIZE)[classes()])


@case
def soft_labels():
    def step(net, batch):
        return F.cross_entropy(z := net(batch[0]), batch[1]), z.argmax(1), batch[1].argmax(1)

    return tabular(step, torch.randn(N, SIZE).softmax(1))


@case
def softmax_output():
    def step(net, batch):
        return F.nll_loss((p := net(batch[0])).log(), batch[1]), p.argmax(1), batch[1]

    return tabular(step, classes(), stack(SIZE, nn.Softmax(1)))


@case
def weighted_and_smoothed():
    options = {"weight": torch.arange(1.0, SIZE + 1), "label_smoothing": 0.1}
    return tabular(lambda net, batch: classify(net(batch[0]), batch[1], **options), classes())


@case
def focal_loss_by_hand():
    def step(net, batch):
        p = (z := net(batch[0])).softmax(1).gather(1, batch[1][:, None])
        return (-((1 - p) ** 2) * p.log()).mean(), z.argmax(1), batch[1]

    return tabular(step, classes())


@case
def squared_error_on_classes():
    def step(net, batch):
        return F.mse_loss(z := net(batch[0]), torch.eye(SIZE)[batch[1]]), z.argmax(1), batch[1]

    return tabular(step, classes())


@case
def with_a_penalty():
    def step(net, batch):
        loss, *scored = plain(net, batch)
        return loss + 0.1 * net[0].weight.square().sum(), *scored

    return tabular(step, classes())


@case
def labels_from_one():
    return tabular(lambda net, batch: classify(net(batch[0]), batch[1] - 1), classes() + 1)


@case
def absolute_error_on_counts():
    def step(net, batch):
        return F.l1_loss(net(batch[0])[:, 0], batch[1].float()), None, None

    return tabular(step, classes(), stack(1))


@case
def scaled_in_the_step():
    def step(net, batch):
        return classify(net(batch[0] / 255), batch[1])

    return Case(stack(), examples(255 * torch.rand(N, SIZE), classes()), step, "1")


@case
def named_fields():
    data = examples(index=torch.arange(N), image=torch.randn(N, SIZE), species=classes())
    return Case(stack(), data, lambda net, b: classify(net(b["image"]), b["species"]), "1")


@case
def segmentation_with_255():
    net = nn.Sequential(nn.Conv2d(SIZE, SIZE, 3, padding=1), nn.Tanh(), nn.Conv2d(SIZE, SIZE, 1))
    masks = classes(SIZE, SIZE).where(torch.rand(N, SIZE, SIZE) > 0.2, 255)

    def step(net, batch):
        z, counts = net(batch[0]), batch[1] != 255
        return F.cross_entropy(z, batch[1], ignore_index=255), z.argmax(1)[counts], batch[1][counts]

    data = examples(torch.randn(N, SIZE, SIZE, SIZE), masks)
    return Case(net, data, step, "1", pixels)


@case
def float_masks():
    net = nn.Sequential(nn.Conv2d(1, SIZE, 3, padding=1), nn.Tanh(), nn.Conv2d(SIZE, 1, 1))

    def step(net, batch):
        return F.binary_cross_entropy_with_logits(z := net(batch[0]), batch[1]), z > 0, batch[1]

    images = torch.randn(N, 1, SIZE, SIZE)
    return Case(net, examples(images, (images > 1).float()), step, "1", pixels)


@case
def mixer():
    def block(m, x):
        x = m.tokens(x.transpose(1, 2)).transpose(1, 2) + x
        return m.channels(x).tanh() + x

    block = Net(block, tokens=nn.Linear(SIZE, SIZE), channels=nn.Linear(SIZE, SIZE))
    net = Net(lambda m, x: m.head(m.block(m.stem(x).transpose(1, 2)).mean(1)), block=block)
    net.stem, net.head = nn.Conv1d(SIZE, SIZE, 1), nn.Linear(SIZE, SIZE)
    data = examples(torch.randn(N, SIZE, SIZE), classes())
    return Case(net, data, plain, "block", lambda z, _: z.mean(1))


@case
def time_first_tagger():
    net = Net(lambda m, x: m.head(m.lstm(m.embed(x))[0]), lstm=nn.LSTM(SIZE, SIZE))
    net.embed, net.head = nn.Embedding(SIZE, SIZE, padding_idx=0), nn.Linear(SIZE, SIZE)
    tokens, real = padded_tokens()
    data = [(x[keep], x[keep] - 1) for x, keep in zip(tokens, real, strict=True)]

    def collate(pairs):
        return [rnn.pad_sequence(list(column)) for column in zip(*pairs, strict=True)]

    def step(net, batch):
        return classify(net(batch[0]), batch[1], ignored=0)

    return Case(net, data, step, "lstm", lambda z, batch: z[batch[1] > 0], collate)


@case
def packed_with_lengths():
    def run(m, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return m.head(m.gru(packed)[1][0])

    net = PairNet(run, gru=nn.GRU(SIZE, SIZE), head=nn.Linear(SIZE, SIZE))
    real = padded_tokens()[1]
    data = examples(torch.randn(N, SIZE, SIZE) * real[..., None], real.sum(1), classes())

    def rows(z, _):
        return last_real(rnn.pad_packed_sequence(z, True)[0], real)

    return Case(net, data, plain, "gru", rows, hint={"pool": "last"})


@case
def class_token():
    def run(m, x):
        z = torch.cat([m.token.expand(len(x), 1, -1), m.embed(x)], 1)
        return m.head(m.mix(z + z.mean(1, keepdim=True))[:, 0])

    net = Net(run, token=nn.Parameter(torch.randn(SIZE)), mix=nn.Linear(SIZE, SIZE))
    net.embed, net.head = nn.Embedding(SIZE, SIZE, padding_idx=0), nn.Linear(SIZE, SIZE)
    tokens, real = padded_tokens()
    real = F.pad(real, (1, 0), value=True)
    rows = lambda z, _: masked_mean(z, real)  # noqa: E731
    return Case(net, examples(tokens, classes()), plain, "mix", rows, hint={"pool": "mean"})


@case
def padding_by_hand():
    net = Net(lambda m, x: m.head(masked_mean(m.mix(m.embed(x)), x != 0)), mix=stack())
    net.embed, net.head = nn.Embedding(SIZE, SIZE), nn.Linear(SIZE, SIZE)
    tokens, real = padded_tokens()
    return Case(net, examples(tokens, classes()), plain, "mix", lambda z, _: masked_mean(z, real))


@case
def loss_mask():
    def step(net, batch):
        z, counts = net(batch["x"]), batch["counts"]
        each = F.cross_entropy(z.transpose(1, 2), batch["y"], reduction="none")
        return (
            (each * counts).sum() / counts.sum(),
            z.argmax(-1)[counts > 0],
            batch["y"][counts > 0],
        )

    net = nn.Sequential(nn.Embedding(SIZE, SIZE), nn.Tanh(), nn.Linear(SIZE, SIZE))
    data = examples(x=classes(SIZE), y=classes(SIZE), counts=(classes(SIZE) > 2).float())
    return Case(net, data, step, "1", lambda z, batch: z[batch["counts"] > 0])


@case
def transformer_with_teacher_forcing():
    def run(m, source, target):
        causal, padding = torch.ones(SIZE, SIZE).triu(1).bool(), source == 0
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        z = m.core(m.embed(source.T), m.embed(target.T), tgt_mask=causal, **masks)
        return m.head(z).transpose(0, 1)

    net = PairNet(run, core=nn.Transformer(SIZE, 2, 1, 1, SIZE), head=nn.Linear(SIZE, SIZE))
    net.embed = nn.Embedding(SIZE, SIZE, padding_idx=0)
    source, real = padded_tokens()

    def step(net, batch):
        return classify(net(batch[0], batch[1][:, :-1]), batch[1][:, 1:], ignored=0)

    data = examples(source, F.pad(padded_tokens()[0], (1, 0), value=1))
    rows = lambda z, _: masked_mean(z.transpose(0, 1), real)  # noqa: E731
    return Case(net, data, step, "core.encoder.layers.0", rows)


@case
def frames_folded_into_the_batch():
    def run(m, x):
        return m.head(m.frame(x.transpose(0, 1).flatten(0, 1)).view(SIZE, len(x), -1).mean(0))

    net = Net(run, frame=stack(), head=nn.Linear(SIZE, SIZE))
    data = examples(torch.randn(N, SIZE, SIZE), classes())
    rows = lambda z, _: z.view(SIZE, N, SIZE)[-1]  # noqa: E731
    return Case(net, data, plain, "frame", rows, hint={"pool": "last"})


def graphs(per_node):
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    def run(m, batch):
        z = m.conv(batch.x, batch.edge_index).tanh()
        return m.head(z if per_node else global_mean_pool(z, batch.batch))

    data = [
        Data(torch.randn(n, SIZE), torch.randint(n, (2, SIZE)), y=classes()[: n if per_node else 1])
        for n in torch.randint(3, 12, (N,)).tolist()
    ]
    net = Net(run, conv=GCNConv(SIZE, SIZE), head=nn.Linear(SIZE, SIZE))
    return Case(net, data, lambda m, b: classify(m(b), b.y), "conv", collate=Batch.from_data_list)


CASES["graph_classes"], CASES["node_classes"] = lambda: graphs(False), lambda: graphs(True)
