"""Finding and reading history files, on any fsspec filesystem."""

import errno
import io
import os
import posixpath
import uuid
import warnings
from contextlib import suppress
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from geomcallbacks.credentials import MASK, redacted

from .encoding import Header, HistoryError, decode_header

FILE_NAME = "geometry.jsonl"
SIBLING_PREFIX = "geometry-"
"""A run whose folder is taken by another gets a subfolder with this prefix."""

PathLike = str | os.PathLike[str]

_REFUSALS = {errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_REFUSALS |= {errno.EPERM, errno.ESPIPE, errno.EXDEV}


def filesystem(path: PathLike) -> tuple[AbstractFileSystem, str]:
    # Not for local paths: url_to_fs would read "::" in a folder's name as a chain of protocols.
    if "://" in (path := os.fspath(path)):
        fs, inside = url_to_fs(path.replace(f":{MASK}@", "@"))  # fsspec may be told the password
        return fs, inside
    local = LocalFileSystem()
    return local, local._strip_protocol(path)


def full_path(url: PathLike, path: str) -> str:
    """Returns the URL of a ``path`` in ``url``'s filesystem, with the host, which fsspec drops."""
    fs, inside = filesystem(url)
    if isinstance(fs, LocalFileSystem):
        return path
    url, inside = os.fspath(url).rstrip("/"), inside.rstrip("/")
    found = url.removesuffix(inside) + path
    return found if url.endswith(inside) and "://" in found else fs.unstrip_protocol(path)


def replace_file(path: Path, content: bytes) -> None:
    """Writes in one move where the folder allows, so that no reader or kill finds half a file."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        draft.write_bytes(content)
        try:
            draft.replace(path)
        except OSError as error:
            if not is_unsupported(error):
                raise
            path.write_bytes(content)
    finally:
        with suppress(OSError):
            draft.unlink()


def is_unsupported(error: OSError) -> bool:
    """Whether a mounted bucket refused to seek, append or rename. A full disk is different."""
    return isinstance(error, io.UnsupportedOperation) or error.errno in _REFUSALS


def is_written(fs: AbstractFileSystem, path: str) -> bool:
    """Whether a file has content. A kill may leave an empty one, which holds no run."""
    return bool(fs.isfile(path) and fs.size(path))


def read_file(path: str) -> tuple[Header, list[str]]:
    """Returns a history's header and its other lines."""
    fs, inside = filesystem(path)
    with fs.open(inside, "rt", encoding="utf-8-sig", errors="replace") as file:
        return decode_header(file.readline(), path), list(file)


def read_header(path: str) -> Header:
    fs, inside = filesystem(path)
    with fs.open(inside, "rt", encoding="utf-8-sig", errors="replace") as file:
        return decode_header(file.readline(), path)


def find_runs(folder: PathLike) -> list[str]:
    """Finds every run's history under a folder. A resumed run counts once, by its newest file."""
    fs, inside = filesystem(folder)
    paths = [full_path(folder, p) for p in fs.find(inside) if posixpath.basename(p) == FILE_NAME]
    headers = {}
    for path in paths:
        with suppress(HistoryError):  # a run killed before its header was written
            headers[path] = read_header(path)
    by_age = sorted(headers, key=lambda path: headers[path].created)

    def identity(path: str) -> tuple[str, str]:
        """Names a run. Two resumes from one checkpoint into one folder are two runs."""
        parent, name = posixpath.split(posixpath.dirname(path))
        above = headers.get(f"{parent}/{FILE_NAME}") if name.startswith(SIBLING_PREFIX) else None
        return headers[path].run, path if above and above.run == headers[path].run else ""

    return sorted({identity(path): path for path in by_age}.values())


def locate(path: PathLike) -> str:
    """Finds the one history that a file or folder stands for."""
    fs, inside = filesystem(path)
    if fs.isfile(inside):
        return full_path(path, inside)
    if not fs.isdir(inside):
        raise HistoryError(f"There is no file or folder {os.fspath(path)}.")
    if is_written(fs, direct := f"{inside}/{FILE_NAME}"):
        names = map(posixpath.basename, fs.ls(inside, detail=False))
        if others := [name for name in names if name.startswith(SIBLING_PREFIX)]:
            warnings.warn(
                f"Reading the first run in {redacted(os.fspath(path))}. Later runs are in its "
                f"subfolders: {', '.join(sorted(others))}.",
                stacklevel=3,
            )
        return full_path(path, direct)
    runs = find_runs(path)
    if len(runs) == 1:
        return runs[0]
    if not runs:
        raise HistoryError(
            f"There is no {FILE_NAME} under {os.fspath(path)}. Give the log folder of a run that "
            "had the callbacks."
        )
    listed = "\n  ".join(runs[:20])
    raise HistoryError(f"{os.fspath(path)} holds {len(runs)} runs. Choose one:\n  {listed}")
