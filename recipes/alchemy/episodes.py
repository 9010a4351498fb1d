"""The three tasks: which transitions an episode shows, and which it asks for."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from geomcallbacks import SetupError

from .chemistry import CHEMISTRIES, POTION_MAPS, STONE_SETS, Ints, Walks, on_side, walks

TaskName = Literal["withheld", "composition", "decomposition"]
HOPS = (2, 3, 4, 5)


@dataclass(frozen=True)
class Transitions:
    """Holds ``(episodes, items)`` stones before and after ``(episodes, items, hops)`` potions."""

    before: Ints
    potions: Ints
    after: Ints


@dataclass(frozen=True)
class Episodes:
    support: Transitions
    queries: Transitions
    stones: Ints
    """``(episodes, 8)``: the stone on each corner."""
    starts: Ints
    """``(episodes, queries)``: the corner of each query's stone."""
    plausible: NDArray[np.bool_]
    """``(episodes, queries, 8)``: the corners that make up event B."""


@dataclass(frozen=True)
class Task:
    """Defines a task. ``hops`` is the length of composition's queries or decomposition's items."""

    name: TaskName
    hops: int = 2

    def __post_init__(self) -> None:
        if self.name not in get_args(TaskName):
            raise SetupError(f"task must be one of {get_args(TaskName)}, not {self.name!r}.")
        if self.hops not in HOPS:
            raise SetupError(f"hops must be 2, 3, 4 or 5, not {self.hops!r}.")

    @property
    def shown(self) -> Walks:
        return walks(self.hops if self.name == "decomposition" else 1)

    @property
    def asked(self) -> Walks:
        return walks(self.hops if self.name == "composition" else 1)

    def episodes(self, chemistries: Ints, queries: int, rng: np.random.Generator) -> Episodes:
        """Draws an episode for each chemistry, with shuffled support and distinct queries."""
        shown, asked = (_shuffled(len(chemistries), len(w), rng) for w in (self.shown, self.asked))
        if self.name == "withheld":
            axes, withheld = self.shown.axes[:, 0], rng.integers(3, size=(len(chemistries), 1))
            shown = shown[axes[shown] != withheld].reshape(len(chemistries), -1)
            asked = asked[axes[asked] == withheld].reshape(len(chemistries), -1)
        if not 1 <= queries <= asked.shape[1]:
            raise SetupError(
                f"An episode of this task has 1 to {asked.shape[1]} queries, not {queries}."
            )
        asked = asked[:, :queries]
        return Episodes(
            _transitions(chemistries, self.shown, shown),
            _transitions(chemistries, self.asked, asked),
            STONE_SETS[chemistries // len(POTION_MAPS)],
            self.asked.starts[asked],
            self._plausible()[asked],
        )

    def accuracy_without_transitions(self) -> float:
        """Returns the best accuracy from the stone set and query alone, over all chemistries."""
        chemistries, asked = np.arange(CHEMISTRIES), self.asked
        everything = np.broadcast_to(np.arange(len(asked)), (CHEMISTRIES, len(asked)))
        potions = _transitions(chemistries, asked, everything).potions
        visible = chemistries[:, None] // len(POTION_MAPS) * 8 + asked.starts
        for hop in range(potions.shape[-1]):
            visible = visible * 6 + potions[..., hop]
        _, situations = np.unique(visible.ravel(), return_inverse=True)
        answers = np.zeros((situations.max() + 1, 8))
        np.add.at(answers, (situations, asked.ends[everything].ravel()), 1)
        return float(answers.max(1).sum() / answers.sum())

    def _plausible(self) -> NDArray[np.bool_]:
        asked = self.asked
        if self.name != "composition":
            # The target's half of the cube holds the four stones that the potion can produce.
            return on_side(asked.axes[:, 0], asked.sides[:, 0])
        reachable = np.zeros((8, 8), dtype=bool)
        reachable[asked.starts, asked.ends] = True
        return reachable[asked.starts]


def _shuffled(rows: int, count: int, rng: np.random.Generator) -> Ints:
    return rng.permuted(np.broadcast_to(np.arange(count), (rows, count)), axis=1)


def _transitions(chemistries: Ints, among: Walks, chosen: Ints) -> Transitions:
    stone_sets, potion_maps = np.divmod(chemistries[:, None], len(POTION_MAPS))
    return Transitions(
        STONE_SETS[stone_sets, among.starts[chosen]],
        POTION_MAPS[potion_maps[..., None], among.axes[chosen], among.sides[chosen]],
        STONE_SETS[stone_sets, among.ends[chosen]],
    )
