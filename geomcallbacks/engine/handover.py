"""Bringing a history back from a callback's copies: a library's, or a spawned worker's."""

import json
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from geomcallbacks.credentials import redacted, with_password
from geomcallbacks.history import History
from geomcallbacks.history.encoding import decode, encode

_ORIGINALS: "WeakValueDictionary[str, Handover]" = WeakValueDictionary()


class Handover:
    """Leads from a callback's copies to the original. A worker's goes through a private file."""

    def __init__(self, name: str | None = None) -> None:
        """Makes an original's, or with its ``name`` a copy's."""
        self.name = name or uuid.uuid4().hex
        self._history: History | None = None
        if name is None:
            _ORIGINALS[self.name] = self

    def share(self, history: History) -> None:
        """Gives a copy's history to the original, if that is in this process."""
        if (original := _ORIGINALS.get(self.name, self)) is not self:
            original._history = history

    def leave(self, history: History) -> None:
        """Stores a worker's history. Its path is enough, if it has one without a password."""
        path = redacted(history.path or "")
        entries = () if path == history.path else history.entries
        lines = [history.run, path, *map(encode, entries)]
        with suppress(OSError):
            self._file.touch(0o600)
            self._file.write_text(json.dumps(lines), encoding="utf-8")

    def collect(self, folder: str) -> History | None:
        """Returns the history of the copies' latest run. ``folder`` has its path's password."""
        try:
            run, path, *lines = json.loads(self._file.read_bytes())
        except (OSError, ValueError):
            return self._history
        self._file.unlink()
        self._history = (
            History.load(path) if path and not lines else History(map(decode, lines), run)
        )
        self._history.path = with_password(path, [folder]) or None
        return self._history

    @property
    def _file(self) -> Path:
        return Path(tempfile.gettempdir(), f"geomcallbacks-{uuid.UUID(self.name).hex}")
