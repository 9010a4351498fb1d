"""Reads the names and numbers that a script has printed, among its other output."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from .rows import STEP_NAMES, Cell, Log, Rows

_WORD = r"[A-Za-z_][\w/@.-]*"
_PAIR = re.compile(
    rf"""(?<![\w.])(?P<name>{_WORD}(?:\ {_WORD}){{0,2}})
    (?:['"]?\s*[:=]\s*['"\[]?\s*|\s+\[?\s*)
    (?P<value>[-+]?(?:(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?%?|(?:nan|inf)\b)
    (?:\s*/\s*(?P<total>\d+))?""",
    re.VERBOSE | re.IGNORECASE,
)
# Colours, and the split in MMEngine's "Epoch(val) [8]".
_ASIDES = re.compile(r"\x1b\[[\d;]*[A-Za-z]|(?<=Epoch)\(\w+\)")
# After a number that is no value, as in "AP .5: 0.7" and "eta: 2:04:34".
_MORE = re.compile(r"\s*[:=]\s*[-+]?\.?\d")
_LONGEST_LINE = 5000  # characters


def printed_rows(log: Log, lines: Iterable[str], step: str | None) -> Rows:
    """Yields the lines that name a step and something else, as in ``step:50/70 val_loss:3.5``.

    From the first of those, or from a heading such as Keras's ``Epoch 3/10``, a line without a
    step has the latest one. What comes before may be the script's own source.
    """
    steps = {step.lower()} if step else set(STEP_NAMES)
    latest: dict[str, Cell] = {}
    for number, line in enumerate(lines, 1):
        cells = dict(_pairs(_ASIDES.sub("", line[:_LONGEST_LINE]), steps))
        own = {name: cell for name, cell in cells.items() if name.lower() in steps}
        if own and (latest or len(own) < len(cells)):
            latest = latest | own
        if latest and cells and line.endswith("\n"):
            yield number, (latest | cells).items()
        elif latest and cells:
            log.remarks.append(f"Line {number} may be cut short, and is left out.")


def _pairs(line: str, steps: set[str]) -> Iterator[tuple[str, Cell]]:
    seen = Counter[str]()
    for match in _PAIR.finditer(line):
        name, last = match["name"], match["name"].rpartition(" ")[2]
        if last.lower() in steps or "_" in last or "/" in last:  # the words before it are no part
            name = last
        if name.lower() not in steps and _MORE.match(line, match.end()):
            continue
        seen[name] += 1
        suffix = f" ({seen[name]})" if seen[name] > 1 else ""  # as for training, then validation
        yield name + suffix, match["value"].replace(",", "")
        if match["total"] and name.lower() in steps:
            yield f"total_{name.lower().removesuffix('s')}s", match["total"]
