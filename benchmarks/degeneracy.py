"""Whether runs that die are called degenerate in time, and runs that end well are left alone.

    python benchmarks/degeneracy.py --seeds 10 11 --corpus corpus.jsonl.gz

What became of a run is judged from its outputs, by code that shares nothing with the detector.
The detector's levels were chosen on seeds 0 and 1, without the networks in ``UNSEEN``.
"""

import argparse
import contextlib
import gzip
import io
import itertools
import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from readings import Readings, readings_in
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, mse_loss, normalize

from geomcallbacks import HeldOut, History, Monitor, geometry_suite, replay
from geomcallbacks.detection import summarize

STEPS, TRAIN, IN_TIME = 450, 1285, 5
_pixels, _classes = load_digits(return_X_y=True)
_order = torch.randperm(len(_classes), generator=torch.Generator().manual_seed(0))
X, Y = torch.tensor(_pixels / 16).float()[_order], torch.tensor(_classes)[_order]


def stack(*widths: int, activation: type[nn.Module] = nn.ReLU, norm: bool = False) -> nn.Sequential:
    layers = (
        [nn.Linear(a, b), *[nn.BatchNorm1d(b)] * norm, activation()]
        for a, b in itertools.pairwise(widths)
    )
    return nn.Sequential(*itertools.chain(*layers))


def convolutions(norm: bool) -> nn.Sequential:
    layers = (
        [nn.Conv2d(a, b, 3, padding=1), *[nn.BatchNorm2d(b)] * norm, nn.ReLU()]
        for a, b in ((1, 8), (8, 16))
    )
    tail = nn.MaxPool2d(2), nn.Flatten(), *stack(256, 64)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *itertools.chain(*layers), *tail)


class ByRows(nn.Module):
    """Reads an image as a sequence of its rows."""

    def __init__(self, recurrent: bool) -> None:
        super().__init__()
        self.embed, self.places = nn.Linear(8, 64), nn.Parameter(torch.randn(8, 64) / 10)
        blocks = (nn.TransformerEncoderLayer(64, 4, 64, 0.0, batch_first=True) for _ in range(2))
        self.body = nn.GRU(64, 64, batch_first=True) if recurrent else nn.Sequential(*blocks)

    def forward(self, x: Tensor) -> Tensor:
        states = self.body(self.embed(x.view(-1, 8, 8)) + self.places)
        return states[0][:, -1] if isinstance(states, tuple) else states.mean(1)


BODIES: dict[str, Callable[[], nn.Module]] = {
    "mlp": lambda: stack(64, 64, 64),
    "deep mlp": lambda: stack(*[64] * 9),
    "sigmoid mlp": lambda: stack(*[64] * 4, activation=nn.Sigmoid),
    "normed mlp": lambda: stack(64, 128, 64, norm=True),
    "cnn": lambda: convolutions(False),
    "transformer": lambda: ByRows(False),
    "gelu mlp": lambda: stack(64, 256, 128, 64, activation=nn.GELU),
    "tanh mlp": lambda: stack(*[64] * 6, activation=nn.Tanh),
    "normed cnn": lambda: convolutions(True),
    "gru": lambda: ByRows(True),
}
UNSEEN = ("gelu mlp", "tanh mlp", "normed cnn", "gru")
OPTIMIZERS = {
    "adam": lambda weights: torch.optim.Adam(weights, 3e-3),
    "sgd": lambda weights: torch.optim.SGD(weights, 0.05, 0.9, weight_decay=5e-4),
    "hot adam": lambda weights: torch.optim.Adam(weights, 0.5),
    "hot sgd": lambda weights: torch.optim.SGD(weights, 30.0, 0.9),
    "decay": lambda weights: torch.optim.SGD(weights, 0.1, weight_decay=1.0),
    "spike": lambda weights: torch.optim.Adam(weights, 3e-3),  # a thousandfold, halfway
}
OBJECTIVES = ("simsiam", "no stop-gradient", "simclr", "vicreg", "invariance alone")


