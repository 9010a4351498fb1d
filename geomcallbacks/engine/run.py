"""What the engine's parts share: where training stands, the console, and the run's history."""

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
from geomcallbacks.model import Ranks

from .adapter import Loop, StepInfo

STATE_VERSION = 1
_ADVICE = "It is kept in memory and in checkpoints, and will be written once the folder accepts it."


class Run:
    """Holds a run's history on every rank, and writes it on the first.

    Attributes:
        now: What the adapter said last.
        folder: Where the history is written, if anywhere.
        is_watched: Whether it has a ``TrainingHealth``.
    """

    def __init__(self, loop: Loop, ranks: Ranks) -> None:
        self.loop, self.ranks, self.console = loop, ranks, Console(ranks.is_first)
        self.now, self.history = StepInfo(0), History()
        self.folder: str | None = None
        self.is_watched = False
        self._journal: Journal | None = None
        self._bookmark: Bookmark | None = None
        self._checkpoint: str | None = None

    def follow(self, earlier: "Run") -> None:
        """Goes on with the history of an earlier run, in the same file."""
        self.history, self._journal = earlier.history, earlier._journal

    def load_state(self, state: Mapping[str, Any] | None, checkpoint: str | None) -> None:
        """Drops the history. ``open`` then brings back the records before that checkpoint."""
        if state and state["version"] > STATE_VERSION:
            raise SetupError(
                f"The checkpoint's geomcallbacks state has version {state['version']}, and this "
                f"release reads up to {STATE_VERSION}. Upgrade geomcallbacks."
            )
        self.history, self._journal, self._checkpoint = History(), None, checkpoint
        self._bookmark = Bookmark(**state["history"]) if state and state["history"] else None

    def state(self) -> dict[str, Any]:
        """Returns builtins only, so that a checkpoint loads where this package isn't installed."""
        self.write()
        bookmark = self._journal.bookmark() if self._journal else self._bookmark
        if bookmark is None and self.ranks.is_first:
            bookmark = Bookmark.of(self.history)
        return {"version": STATE_VERSION, "history": bookmark and asdict(bookmark)}

    def open(self, folder: str | None) -> None:
        """Carries over the records before a loaded checkpoint, and begins to write to a folder."""
        self.folder = folder
        restored = self._restore() if self.ranks.is_first else None
        if restored := self.ranks.from_first(restored):
            self.history, self._journal = restored, None
        self._bookmark = None
        if folder is not None and self._journal is None:
            self._journal = Journal(self.history, folder)

    def record_facts(self, topic: str, data: dict[str, Any], step: int | None = None) -> None:
        """Adds facts about the run to the history, unless they are the latest on their topic."""
        if [info.data for info in self.history.info(topic)[-1:]] != [data]:
            self.history.add(Info(self.now.step if step is None else step, topic, data))

    def write(self, final: bool = False) -> None:
        if self._journal is not None:
            # A handler that saves a checkpoint would begin a write in the midst of this one.
            with signals_deferred(), self.console.guarded("Writing the history", advice=_ADVICE):
                self._journal.write(final)

    def _restore(self) -> History | None:
        if (bookmark := self._bookmark) is None:
            return None
        nearby = [self.folder] if self.folder else []
        if self._checkpoint:  # the run's folder may have been moved, with its checkpoints in it
            nearby += [parent := posixpath.dirname(self._checkpoint), posixpath.dirname(parent)]
        if (history := restore(bookmark, nearby)) is None:
            self.console.warn_once(
                "restore",
                f"The {bookmark.records} earlier records of this run are gone from "
                f"{bookmark.path}, so its history starts again here. To keep them, put that file "
                "beside the checkpoint and resume again.",
            )
        return history
