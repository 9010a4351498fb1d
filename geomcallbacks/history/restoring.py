"""Finding a run's earlier records again, from the bookmark in its checkpoint."""

import posixpath
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from geomcallbacks.credentials import with_password

from . import topics
from .encoding import decode
from .entries import Info
from .files import SIBLING_PREFIX, filesystem, full_path, read_file, read_header
from .history import History
from .journal import Bookmark


def restore(bookmark: Bookmark, folders: Sequence[str]) -> History | None:
    """Rebuilds the history as it was at a bookmark, from its own file or one in ``folders``."""
    own = [posixpath.dirname(with_password(bookmark.path, folders))] if bookmark.path else []
    versions = [found for folder in own for found in _versions_beside(folder)]
    files = list(_lines_of_run(bookmark.run, dict.fromkeys([*own, *folders, *versions])))
    for lines in [*files, []]:
        before = lines[: bookmark.records]
        if zlib.crc32("".join(before).encode()) == bookmark.checksum:
            history = History(map(decode, before + bookmark.unwritten), bookmark.run)
            for info in _alerts(files):
                if info.data not in [known.data for known in history.info(topics.ALERT)]:
                    history.add(info)
            return history
    return None


def _alerts(files: list[list[str]]) -> Iterator[Info]:
    """Returns the alerts, which outlive a return to a checkpoint since they can't be unsent."""
    for line in (line for lines in files for line in lines if topics.ALERT in line):
        with suppress(ValueError):  # torn
            if isinstance(entry := decode(line), Info) and entry.topic == topics.ALERT:
                yield entry


def _lines_of_run(run: str, folders: Iterable[str]) -> Iterator[list[str]]:
    for path, name in (entry for folder in folders for entry in _listing(folder)):
        if name.startswith(SIBLING_PREFIX):
            yield from _lines_of_run(run, [path])
        elif name.startswith("geometry.") and name.endswith(".jsonl"):
            with suppress(OSError, ValueError):
                if read_header(path).run == run:
                    yield read_file(path)[1]


def _versions_beside(folder: str) -> list[str]:
    """Lists the ``version_N`` folders that earlier resumes may have left."""
    if not posixpath.basename(folder).startswith("version_"):
        return []
    return [p for p, name in _listing(posixpath.dirname(folder)) if name.startswith("version_")]


def _listing(folder: str) -> list[tuple[str, str]]:
    try:
        fs, inside = filesystem(folder)
        paths = sorted(each["name"] for each in fs.ls(inside, detail=True))  # or FTP's are bare
    except Exception:  # gone, or on a store that can't be reached here
        return []
    return [(full_path(folder, path), posixpath.basename(path)) for path in paths]
