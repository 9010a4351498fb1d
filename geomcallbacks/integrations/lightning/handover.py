"""Bringing a history back from spawned workers. Lightning returns the weights, not callbacks."""

import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from geomcallbacks.history import History


class Handover:
    """A private note that tells the parent's callback where its copy in a worker has written."""

    _history: History | None = None

    def __init__(self) -> None:
        self._name = f"geomcallbacks-{uuid.uuid4().hex}"

    def leave(self, history: History) -> None:
        with suppress(OSError):
            self._note.write_text(history.path or "", encoding="utf-8")

    def collect(self) -> History | None:
        """The history of the latest run in workers, if there was one."""
        try:
            path = self._note.read_text(encoding="utf-8")
        except OSError:
            return self._history
        self._note.unlink()
        self._history = History.load(path) if path else None
        return self._history

    @property
    def _note(self) -> Path:
        return Path(tempfile.gettempdir(), self._name)
