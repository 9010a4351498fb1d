"""Which form of RankMe, and which pooling, best tell hard tasks from easy ones.

    python benchmarks/readings.py corpus
    python benchmarks/readings.py zoo wikitext.txt
    python benchmarks/readings.py recipe algorithmic/nano OUT [LightningCLI's options]

In the algorithmic recipe the hard tasks are the paper's. Elsewhere a task is hard if it sat on a
plateau: halfway to its acquisition it had made under a quarter of the way there.
"""

import argparse
import os
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from geomcallbacks import BaseMeasure, History, replay
from geomcallbacks.cli.configs import find_config
from geomcallbacks.cli.train import RecipeCLI
from geomcallbacks.functional import rankme
from geomcallbacks.measures import LayerCollector

sys.path.insert(0, str(Path(__file__).parents[1]))
from forecasting.corpus import load_corpus, scored_part
from forecasting.zoo import training
from forecasting.zoo.families.language import TEXT_VARIABLE
from forecasting.zoo.planning import plan_run
from forecasting.zoo.tasks import FAMILIES, IGNORE

FORMS, POOLS = ("singular", "covariance"), ("answer", "prompt", "last", "mean", "tokens")
FEWEST_READINGS = 5  # before an acquisition; with fewer, no dip could be seen
MOST_ROWS = 2048


class Pooled(LayerCollector):
    def read(self, activation):
        has_answers = self.group.targets is not None and self.group.targets.shape[1] > 1
        pools = POOLS if has_answers else POOLS[2:]
        self.parts[activation.batch.index] = {pool: activation.rows(pool) for pool in pools}


@dataclass(eq=False)
class Readings(BaseMeasure):
    """Records ``reading/<group>/<form> <pool>`` for the default layer, all from one pass."""

    titles = {"reading": "RankMe"}  # noqa: RUF012

    def prepare(self):
        self.site = self.model.layers.headline(None)

    def metric_names(self, group):
        return ["reading/singular mean"]

    def collect(self, shared):
        shared.request(Pooled, self.site)

    def compute(self, shared):
        parts = shared.result(Pooled, self.site).in_order()
        for name, value in both_forms({p: torch.cat([x[p] for x in parts]) for p in parts[0]}):
            yield f"reading/{name}", value


def both_forms(rows_by_pool):
    for pool, rows in rows_by_pool.items():
        sample = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        yield from ((f"{form} {pool}", rankme(sample[:MOST_ROWS], form)) for form in FORMS)


def readings_in(history, group):
    prefix = f"reading/{group}/"
    keys = (key for key in history.keys() if key.startswith(prefix))  # noqa: SIM118
    return {key.removeprefix(prefix): history.series(key) for key in keys}


class Tally:
    def __init__(self):
        self.counts = defaultdict(Counter)

    def add(self, steps, signals, accuracy, chance, is_hard=None):
        for name, signal in signals.items():
            events = replay(steps, signal, accuracy, chance=chance).events
            acquired = next((event for event in events if event.kind == "acquired"), None)
            if acquired is None or (
                is_hard is None and steps.index(acquired.step) < FEWEST_READINGS
            ):
                continue
            halfway = np.interp(acquired.step / 2, steps, np.array(accuracy, float))
            waited = halfway - chance < (1 - chance) / 8 if is_hard is None else is_hard
            kind, counts = "hard" if waited else "easy", self.counts[name]
            counts[kind] += 1
            counts[kind, "called"] += "; hard" in acquired.message
            counts[kind, "fell"] += any(
                e.kind == "collapse" for e in events[: events.index(acquired)]
            )

    def show(self):
        print("| Reading | Hard: collapse | Called hard | Easy: collapse | Called hard |")
        for name, n in self.counts.items():
            cells = (
                f"{n[k, what]} of {n[k]}" for k in ("hard", "easy") for what in ("fell", "called")
            )
            print(f"| {name} | {' | '.join(cells)} |")


