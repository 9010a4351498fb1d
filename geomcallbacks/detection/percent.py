"""Telling an accuracy in percent from one that is a share."""

import math
import re
from collections.abc import Iterable

LARGEST_SHARE = 1.001  # with rounding

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_ACCURACY = re.compile(r"\b(acc|accuracy|top \d+|prec \d+|exact match)\b")
_MEAN_SCORE = re.compile(r"\b(m?ap( 50 95( [a-z])?)?|m ?io ?u|coco eval [a-z]+)$")


def words_in(name: str) -> str:
    """Splits a metric's name into lower-case words.

    Examples:
        >>> words_in("metrics/accuracy_top1"), words_in("valAcc@5")
        ('metrics accuracy top 1', 'val acc 5')
    """
    return " ".join(_WORDS.findall(name)).lower()


def is_accuracy(name: str) -> bool:
    return bool(_ACCURACY.search(words_in(name))) and "loss" not in words_in(name).split()


def is_mean_score(name: str) -> bool:
    """Returns whether it is the main score of detection or segmentation: a mean AP or IoU.

    Examples:
        >>> [is_mean_score(x) for x in ("coco/AP", "mIoU", "metrics/mAP50-95(B)", "bbox_mAP_50")]
        [True, True, True, False]
    """
    return bool(_MEAN_SCORE.search(words_in(name)))


def is_in_percent(name: str, values: Iterable[float], is_timms: bool = False) -> bool:
    """Whether an accuracy has passed 1, or is timm's, which needn't have got that far yet."""
    largest = max(filter(math.isfinite, values), default=0)
    return (
        (is_accuracy(name) or is_mean_score(name))
        and largest <= 100 * LARGEST_SHARE
        and (largest > LARGEST_SHARE or is_timms)
    )


def remark_on(name: str) -> str:
    return f"{name!r} holds percentages, so 72 is read as 0.72."
