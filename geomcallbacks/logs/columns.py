"""Which columns hold the signal, the behaviour and the loss, and in what unit."""

import re
from collections.abc import Collection, Sequence

from geomcallbacks.detection.percent import is_accuracy, words_in
from geomcallbacks.detection.settings import BEHAVIOR, LOSS, SIGNAL
from geomcallbacks.errors import SetupError
from geomcallbacks.history.metrics import SCORES, groups_of

_OWN = {SIGNAL: ("rankme",), BEHAVIOR: SCORES, LOSS: ("heldout_loss",)}
_BESIDE_THE_POINT = re.compile(
    r"\b((top|acc|accuracy|prec) (k|[2-9]|\d\d+)|std|stderr|err|error|chance|best|max|min|probe"
    r"|ridge|knn|grad|gradient|steps|loss)\b"
)
# The first kind that a log has is taken. A name with none of these words comes before training's.
_SPLITS = (r"\b(val|valid|validation|eval|evaluation|dev|heldout)\b", r"\btest\b")
_TRAINING = r"\b(train|training)\b"
_MOST_LISTED = 60


def listed(columns: Sequence[str]) -> str:
    more = ", ..." * (len(columns) > _MOST_LISTED)
    return f"The columns: {', '.join(columns[:_MOST_LISTED]) or 'none'}{more}."


def guess(role: str, columns: Sequence[str]) -> str | None:
    """A tie is an error, except between losses, which the detector can do without."""
    for own in _OWN[role]:
        if own in columns or groups_of(own, columns):
            return own
    alike = [name for name in columns if _could_be(role, name)]
    best = min(map(_preference, alike), default=None)
    alike = [name for name in alike if _preference(name) == best]
    if len(alike) > 1 and role != LOSS:
        raise SetupError(
            f"Several columns could be the {role}: {', '.join(alike)}. Choose one with --{role}. "
            f"{listed(columns)}"
        )
    return alike[0] if len(alike) == 1 else None


def _could_be(role: str, name: str) -> bool:
    words = words_in(name)
    if role == SIGNAL:
        return "rankme" in name.lower()
    if role == LOSS:
        return "loss" in words.split() and _preference(name)[0] < len(_SPLITS)
    return is_accuracy(name) and not _BESIDE_THE_POINT.search(words)


def _preference(name: str) -> tuple[int, bool]:
    """Lightning logs one metric as both ``_step`` and ``_epoch``."""
    words = words_in(name)
    unmarked = len(_SPLITS) + bool(re.search(_TRAINING, words))
    split = next((n for n, marks in enumerate(_SPLITS) if re.search(marks, words)), unmarked)
    return split, name.endswith("_step")


def is_timms(name: str, columns: Collection[str]) -> bool:
    return name.startswith("eval_top") and {"epoch", "eval_top1", "eval_top5"} <= {*columns}
