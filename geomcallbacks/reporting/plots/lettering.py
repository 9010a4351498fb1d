"""Names in figures. They are the user's text: any script, any length, and never markup."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile

from matplotlib.font_manager import fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

from geomcallbacks.console import spelled_out

from .style import FONT_SIZE

_BUNDLED = "DejaVu Sans"
_EM_PER_CELL = 0.58
_SMALLEST = 0.6  # of its size, for a text that grew by being spelled out


def fitted(text: str, cells: int) -> str:
    """Shortens a text to a width. The middle goes, since names tend to differ at their ends.

    Examples:
        >>> fitted("encoder.layers.11.mlp", 12)
        'encod…11.mlp'
    """
    text = spelled_out(text)
    if _cells(text) <= cells:
        return text
    kept = max(2, (cells - 1) * len(text) // _cells(text))
    return f"{text[: kept // 2]}…{text[kept // 2 - kept :]}"


def told_apart(names: Sequence[str], cells: int) -> list[str]:
    """Shortens names to a width. They first lose the dotted parts that they all share.

    Examples:
        >>> told_apart([f"encoder.layer.{n}.attention.output" for n in (3, 11)], 18)
        ['…3…', '…11…']
    """
    if len(names) > 1 and max(map(_cells, names)) > cells:
        parts = [name.split(".") for name in names]
        spare = min(map(len, parts)) - 1
        head = min(_shared(parts), spare)
        tail = min(_shared([each[::-1] for each in parts]), spare - head)
        middles = (".".join(each[head : len(each) - tail]) for each in parts)
        names = ["…" * bool(head) + middle + "…" * bool(tail) for middle in middles]
    return [fitted(name, cells) for name in names]


def _shared(parts: Sequence[Sequence[str]]) -> int:
    columns = zip(*parts, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def points(text: str, size: float = FONT_SIZE) -> float:
    """Estimates a text's width, without a font."""
    return _cells(text) * size * _EM_PER_CELL


def inches(text: str) -> float:
    return points(text) / 72


def _cells(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


@contextmanager
def in_installed_fonts(text: Text) -> Iterator[None]:
    """Replaces, for this block, what no installed font has by its code point."""
    original, font = text.get_text(), text.get_fontproperties().copy()
    families = [_family_with(character) for character in original]
    shown = "".join(c if f else ascii(c)[1:-1] for c, f in zip(original, families, strict=True))
    others = list(dict.fromkeys(family for family in families if family not in (None, _BUNDLED)))
    text.set(text=shown, family=[_BUNDLED, *others])
    text.set_fontsize(font.get_size() * max(_SMALLEST, min(1, points(original) / points(shown))))
    if others:  # few have a bold face, and matplotlib would complain
        text.set_fontweight("normal")
    try:
        yield
    finally:
        text.set(text=original, fontproperties=font)


@cache
def _family_with(character: str) -> str | None:
    for family, path in _upright_fonts().items():
        with suppress(OSError, RuntimeError):  # removed since matplotlib listed it, or unreadable
            if (font := FT2Font(path)).scalable and font.get_char_index(ord(character)):
                return family
    return None


@cache
def _upright_fonts() -> dict[str, str]:
    # Last Resort has a box for everything. The TeX fonts put symbols at others' code points.
    unfit = ("Last Resort", "cm", "STIXNonUnicode")
    fonts = [f for f in fontManager.ttflist if f.style == "normal" and f.weight in (400, "normal")]
    fonts.sort(key=lambda font: (font.name != _BUNDLED, font.name))
    return {font.name: font.fname for font in fonts if not font.name.startswith(unfit)}
