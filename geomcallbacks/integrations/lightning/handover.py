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

    _history: History | None = None

    def __init__(self) -> None:
        self._name = f"geomcallbacks-{uuid.uuid4().hex}"
        _ORIGINALS[self._name] = self

    def __getstate__(self) -> dict[str, str]:
        return {"_name": self._name}

    def share(self, history: History) -> None:
        """Gives a copy's history to the original, if that is in this process."""
        if (original := _ORIGINALS.get(self._name, self)) is not self:
            original._history = history

    def leave(self, history: History) -> None:
        """Its path is enough, unless it has none, or one with a password."""
        path = redacted(history.path or "")
        entries = () if path == history.path else history.entries
        lines = [history.run, path, *map(encode, entries)]
        with suppress(OSError):
            self._file.touch(0o600)
            self._file.write_text(json.dumps(lines), encoding="utf-8")

    def collect(self, folder: str) -> History | None:
        """The history of the latest run in workers. ``folder`` has the password for its path."""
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
        return Path(tempfile.gettempdir(), f"geomcallbacks-{uuid.UUID(self._name[-32:]).hex}")
