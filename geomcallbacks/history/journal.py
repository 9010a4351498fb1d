"""Keeping a History in its file, through full disks, kills and resumes."""

import itertools
import time
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from .encoding import HistoryError, encode, encode_header
from .files import (
    FILE_NAME,
    SIBLING_PREFIX,
    filesystem,
    full_path,
    is_unsupported,
    read_file,
    replace_file,
)
from .history import History

_UPLOAD_INTERVAL = 30.0  # seconds; an object store can't append, so it gets the whole file


@dataclass(frozen=True)
class Bookmark:
    """What a checkpoint keeps of a history: where it is, and how much of it came before."""

    run: str
    path: str | None
    records: int
    checksum: int
    unwritten: list[str]
    """The lines after those ``records`` that the file hadn't accepted yet."""

    @classmethod
    def of(cls, history: History) -> "Bookmark":
        """For a history without a file, which it then holds whole."""
        return cls(history.run, None, 0, 0, [encode(entry) for entry in history.entries])


class Journal:
    """Appends a history's new entries to a file in ``folder`` that no other run writes to."""

    def __init__(self, history: History, folder: str) -> None:
        self._history = history
        self._url, (self._fs, self._folder) = folder, filesystem(folder)
        self._appends = isinstance(self._fs, LocalFileSystem)
        """Until the folder turns out to be a mounted bucket."""
        self._path: str | None = None
        self._header = encode_header(history.run)
        self._records = self._checksum = self._size = 0
        self._uploaded_at = -_UPLOAD_INTERVAL

    def write(self, final: bool = False) -> None:
        """Raises ``OSError`` if the file refuses, and makes up for it on the next call."""
        lines = self._unwritten()
        if self._path is None:
            self._path = self._claim()
            self._history.path = full_path(self._url, self._path)
        text = "".join(lines).encode()
        if self._appends:
            try:
                self._append(Path(self._path), text)
            except OSError as error:
                if not is_unsupported(error):
                    raise
                self._appends = False
        if not self._appends:
            if not final and time.monotonic() < self._uploaded_at + _UPLOAD_INTERVAL:
                return
            self._uploaded_at = time.monotonic()
            self._fs.pipe_file(self._path, self._content())
        self._records += len(lines)
        self._checksum = zlib.crc32(text, self._checksum)

    def bookmark(self) -> Bookmark:
        history = self._history
        return Bookmark(history.run, history.path, self._records, self._checksum, self._unwritten())

    def _unwritten(self) -> list[str]:
        return [encode(entry) for entry in self._history.entries[self._records :]]

    def _content(self) -> bytes:
        return (self._header + "".join(map(encode, self._history.entries))).encode()

    def _append(self, path: Path, text: bytes) -> None:
        if self._size and path.exists():
            with path.open("r+b") as file:
                file.seek(self._size)  # over whatever a failed write left
                file.write(text)
            self._size += len(text)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content := self._content())
            self._size = len(content)

    def _claim(self) -> str:
        suffixes = (self._history.run[:8], uuid.uuid4().hex[:12])
        for folder in (self._folder, *(f"{self._folder}/{SIBLING_PREFIX}{s}" for s in suffixes)):
            self._fs.makedirs(folder, exist_ok=True)
            path = f"{folder}/{FILE_NAME}"
            if self._create(path) or self._take_over(path):
                return path
        raise FileExistsError(f"Other runs hold every place for a history in {self._folder}.")

    def _create(self, path: str) -> bool:
        if not isinstance(self._fs, LocalFileSystem):
            return not self._fs.exists(path)
        try:
            Path(path).open("xb").close()  # atomic, for runs that start together
        except FileExistsError:
            return False
        return True

    def _take_over(self, path: str) -> bool:
        """Continue this run's own file. What it has beyond the checkpoint is set aside."""
        try:
            header, lines = read_file(full_path(self._url, path))
        except HistoryError:
            return False
        if header.run != self._history.run:
            return False
        if lines != [encode(entry) for entry in self._history.entries[: len(lines)]]:
            stem = path.removesuffix(".jsonl")
            names = (f"{stem}.superseded-{n}.jsonl" for n in itertools.count(1))
            aside = next(name for name in names if not self._fs.exists(name))
            self._fs.pipe_file(aside, self._fs.cat_file(path))
        return True
