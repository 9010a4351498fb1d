"""A run's history on disk and in checkpoints."""

import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from geomcallbacks.console import Console, describe_error
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History
from geomcallbacks.history.journal import Bookmark, Journal
from geomcallbacks.history.restoring import restore
from geomcallbacks.model.ranks import Ranks

STATE_VERSION = 1


class Archive:
    """Every rank holds the history, and the first one writes it."""

    def __init__(self, console: Console) -> None:
        self.history = History()
        self._console = console
        self._journal: Journal | None = None
        self._bookmark: Bookmark | None = None

    def load_state(self, state: Mapping[str, Any]) -> None:
        if state["version"] > STATE_VERSION:
            raise SetupError(
                f"The checkpoint's geomcallbacks state has version {state['version']}, and this "
                f"release reads up to {STATE_VERSION}. Upgrade geomcallbacks."
            )
        self._bookmark = Bookmark(**state["history"]) if state["history"] else None

    def state(self) -> dict[str, Any]:
        """Builtins only, so that the checkpoint loads where this package isn't installed."""
        self.write()
        bookmark = self._journal.bookmark() if self._journal else self._bookmark
        return {"version": STATE_VERSION, "history": bookmark and asdict(bookmark)}

    def open(self, folder: str | None, checkpoint: str | None, ranks: Ranks) -> None:
        """Carry over the records before a loaded checkpoint, and start writing to ``folder``."""
        if bookmark := self._bookmark:
            nearby = [folder] if folder else []
            if checkpoint:  # the run's folder may have been moved, with its checkpoints in it
                nearby += [parent := posixpath.dirname(checkpoint), posixpath.dirname(parent)]
            restored = self._restore(bookmark, nearby) if ranks.is_first else None
            self.history = ranks.from_first(restored) or History()
            self._journal = self._bookmark = None
        if folder is not None and self._journal is None:
            self._journal = Journal(self.history, folder)

    def write(self, final: bool = False) -> None:
        try:
            if self._journal is not None:
                self._journal.write(final)
        except Exception as error:  # remote filesystems raise errors of their own
            self._console.warn_once(
                "write",
                f"Can't write the history ({describe_error(error)}). It is kept in memory and in "
                "checkpoints, and will be written once the folder accepts it.",
            )

    def _restore(self, bookmark: Bookmark, folders: Iterable[str]) -> History | None:
        history = restore(bookmark, folders)
        if history is None:
            self._console.warn_once(
                "restore",
                f"The {bookmark.records} earlier records of this run are gone from "
                f"{bookmark.path}, so its history starts again here. To keep them, put that file "
                "beside the checkpoint and resume again.",
            )
        return history
