"""Finds the columns that hold the steps, the signal, the behaviour and the loss."""

import re
from collections.abc import Collection, Sequence

from geomcallbacks.detection.logged_losses import HELD_OUT_SPLITS, rate_among
from geomcallbacks.detection.percent import is_accuracy, is_mean_score, words_in
from geomcallbacks.detection.settings import BEHAVIOR, LOSS, SIGNAL
from geomcallbacks.errors import SetupError
from geomcallbacks.history.metrics import SCORES, groups_of

from .rows import Log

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


def logged_with_the_rate(log: Log) -> set[str]:
    """Returns the columns that have as many values as the learning rate, and so are training's."""
    if (rate := rate_among(log.columns)) is None:
        return set()
    return {n for n, x in log.columns.items() if len(x.rows) == len(log.columns[rate].rows)}


def guess_column(role: str, columns: Sequence[str], of_training: Collection[str]) -> str | None:
    """Returns the column that fits a role best, if there is one.

    A tie is an error, except between losses, which the detector can do without.
    """
    for own in _OWN[role]:
        if own in columns or groups_of(own, columns):
            return own
    ranks = {name: _preference(name, of_training) for name in columns if _could_be(role, name)}
    best = min(ranks.values(), default=None)
    alike = [name for name in ranks if ranks[name] == best]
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
        return "loss" in words.split() and _preference(name, ())[0] < len(HELD_OUT_SPLITS)
    return (is_accuracy(name) or is_mean_score(name)) and not _NOT_THE_ACCURACY.search(words)


def _preference(name: str, of_training: Collection[str]) -> tuple[int, int, bool]:
    """Ranks a column by its split, an accuracy first, and Lightning's ``_step`` last."""
    words = words_in(name)
    unmarked = len(HELD_OUT_SPLITS) + (2 if re.search(_TRAINING, words) else name in of_training)
    split = next(
        (n for n, marks in enumerate(HELD_OUT_SPLITS) if re.search(marks, words)), unmarked
    )
    # Segmentation is judged by the mean IoU, and not by the accuracies beside it.
    return (
        split,
        2 if words in ("a acc", "m acc") else not is_accuracy(name),
        name.endswith("_step"),
    )


def is_timms(name: str, columns: Collection[str]) -> bool:
    return name.startswith("eval_top") and {"epoch", "eval_top1", "eval_top5"} <= {*columns}
