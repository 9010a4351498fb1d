"""Which columns hold the signal, the behaviour and the loss, and in what unit."""

import math
import re
from collections.abc import Collection, Sequence

from geomcallbacks.detection.settings import BEHAVIOR, LOSS, SIGNAL
from geomcallbacks.errors import SetupError
from geomcallbacks.history.metrics import SCORES, groups_of

LARGEST_SHARE = 1.001  # with rounding

_OWN = {SIGNAL: ("rankme",), BEHAVIOR: SCORES, LOSS: ("heldout_loss",)}
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_ACCURACY = re.compile(r"\b(acc|accuracy|top \d+|prec \d+|exact match)\b")
_BESIDE_THE_POINT = re.compile(
    r"\b((top|acc|accuracy|prec) (k|[2-9]|\d\d+)|std|stderr|err|error|chance|best|max|min|probe"
    r"|ridge|knn|grad|gradient|steps|loss)\b"
)
# The first kind that a log has is taken. A name with none of these words comes before training's.
_SPLITS = (r"\b(val|valid|validation|eval|evaluation|dev|heldout)\b", r"\btest\b")
_TRAINING = r"\b(train|training)\b"
_MOST_LISTED = 60


def _words(name: str) -> str:
    """
    Examples:
        >>> _words("metrics/accuracy_top1"), _words("valAcc@5")
        ('metrics accuracy top 1', 'val acc 5')
    """
    return " ".join(_WORDS.findall(name)).lower()


def listed(columns: Sequence[str]) -> str:
    more = ", ..." * (len(columns) > _MOST_LISTED)
    return f"The columns: {', '.join(columns[:_MOST_LISTED]) or 'none'}{more}."


def is_accuracy(name: str) -> bool:
    return bool(_ACCURACY.search(_words(name))) and "loss" not in _words(name).split()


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
    words = _words(name)
    if role == SIGNAL:
        return "rankme" in name.lower()
    if role == LOSS:
        return "loss" in words.split() and _preference(name)[0] < len(_SPLITS)
    return is_accuracy(name) and not _BESIDE_THE_POINT.search(words)


def _preference(name: str) -> tuple[int, bool]:
    """Lightning logs one metric as both ``_step`` and ``_epoch``."""
    words = _words(name)
    unmarked = len(_SPLITS) + bool(re.search(_TRAINING, words))
    split = next((n for n, marks in enumerate(_SPLITS) if re.search(marks, words)), unmarked)
    return split, name.endswith("_step")


def is_in_percent(name: str, values: Collection[float], columns: Collection[str]) -> bool:
    """An accuracy that passes 1 is. So is timm's, which needn't have got that far yet."""
    largest = max(filter(math.isfinite, values), default=0)
    is_timms = name.startswith("eval_top") and {"epoch", "eval_top1", "eval_top5"} <= {*columns}
    return is_accuracy(name) and (LARGEST_SHARE < largest <= 100 or (is_timms and largest <= 100))