class Classifier(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return cross_entropy(self(batch[0]), batch[1])

    def is_dead(self) -> bool:
        logits = self(X[TRAIN:]).double()
        return not logits.std(0).norm() > 1e-4 * logits.mean(0).norm()

    def is_well(self) -> bool:
        return bool((self(X[TRAIN:]).argmax(1) == Y[TRAIN:]).float().mean() >= 0.8)


class Siamese(nn.Module):
    """As is usual, ``forward`` leaves out the projector."""

    def __init__(self, body: nn.Module, objective: str) -> None:
        super().__init__()
        self.body, self.objective = body, objective
        norm = any("BatchNorm" in type(each).__name__ for each in body.modules())
        self.projector = nn.Sequential(*stack(64, 64, norm=norm), nn.Linear(64, 32))
        self.predictor = nn.Sequential(*stack(32, 16, norm=True), nn.Linear(16, 32))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x)

    def training_step(self, batch: tuple[Tensor, ...]) -> Tensor:
        x = batch[0]
        views = (x * (torch.rand_like(x) > 0.2) + 0.15 * torch.randn_like(x) for _ in range(2))
        a, b = (self.projector(self(view)) for view in views)
        if self.objective == "simclr":
            return cross_entropy(normalize(a) @ normalize(b).T / 0.2, torch.arange(len(a)))
        if self.objective == "vicreg":
            moments = a.T.cov()
            narrow = (1 - (moments.diagonal() + 1e-4).sqrt()).relu().mean()
            return mse_loss(a, b) + narrow + moments.triu(1).square().sum() / 200
        if self.objective == "invariance alone":
            return -cosine_similarity(a, b).mean()
        goal = b.detach() if self.objective == "simsiam" else b
        return -cosine_similarity(self.predictor(a), goal).mean()

    def is_dead(self) -> bool:
        return not self._likeness() < 0.999

    def is_well(self) -> bool:
        if not self._likeness() < 0.9:
            return False
        probe = KNeighborsClassifier().fit(self(X[:TRAIN]), Y[:TRAIN])
        return probe.score(self(X[TRAIN:]), Y[TRAIN:]) >= 0.8

    def _likeness(self) -> Tensor:
        unit = normalize(self.projector(self(X[TRAIN:])).double())
        return (unit @ unit.T).mean()


@dataclass
class Run:
    name: str
    history: History
    died_at: int | None
    """The first measured step from which it was dead to the end."""
    ends_well: bool

    @property
    def steps(self) -> list[int]:
        return [entry.step for entry in self.history.measurements("rankme/val")]

    def delay(self) -> int | None:
        """In measurements, from its death to the alarm."""
        said = [e.detected_at for e in self.history.events if e.kind == "degenerate"]
        return sum((self.died_at or 0) < step <= said[-1] for step in self.steps) if said else None


def train(name: str, model: nn.Module, optimizer: str, has_labels: bool, every: int | None) -> Run:
    stepper = OPTIMIZERS[optimizer](model.parameters())
    with torch.no_grad():
        dead = {0: model.eval().is_dead()}
    held_out = HeldOut((X[TRAIN:], Y[TRAIN:])[: 1 + has_labels], batch_size=512)
    measures = [*geometry_suite(held_out, every=every), Readings(held_out, every=every)]
    with Monitor(model, measures, total_steps=STEPS) as monitor:
        for step in range(1, STEPS + 1):
            if optimizer == "spike" and step == STEPS // 2:
                stepper.param_groups[0]["lr"] *= 1000
            rows = torch.randint(TRAIN, (64,))
            stepper.zero_grad()
            model.train().training_step((X[rows], Y[rows])).backward()
            stepper.step()
            monitor.step()
            if monitor.history.last_step("rankme/val") == step:
                with torch.no_grad():
                    dead[step] = model.eval().is_dead()
    alive = max((step for step in dead if not dead[step]), default=-1)
    with torch.no_grad():
        ends_well = model.eval().is_well()
    return Run(name, monitor.history, min((s for s in dead if s > alive), default=None), ends_well)


