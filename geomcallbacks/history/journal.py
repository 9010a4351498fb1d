"""Keeping a History in its file, through full disks, kills and resumes."""

import itertools
import posixpath
import time
import uuid
import zlib
from dataclasses import dataclass
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from geomcallbacks.credentials import redacted

from .encoding import HistoryError, encode, encode_header
from .files import (
    FILE_NAME,
    SIBLING_PREFIX,
    filesystem,
    full_path,
    is_unsupported,
    is_written,
    read_file,
    replace_file,
)
from .history import History

_UPLOAD_INTERVAL = 30.0  # seconds; an object store can't append, so it gets the whole file


@dataclass(frozen=True)
class Bookmark:
    """Holds what a checkpoint keeps of a history: where it is, and how much of it came before."""

    run: str
    path: str | None
    records: int
    checksum: int
    unwritten: list[str]
    """The lines after those ``records`` that the file hadn't accepted yet."""

    @classmethod
    def of(cls, history: History) -> "Bookmark":
        """Makes the bookmark of a history without a file, which it then holds whole."""
        return cls(history.run, None, 0, 0, [encode(entry) for entry in history.entries])


class Journal:
    """Appends a history's new entries to a file in ``folder`` that no other run writes to.

    A resumed run takes over its file, and gives it a new header. If the file was in use, as by
    another resume from the same checkpoint, that one sees the header and moves to a subfolder.
    """

    def __init__(self, history: History, folder: str) -> None:
        self._history, self._url = history, folder
        self._appends = "://" not in folder or folder.startswith("file://")
        """Until the folder turns out to be a mounted bucket."""
        self._path: str | None = None
        self._header = encode_header(history.run).encode()
        self._records = self._checksum = self._size = 0
        self._uploaded_at = -_UPLOAD_INTERVAL

    def write(self, final: bool = False) -> None:
        """Raises if the file refuses, and makes up for it on the next call."""
        if not (self._appends or final or time.monotonic() > self._uploaded_at + _UPLOAD_INTERVAL):
            return
        self._uploaded_at = time.monotonic()
        self._fs, folder = filesystem(self._url)
        lines = self._unwritten()
        text = "".join(lines).encode()
        if not (self._path and self._appends and self._append(Path(self._path), text)):
            path = self._path if self._path and self._is_ours(self._path) else self._claim(folder)
            self._replace(path, content := self._content())
            self._path, self._size = path, len(content)
            self._history.path = full_path(self._url, path)
        self._records += len(lines)
        self._checksum = zlib.crc32(text, self._checksum)

    def bookmark(self) -> Bookmark:
        path = self._history.path and redacted(self._history.path)
        return Bookmark(self._history.run, path, self._records, self._checksum, self._unwritten())

    def _unwritten(self) -> list[str]:
        return [encode(entry) for entry in self._history.entries[self._records :]]

    def _content(self) -> bytes:
        return self._header + "".join(map(encode, self._history.entries)).encode()

    def _append(self, path: Path, text: bytes) -> bool:
        """Appends to the file, or returns False if that has to be written whole."""
        try:
            with path.open("r+b") as file:
                if file.readline() != self._header:
                    return False
                file.seek(self._size)  # over whatever a failed write left
                file.write(text)
        except OSError as error:
            self._appends = not is_unsupported(error)
            if self._appends and not isinstance(error, FileNotFoundError):
                raise
            return False
        self._size += len(text)
        return True

    def _is_ours(self, path: str) -> bool:
        self._fs.invalidate_cache(posixpath.dirname(path))
        if not is_written(self._fs, path):
            return True
        with self._fs.open(path) as file:
            return bool(file.readline() == self._header)

    def _claim(self, folder: str) -> str:
        """Picks a path. A run that has lost its file takes over none, or two would take turns."""
        suffixes = (self._history.run[:8], uuid.uuid4().hex[:12])
        for place in (folder, *(f"{folder}/{SIBLING_PREFIX}{suffix}" for suffix in suffixes)):
            path = f"{place}/{FILE_NAME}"
            if self._is_ours(path) or (self._path is None and self._take_over(path)):
                return path
        raise FileExistsError(f"Other runs hold every place for a history in {folder}.")

    def _take_over(self, path: str) -> bool:
        """Continues this run's own file, and sets aside what it has beyond the checkpoint."""
        try:
            header, lines = read_file(full_path(self._url, path))
        except HistoryError:
            return False
        if header.run != self._history.run:
            return False
        if lines != [encode(entry) for entry in self._history.entries[: len(lines)]]:
            content, stem = self._fs.cat_file(path), path.removesuffix(".jsonl")
            for aside in (f"{stem}.superseded-{n}.jsonl" for n in itertools.count(1)):
                if not self._fs.exists(aside) or content.startswith(self._fs.cat_file(aside)):
                    self._replace(aside, content)
                    break
        return True

    def _replace(self, path: str, content: bytes) -> None:
        self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        if isinstance(self._fs, LocalFileSystem):
            replace_file(Path(path), content)
        else:
            self._fs.pipe_file(path, content)
