"""``report.html``: one file, with nothing to fetch."""

import os
import posixpath
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from geomcallbacks.console import spelled_out
from geomcallbacks.errors import SetupError
from geomcallbacks.history.files import PathLike, filesystem, full_path, replace_file

from .contents.comparison_page import comparison_contents
from .contents.explorer import explorer_of
from .contents.run_page import run_contents
from .plots.style import PHASES
from .runs import Runs, views_of
from .view import choose

FILE_NAME = "report.html"


def write_report(runs: Runs, path: PathLike, *, groups: Sequence[str] | None = None) -> str:
    """Writes the report on one run, or the comparison of several, and returns where it is.

    Args:
        runs: A ``History`` or a run's folder, several of them, or a mapping from names to them.
        path: The file, or an existing folder to put ``report.html`` in.
        groups: Those to draw figures for. By default each kind of figure is drawn for as many as
            keep the report quick to write. The overview and the tables have all groups anyway.
    """
    views = views_of(runs)
    known = dict.fromkeys(group for view in views.values() for group in view.catalog.groups)
    wanted: Iterable[str] = [groups] if isinstance(groups, str) else groups or ()
    chosen = [choose(known, group, "group")[0] for group in wanted]
    fs, inside = destination(path)
    fs.makedirs(posixpath.dirname(inside), exist_ok=True)
    if len(views) == 1:
        [(name, view)] = views.items()
        template, contents = "run.html", run_contents(name, view, chosen)
    else:
        template, contents = "comparison.html", comparison_contents(views, chosen)
    page = _render(template, contents | {"explorer": explorer_of(views)})
    if isinstance(fs, LocalFileSystem):
        _replace(Path(inside), page)
    else:
        fs.pipe_file(inside, page)
    return full_path(path, inside)


def destination(path: PathLike) -> tuple[AbstractFileSystem, str]:
    fs, inside = filesystem(path)
    if fs.isdir(inside) or os.fspath(path).endswith(("/", os.sep)):
        inside = posixpath.join(inside, FILE_NAME)
    if inside.endswith(".jsonl"):
        raise SetupError(f"{inside} is the name of a history. Write the report to an .html file.")
    return fs, inside


def is_report(start: bytes) -> bool:
    """Whether a file's first bytes are those of a report, of any release."""
    return start.startswith(b"<!DOCTYPE html>") and b'<p class="run">geomcallbacks report' in start


def _render(template: str, contents: dict[str, Any]) -> bytes:
    return _templates().get_template(template).render(contents, phase_colors=PHASES).encode()


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: spelled_out(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _replace(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(content)
    else:
        replace_file(path, content)