def sweep(seed: int, bodies: list[str]) -> Iterator[Run]:
    """Schedules, labels and optimizers take turns, and start elsewhere with each seed."""
    for turn, (body, setting) in enumerate(itertools.product(bodies, [*OPTIMIZERS, *OBJECTIVES])):
        torch.manual_seed(1000 * seed + turn)
        turn, name = turn + seed, f"{body}, {setting}, seed {seed}"
        every = (15, None)[turn % 2]
        if setting in OPTIMIZERS:
            given = Classifier(BODIES[body]()), setting, True
        else:
            given = Siamese(BODIES[body](), setting), ("adam", "sgd")[turn // 2 % 2], turn % 3 > 0
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the gaps that NaN leaves
            run = train(name, *given, every)
        yield run


def tally(run: Run, counts: Counter[str]) -> None:
    kinds = [event.kind for event in run.history.events]
    if run.died_at is not None:
        delay = run.delay()
        fate = "dies" if run.died_at else "dead from the start"
        is_cut_short = delay is None and sum(step > run.died_at for step in run.steps) < IN_TIME
        verdict = "announced late" if (delay or 0) > IN_TIME else "announced in time"
        verdict = "not announced" if delay is None else verdict
        verdict = "the run ended first" if is_cut_short else verdict
    elif run.ends_well:
        fate, verdict = "ends well", "a collapse on the way" if "collapse" in kinds else "no alarm"
        verdict = "ends collapsed" if summarize(run.history)[0].phase == "collapsed" else verdict
        verdict = "called degenerate" if "degenerate" in kinds else verdict
    else:
        fate, verdict = (
            "neither",
            "called degenerate" if "degenerate" in kinds else "not degenerate",
        )
    counts[f"{fate}: {verdict}"] += 1
    print(f"{run.name}: {fate}, {verdict}; {' '.join(kinds)}", flush=True)


def tally_readings(run: Run, counts: Counter[tuple[str, str]]) -> None:
    """What the detector would have said of the run's signal, had it followed each reading."""
    for name in readings_in(run.history, "val"):
        kinds = [event.kind for event in replay(run.history, f"reading/{{group}}/{name}").events]
        turns = [
            kind for kind in kinds if kind in ("collapse", "relapse", "recovery", "compression")
        ]
        if run.died_at:
            counts[name, "dies, with a collapse"] += "collapse" in kinds
        elif run.ends_well:
            counts[name, "ends well, with a collapse"] += "collapse" in kinds
            counts[name, "ends well, but collapsed"] += turns[-1:] in (["collapse"], ["relapse"])


def replay_corpus(path: Path) -> None:
    acquired = degenerate = 0
    for run in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
        for group in run["groups"].values():
            series = group["series"]
            rank, accuracy = series["rankme"], series["heldout_accuracy"]
            events = replay(
                run["steps"], rank, accuracy, chance=group["chance"], extra=series
            ).events
            kinds = {event.kind for event in events}
            acquired += "acquired" in kinds
            degenerate += {"acquired", "degenerate"} <= kinds
    print(f"corpus: {degenerate} of {acquired} acquired tasks are called degenerate")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[10, 11])
    parser.add_argument("--corpus", type=Path)
    options = parser.parse_args()
    counts: Counter[str] = Counter()
    by_reading: Counter[tuple[str, str]] = Counter()
    for seed in options.seeds:
        for run in sweep(seed, list(BODIES)):
            tally(run, counts)
            tally_readings(run, by_reading)
    print(*(f"{count:4} {what}" for what, count in sorted(counts.items())), sep="\n")
    print(*(f"{count:4} {what}" for what, count in sorted(by_reading.items())), sep="\n")
    if options.corpus:
        replay_corpus(options.corpus)
