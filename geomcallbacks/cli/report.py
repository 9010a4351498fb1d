"""``geomcallbacks report``: report.html for one run, or a comparison of several."""

import argparse
import posixpath
import sys
import warnings
from collections.abc import Iterator

from geomcallbacks.console import printable
from geomcallbacks.detection.forecast.model import as_forecaster
from geomcallbacks.detection.recorder import judged
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, Info, topics
from geomcallbacks.history.files import FILE_NAME, filesystem, locate
from geomcallbacks.logs import find_logs, is_history, read_runs
from geomcallbacks.reporting import write_report
from geomcallbacks.reporting.page import destination, is_report

from .detector_options import add_detector_arguments, keeps_settings, plan_detection, read_options

_COMPARISON = "comparison.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="DIR",
        help="a run's folder or any log that `replay` reads, or a folder with several runs",
    )
    parser.add_argument(
        "-o",
        "--out",
        metavar="FILE",
        help=f"default: report.html beside the history, or {_COMPARISON} here for several runs",
    )
    parser.add_argument(
        "--groups", nargs="+", metavar="GROUP", help="draw figures for these groups alone"
    )
    add_detector_arguments(parser)
    parser.add_argument("--horizon", type=int, help="the last step, which a forecast needs")


def run(options: argparse.Namespace) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            printable(str(message)), file=sys.stderr
        )
        paths = list(dict.fromkeys(path for given in options.runs for path in _logs_in(given)))
        histories = [each for path in paths for each in _histories(path, options)]
        out = options.out or (_report_beside(paths[0]) if len(histories) == 1 else _COMPARISON)
        try:
            _require_replaceable(out)
            written = write_report(histories, out, groups=options.groups)
        except OSError as error:
            reason = error.strerror or error
            raise OSError(f"Can't write {out} ({reason}). Choose a place with --out.") from error
    print(printable(f"Wrote {written}"))


def _logs_in(given: str) -> Iterator[str]:
    """Yields a folder's own run if it has one, and otherwise all those under it."""
    fs, inside = filesystem(given)
    yield from [locate(given)] if fs.isfile(f"{inside}/{FILE_NAME}") else find_logs(given)


def _report_beside(path: str) -> str:
    fs, inside = filesystem(path)
    return posixpath.join(path if fs.isdir(inside) else posixpath.dirname(path), "report.html")


def _require_replaceable(out: str) -> None:
    fs, inside = destination(out)
    if fs.isfile(inside) and (start := fs.cat_file(inside, end=2**16)) and not is_report(start):
        raise SetupError(f"{inside} exists, and is no report. Choose another name with --out.")


def _histories(path: str, options: argparse.Namespace) -> Iterator[History]:
    """Yields a log's histories. Ours keep their events unless the options change a setting."""
    if is_history(path) and keeps_settings(options):
        yield History.load(path)
        return
    for found in read_runs(path, read_options(options)):
        logged, plan = plan_detection(found, options)
        history = judged(logged.history, plan, as_forecaster(options.forecaster))
        if logged.remarks:
            print(printable(f"{logged.title}: {' '.join(logged.remarks)}"))
            history.add(Info(0, topics.READING, {"run": logged.name, "remarks": logged.remarks}))
        yield history
