"""Figures as a page holds them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..gallery import Draw

_PIXELS = 96  # to the CSS inch


@dataclass(frozen=True)
class Picture:
    """An image, or the reason why there is none."""

    description: str
    source: str = ""
    width: int = 0
    height: int = 0
    failure: str = ""

    @classmethod
    def of(cls, description: str, draw: Draw) -> "Picture":
        """Draws a figure, or says why not. A run that went wrong needs its report most."""
        try:
            sheet = draw()
            width, height = (round(inches * _PIXELS) for inches in sheet.get_size_inches())
            return cls(description, sheet.data_url(), width, height)
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            warnings.warn(f"Can't draw {description!r} ({failure}).", stacklevel=2)
            return cls(description, failure=failure)


@dataclass(frozen=True)
class Chapter:
    """A heading with its pictures, and the names of those that were left out."""

    title: str
    guide: str
    pictures: Sequence[Picture]
    left_out: Sequence[str] = field(default_factory=list)


def select(names: Sequence[str], chosen: Sequence[str], most: int) -> tuple[list[str], list[str]]:
    """Returns those to draw, and the others."""
    shown = [name for name in chosen if name in names] if chosen else list(names[:most])
    return shown, [name for name in names if name not in shown]
