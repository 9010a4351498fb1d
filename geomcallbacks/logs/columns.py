"""Finds the columns that hold the steps, the signal, the behaviour and the loss."""

import re
from collections.abc import Collection, Sequence

from geomcallbacks.detection.logged_losses import HELD_OUT_SPLITS
from geomcallbacks.detection.percent import is_accuracy, words_in
from geomcallbacks.detection.settings import BEHAVIOR, LOSS, SIGNAL
from geomcallbacks.errors import SetupError
from geomcallbacks.history.metrics import SCORES, groups_of

from .rows import STEP_NAMES, Log

_OWN = {SIGNAL: ("rankme",), BEHAVIOR: SCORES, LOSS: ("heldout_loss",)}
_NOT_THE_ACCURACY = re.compile(
    r"\b((top|acc|accuracy|prec) (k|[2-9]|\d\d+)|std|stderr|err|error|chance|best|max|min|probe"
    r"|ridge|knn|grad|gradient|steps|loss)\b"
)
# The first held-out split that a log has is taken. A name that has none comes before training's.
_TRAINING = r"\b(train|training)\b"
_MOST_LISTED = 60


def describe_columns(columns: Sequence[str]) -> str:
    more = ", ..." * (len(columns) > _MOST_LISTED)
    return f"The columns: {', '.join(columns[:_MOST_LISTED]) or 'none'}{more}."


def step_column(log: Log, columns: Sequence[str], chosen: str | None) -> str:
    lowered = {name.lower(): name for name in reversed(columns)}
    for name in [chosen.lower()] if chosen and log.unit != "event" else STEP_NAMES:
        if name in lowered:
            return lowered[name]
    raise no_step_column(log.path, chosen, list(columns))


def no_step_column(path: str, step: str | None, columns: list[str]) -> SetupError:
    return SetupError(
        f"{path} has no column {step or 'step'!r}. Name the steps' column with --step. "
        f"The columns: {', '.join(columns)[:1000]}."
    )


def guess_column(role: str, columns: Sequence[str]) -> str | None:
    """Returns the column that fits a role best, if there is one.

    A tie is an error, except between losses, which the detector can do without.
    """
    for own in _OWN[role]:
        if own in columns or groups_of(own, columns):
            return own
    alike = [name for name in columns if _could_be(role, name)]
    best = min(map(_preference, alike), default=None)
    alike = [name for name in alike if _preference(name) == best]
    if len(alike) > 1 and role != LOSS:
        raise SetupError(
            f"Several columns could be the {role}: {', '.join(alike)}. Choose one with --{role}. "
            f"{describe_columns(columns)}"
        )
    return alike[0] if len(alike) == 1 else None


def _could_be(role: str, name: str) -> bool:
    words = words_in(name)
    if role == SIGNAL:
        return "rankme" in name.lower()
    if role == LOSS:
        return "loss" in words.split() and _preference(name)[0] < len(HELD_OUT_SPLITS)
    return is_accuracy(name) and not _NOT_THE_ACCURACY.search(words)


def _preference(name: str) -> tuple[int, bool]:
    """Ranks a column by its split, and puts Lightning's ``_epoch`` before its ``_step``."""
    words = words_in(name)
    unmarked = len(HELD_OUT_SPLITS) + bool(re.search(_TRAINING, words))
    split = next(
        (n for n, marks in enumerate(HELD_OUT_SPLITS) if re.search(marks, words)), unmarked
    )
    return split, name.endswith("_step")


def is_timms(name: str, columns: Collection[str]) -> bool:
    return name.startswith("eval_top") and {"epoch", "eval_top1", "eval_top5"} <= {*columns}