def on_corpus(tally):
    """It was recorded at the answers' positions."""
    for series in (each for each in scored_part(load_corpus()) if "signal" in each.columns):
        columns = series.columns
        signals = {
            "singular answer": columns["signal"],
            "covariance answer": columns["rankme_covariance"],
        }
        tally.add(series.steps, signals, columns["behavior"], series.chance)


def on_zoo(tally, text, seed):
    """Of every second family, the runs that have a sequence model and classes to predict."""
    os.environ[TEXT_VARIABLE] = text
    for family in [name for name in FAMILIES if not name.startswith("tuned")][::2]:
        plan = plan_run(family, seed)
        is_sequence = plan.settings.model in ("transformer", "conv", "gru")
        if is_sequence and plan.targets.dtype.kind == "i" and not plan.settings.random_targets:
            train_zoo_run(tally, plan)


def train_zoo_run(tally, plan):
    run, step, states = training._Run(plan, "cpu"), 0, []
    run._network.blocks[-1].register_forward_hook(lambda _, __, x: states.append(x.detach()))
    steps, found = plan.settings.measured_steps(), defaultdict(lambda: defaultdict(list))
    for mark in steps:
        for _ in range(mark - step):
            run.learn()
            states.clear()
        step, scores = mark, run.measure()[1::4]
        for group, x, score in zip(plan.groups, states, scores, strict=True):
            scored, x = (
                torch.from_numpy(group.targets[: group.held_out] != IGNORE),
                x[: group.held_out],
            )
            ends = x[:, -scored.shape[1] :]
            rows = (
                ends[scored],
                ends[scored & (scored.cumsum(1) == 1)],
                x[:, -1],
                x.mean(1),
                x.flatten(0, 1),
            )
            for name, value in (
                both_forms(dict(zip(POOLS, rows, strict=True))) if x.isfinite().all() else ()
            ):
                found[group.name][name].append(value)
            found[group.name]["accuracy"].append(float(score[0]))
        states.clear()
    for group in plan.groups:
        targets, signals = group.targets[: group.held_out], found[group.name]
        chance = np.bincount(targets[targets != IGNORE]).max() / (targets != IGNORE).sum()
        if all(len(values) == len(steps) for values in signals.values()):
            tally.add(steps, signals, signals.pop("accuracy"), float(chance))


def on_recipe(tally, config, out, overrides):
    cli = RecipeCLI(out, ["--config", str(find_config(config)), *overrides])
    rank, *others = cli.model.measures()
    scores = [each for each in others if type(each).__name__ == "TaskAccuracy"]
    cli.model.measures = lambda: [Readings(rank.held_out, every=rank.every), *scores]
    cli.trainer.fit(cli.model)
    on_history(tally, History.load(out))


def on_history(tally, history):
    for key in (key for key in history.keys() if key.startswith("heldout_accuracy/")):  # noqa: SIM118
        group, (steps, accuracy) = key.partition("/")[2], history.series(key)
        signals = {name: values for name, (_, values) in readings_in(history, group).items()}
        chance = history.last(f"heldout_chance/{group}")[1]
        if group[:3] in ("ADD", "MOD", "MUL", "COP", "REV", "SOR", "CMP"):
            tally.add(steps, signals, accuracy, chance, group[:3] in ("ADD", "MOD", "MUL"))
        elif not group.startswith("PAR"):
            for name, signal in signals.items():
                events = replay(steps, signal, accuracy, chance=chance).events
                said = ", ".join(f"{event.kind} {event.step}" for event in events)
                print(f"{group}, {name}: {signal[0]:.1f}, least {min(signal):.1f}; {said}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["corpus", "zoo", "recipe"])
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--zoo-seed", type=int, default=3000)
    options, overrides = parser.parse_known_args()
    found = Tally()
    if options.source == "corpus":
        on_corpus(found)
    elif options.source == "zoo":
        on_zoo(found, *options.paths, options.zoo_seed)
    else:
        on_recipe(found, *options.paths, overrides)
    found.show()
