"""The paper's five measures side by side: which of them turn before a task is acquired?"""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from geomcallbacks import (
    LLC,
    Every,
    GradientRank,
    HeldOut,
    HessianSpectrum,
    History,
    PhaseDetector,
    RankMe,
    TaskAccuracy,
)

from .experiment import Algorithmic

MEASURES = {
    "RankMe": "rankme",
    "gradient rank": "gradient_rank",
    "covariance rank": "gradient_covariance_rank",
    "top eigenvalue": "hessian_top",
    "LLC": "llc",
}
_LEAST_TURN = 0.2  # of a series' range


class Landscape(Algorithmic):
    """Measures the loss landscape too, and at the end prints the turns and writes ``turns.md``.

    Args:
        landscape_every: When to take the four measures that need derivatives.
        landscape_examples: Held-out problems of each task for those.
    """

    def __init__(
        self, landscape_every: Every = 250, landscape_examples: int = 48, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.landscape_every, self.landscape_examples = landscape_every, landscape_examples

    def measures(self) -> list[Callback]:
        def sample(batch_size: int) -> HeldOut:
            groups, size = self.held_out.groups, self.landscape_examples
            return HeldOut(groups=groups, size=size, batch_size=batch_size, model="net")

        every, whole = self.landscape_every, sample(self.landscape_examples)
        return [
            RankMe(self.held_out, every=self.every),
            TaskAccuracy(self.held_out, every=self.every, unit="sequence"),
            GradientRank(sample(4), every=every),  # a covariance needs many batches
            HessianSpectrum(
                whole, every=every, smallest=False, trace_probes=0, density_probes=0, tolerance=0.02
            ),
            # The default nβ, n / ln n, would be 12 for so few problems.
            LLC(whole, every=every, nbeta=30, localization=1000, chains=2, draws=30),
            PhaseDetector(),
        ]

    def on_train_end(self) -> None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        history = next(each.history for each in callbacks if isinstance(each, PhaseDetector))
        if self.trainer.is_global_zero and history.path:
            table = table_of_turns(history, [part.task.name for part in self.data.parts])
            Path(history.path).with_name("turns.md").write_text(table + "\n", encoding="utf-8")
            self.print(table)


def turn(steps: list[int], values: list[float]) -> tuple[str, int] | None:
    """Returns the peak or dip that lies furthest outside both ends of a series, if it is clear."""
    if len(values) < 3:
        return None
    low, high, ends = min(values), max(values), (values[0], values[-1])
    dip, peak = min(ends) - low, high - max(ends)
    if max(dip, peak) <= _LEAST_TURN * (high - low):
        return None
    kind, extreme = ("dip", low) if dip > peak else ("peak", high)
    return kind, steps[values.index(extreme)]


def table_of_turns(history: History, tasks: list[str]) -> str:
    acquired = {event.group: event.step for event in history.events if event.kind == "acquired"}
    early = dict.fromkeys(MEASURES, 0)
    rows = [["task", "acquired", *MEASURES], ["---"] * (2 + len(MEASURES))]
    for task in tasks:
        rows.append([task, str(acquired.get(task, "never"))])
        for name, metric in MEASURES.items():
            key = f"{metric}/{task}"
            found = turn(*history.series(key)) if key in history else None
            before = found is not None and found[1] < acquired.get(task, 0)
            early[name] += before
            rows[-1].append("none" if found is None else f"{found[0]} {found[1]}{' *' * before}")
    rows.append(["* before acquisition", "", *(f"{n} of {len(acquired)}" for n in early.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
