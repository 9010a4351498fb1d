"""Everything that was recorded about one run."""

import difflib
import itertools
import math
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from geomcallbacks.credentials import Secret, redacted

from . import topics
from .encoding import NoteTable, decode_entries
from .entries import Curve, Entry, Event, Info, Measurement
from .files import PathLike, locate, read_file

if TYPE_CHECKING:
    import pandas as pd


class History:
    """Holds a run's ``(key, step, value)`` records with their notes, and its curves and events.

    Attributes:
        run: The run's id, which a resume keeps.
        path: Its ``geometry.jsonl``, if it has one.
        entries: Everything, in the order in which it was recorded.
        events: What ``PhaseDetector`` found.

    Examples:
        >>> history = History([Measurement(0, {"rankme/val": 9.0})])
        >>> history.add(Measurement(10, {"rankme/val": None}, {"rankme/val": "out of memory"}))
        >>> history.series("rankme/val"), history.notes("rankme/val")
        (([0], [9.0]), {10: 'out of memory'})
    """

    def __init__(self, entries: Iterable[Entry] = (), run: str | None = None) -> None:
        self.run = run or uuid.uuid4().hex
        self.path: str | None = None
        self.entries: list[Entry] = []
        self.events: list[Event] = []
        self._by_key: defaultdict[str, list[Measurement]] = defaultdict(list)
        self._curves: defaultdict[str, list[Curve]] = defaultdict(list)
        self._info: defaultdict[str, list[Info]] = defaultdict(list)
        self._baseline_at: dict[str, int] = {}
        self._notes = NoteTable()
        for entry in entries:
            self.add(entry)

    @classmethod
    def load(cls, path: PathLike) -> "History":
        """Reads a ``geometry.jsonl``, or the one in or under a folder. Its run may be live."""
        found = locate(path)
        header, lines = read_file(found)
        history = cls(decode_entries(lines, found), header.run)
        history.path = found
        return history

    def add(self, entry: Entry) -> None:
        """Appends an entry in memory, after an ``Info`` that describes any notes that are new."""
        if isinstance(entry, Measurement) and (new := self._notes.describe(entry.notes.values())):
            self.add(Info(entry.step, topics.NOTES, {"notes": new}))
        self.entries.append(entry)
        if isinstance(entry, Measurement):
            for key, text in entry.notes.items():
                entry.notes[key] = self._notes.by_text.get(text) or str(text)
            for key in entry.values:
                self._by_key[key].append(entry)
        elif isinstance(entry, Curve):
            self._curves[entry.key].append(entry)
        elif isinstance(entry, Info):
            self._info[entry.topic].append(entry)
            if entry.topic == topics.NOTES:
                self._notes.read(entry.data.get("notes", []))
            for key in entry.data["reasons"] if entry.topic == topics.BASELINE else ():
                self._baseline_at[key] = len(self._by_key.get(key, ()))
        else:
            self.events.append(entry)

    def __contains__(self, key: str) -> bool:
        return key in self._by_key

    def __repr__(self) -> str:
        path = self.path and redacted(self.path)
        return f"<History of {len(self._by_key)} keys and {len(self.events)} events at {path}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"path": Secret.around(self.path)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, path=state["path"] and os.fspath(state["path"]))

    def keys(self) -> list[str]:
        """Returns every key that has a value or a gap, in the order of first appearance."""
        return list(self._by_key)

    def series(self, key: str) -> tuple[list[int], list[float]]:
        """Returns the steps and values of a key. Gaps are left out."""
        found = [
            (entry.step, value)
            for entry in self._known(key)
            if (value := entry.values[key]) is not None
        ]
        return [step for step, _ in found], [value for _, value in found]

    def notes(self, key: str) -> dict[int, str]:
        """Returns why a key has a gap or why its value is in doubt, by step."""
        return {each.step: str(each.notes[key]) for each in self._known(key) if key in each.notes}

    def first(self, key: str) -> tuple[int, float] | None:
        """Returns the earliest step and value of a key, if it has any."""
        return _first_value(key, self._by_key.get(key, []))

    def last(self, key: str) -> tuple[int, float] | None:
        """Returns the latest step and value of a key, if it has any."""
        return _first_value(key, reversed(self._by_key.get(key, [])))

    def baseline(self, key: str) -> tuple[int, float] | None:
        """Returns the earliest step and value of a key since a resume last changed its meaning."""
        return _first_value(
            key, itertools.islice(self._by_key.get(key, []), self._since(key), None)
        )

    def last_comparable(self, key: str) -> tuple[int, float] | None:
        """Returns a key's latest step and value, unless a resume has since changed its meaning."""
        entries = self._by_key.get(key, [])
        return _first_value(
            key, itertools.islice(reversed(entries), len(entries) - self._since(key))
        )

    def last_step(self, key: str) -> int | None:
        """Returns the latest step at which a key has a value or a gap."""
        return self._by_key[key][-1].step if key in self._by_key else None

    def measurements(self, key: str) -> list[Measurement]:
        """Returns the entries that have a value or a gap for a key."""
        return list(self._by_key.get(key, []))

    def curve_keys(self) -> list[str]:
        """Returns every key that has a curve."""
        return list(self._curves)

    def curves(self, key: str) -> list[Curve]:
        """Returns the curves of a key, in the order in which they were recorded."""
        return list(self._curves.get(key, []))

    def info(self, topic: str) -> list[Info]:
        """Returns the facts of one topic, such as ``"detector"``, with the latest last."""
        return list(self._info.get(topic, []))

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row for each record, with its key, step, value (NaN for a gap) and note."""
        import pandas as pd

        rows = [
            (key, entry.step, math.nan if value is None else value, note and str(note))
            for entry in self.entries
            if isinstance(entry, Measurement)
            for key, value in entry.values.items()
            for note in [entry.notes.get(key)]
        ]
        return pd.DataFrame(rows, columns=["key", "step", "value", "note"])

    def _since(self, key: str) -> int:
        return self._baseline_at.get(key, 0)

    def _known(self, key: str) -> list[Measurement]:
        if key not in self._by_key:
            near = difflib.get_close_matches(key, self._by_key, n=5, cutoff=0.4)
            raise KeyError(f"The history has no key {key!r}. The nearest in keys(): {near}.")
        return self._by_key[key]


def _first_value(key: str, entries: Iterable[Measurement]) -> tuple[int, float] | None:
    for entry in entries:
        if (value := entry.values[key]) is not None:
            return entry.step, value
    return None
