"""A run's history on disk and in checkpoints."""

import posixpath
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from geomcallbacks.console import Console
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, Info
from geomcallbacks.history.journal import Bookmark, Journal
from geomcallbacks.history.restoring import restore
from geomcallbacks.interrupts import signals_deferred

from .host import Host

STATE_VERSION = 1
_ADVICE = "It is kept in memory and in checkpoints, and will be written once the folder accepts it."


class Archive:
    """Every rank holds the history, and the first one writes it."""

    def __init__(self, console: Console, history: History | None = None) -> None:
        self.history, self._console = history or History(), console
        self.folder: str | None = None
        self._journal: Journal | None = None
        self._bookmark: Bookmark | None = None

    def load_state(self, state: Mapping[str, Any]) -> None:
        if state["version"] > STATE_VERSION:
            raise SetupError(
                f"The checkpoint's geomcallbacks state has version {state['version']}, and this "
                f"release reads up to {STATE_VERSION}. Upgrade geomcallbacks."
            )
        self._bookmark = Bookmark(**state["history"]) if state["history"] else None

    def state(self, is_first_rank: bool) -> dict[str, Any]:
        """Builtins only, so that the checkpoint loads where this package isn't installed."""
        self.write()
        bookmark = self._journal.bookmark() if self._journal else self._bookmark
        if bookmark is None and is_first_rank:
            bookmark = Bookmark.of(self.history)
        return {"version": STATE_VERSION, "history": bookmark and asdict(bookmark)}

    def open(self, folder: str | None, host: Host) -> None:
        """Carry over the records before a loaded checkpoint, and then write to ``folder``."""
        self.folder = folder
        restored = self._restore(host.checkpoint) if host.ranks.is_first else None
        if restored := host.ranks.from_first(restored):
            self.history, self._journal = restored, None
        self._bookmark = None
        if folder is not None and self._journal is None:
            self._journal = Journal(self.history, folder)

    def note(self, step: int, topic: str, data: dict[str, Any]) -> None:
        """Record facts about the run, unless they are the latest on their topic already."""
        if [info.data for info in self.history.info(topic)[-1:]] != [data]:
            self.history.add(Info(step, topic, data))

    def write(self, final: bool = False) -> None:
        if self._journal is not None:
            # A handler that saves a checkpoint would begin a write in the midst of this one.
            with signals_deferred(), self._console.guarded("Writing the history", advice=_ADVICE):
                self._journal.write(final)

    def _restore(self, checkpoint: str | None) -> History | None:
        if (bookmark := self._bookmark) is None:
            return None
        nearby = [self.folder] if self.folder else []
        if checkpoint:  # the run's folder may have been moved, with its checkpoints in it
            nearby += [parent := posixpath.dirname(checkpoint), posixpath.dirname(parent)]
        if (history := restore(bookmark, nearby)) is None:
            self._console.warn_once(
                "restore",
                f"The {bookmark.records} earlier records of this run are gone from "
                f"{bookmark.path}, so its history starts again here. To keep them, put that file "
                "beside the checkpoint and resume again.",
            )
        return history
