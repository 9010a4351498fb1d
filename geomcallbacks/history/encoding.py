"""The format of ``geometry.jsonl``: a header, then one entry a line."""

import base64
import json
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from geomcallbacks.credentials import redacted
from geomcallbacks.notes import PLAIN, Note, NoteKind, Reason

from .entries import Curve, Entry, Event, Info, Measurement

FORMAT = "geomcallbacks-history"
FORMAT_VERSION = 1

_TYPES: dict[str, type[Entry]] = {
    kind.__name__.lower(): kind for kind in (Measurement, Curve, Event, Info)
}


class HistoryError(ValueError):
    """Raised when a history can't be found or read. The message says why."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redacted(str(message)))


@dataclass(frozen=True)
class Header:
    run: str
    created: float
    """When this file was begun. A resumed run has a newer file with the same ``run``."""


class NoteTable:
    """Knows the reasons behind the texts of a history's notes, from its ``notes`` entries.

    Such an entry lists the notes that are new, and describes a kind only where it is new too.
    """

    def __init__(self) -> None:
        self.by_text: dict[str, Note] = {}
        self._kinds: dict[str, NoteKind] = {}

    def describe(self, notes: Iterable[str]) -> list[list[dict[str, Any]]]:
        """Returns what an entry has to list for these notes. Plain text needs nothing."""
        kinds, listed = dict(self._kinds), list[list[dict[str, Any]]]()
        for note in dict.fromkeys(
            n for n in notes if isinstance(n, Note) and n not in self.by_text
        ):
            if any(kind != PLAIN for kind, _ in note.reasons):
                listed.append([])
                for kind, figures in note.reasons:
                    known = kinds.get(kind.code) == kind
                    listed[-1].append(
                        ({"code": kind.code} if known else vars(kind)) | {"figures": figures}
                    )
                    kinds[kind.code] = kind
        return listed

    def read(self, listed: list[list[dict[str, Any]]]) -> None:
        for reasons in listed:
            # A note stays plain text if the line that described its kind is damaged or deleted.
            with suppress(LookupError, TypeError, ValueError):
                note = Note(*map(self._reason, reasons))
                self.by_text[note] = note

    def _reason(self, fields: dict[str, Any]) -> Reason:
        code = fields["code"]
        if "text" in fields:
            text, remedy, inline = fields["text"], fields["remedy"], fields["inline"]
            self._kinds[code] = NoteKind(code, text, remedy, inline=inline)
        return Reason(self._kinds[code], fields["figures"])


def encode_header(run: str) -> str:
    return _line({"format": FORMAT, "version": FORMAT_VERSION, "run": run, "created": time.time()})


def encode(entry: Entry) -> str:
    fields = {name: value for name, value in vars(entry).items() if value is not None}
    return _line({"type": type(entry).__name__.lower(), **fields})


def packed(values: ArrayLike, dtype: str) -> str:
    """Returns numbers as base64, for an entry that has too many to spell out."""
    return base64.b64encode(np.asarray(values, dtype).tobytes()).decode()


def unpacked(text: str, dtype: str) -> NDArray[np.float64]:
    return np.frombuffer(base64.b64decode(text), dtype).astype(np.float64)


def _line(fields: dict[str, Any]) -> str:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False) + "\n"


def decode_header(line: str, path: str) -> Header:
    try:
        fields = json.loads(line)
        version = int(fields["version"]) if fields["format"] == FORMAT else None
        header = Header(fields["run"], float(fields["created"]))
    except (ValueError, KeyError, TypeError):
        version = None
    if version is None:
        raise HistoryError(
            f"{path} doesn't begin with the header of a geomcallbacks history. "
            "Give the geometry.jsonl that the callbacks wrote, as UTF-8."
        )
    if version > FORMAT_VERSION:
        raise HistoryError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade geomcallbacks."
        )
    return header


def decode(line: str) -> Entry:
    """Raises ``ValueError`` for anything but a whole entry."""
    try:
        fields = json.loads(line)
        entry = _TYPES[fields.pop("type")](**fields)
        numbers = entry.values.values() if isinstance(entry, Measurement) else ()
        if isinstance(entry.step, int) and all(isinstance(x, int | float | None) for x in numbers):
            return entry
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"not an entry ({error})") from error
    raise ValueError("a step or a value is not a number")


def decode_entries(lines: list[str], path: str) -> list[Entry]:
    """Decodes a file's lines after the header. A writer may have died in the last one."""
    entries = []
    for index, line in enumerate(lines):
        try:
            if line.strip():
                entries.append(decode(line))
        except ValueError as error:
            if any(rest.strip() for rest in lines[index + 1 :]):
                raise HistoryError(
                    f"Line {index + 2} of {path} is damaged: {error}. "
                    "Delete that line to read the rest."
                ) from error
            warnings.warn(
                f"The last line of {redacted(path)} is cut short or damaged, and was left out.",
                stacklevel=4,
            )
    return entries
