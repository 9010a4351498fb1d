"""Tries the one line on real libraries, each used as its documentation teaches.

    python benchmarks/ecosystem.py [--env FOLDER] [NAME ...]

It installs the libraries in an environment of their own, in FOLDER, and prints a table. Each
set-up is trained twice, with and without ``geometry_suite()``. Its last RankMe is compared with
one worked out by hand, and its last held-out loss with the library's own.
"""

import argparse
import contextlib
import importlib
import io
import logging
import os
import subprocess
import sys
import tempfile
import venv
import warnings
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = """
    chemprop datasets diffusers lightly monai neuralforecast peft pytorch-forecasting
    pytorch-tabular sentence-transformers timm torch-geometric torchgeo torchvision trl
"""
FILES = "self_supervised forecasting molecules images graphs language wrappers"


def outcome(make):
    """Returns the cells of one set-up's row."""
    from libraries.kit import hand_rankme, seed, weights_of

    from geomcallbacks import MeasurementWarning, geometry_suite
    from geomcallbacks.detection.detector import EVENT_KINDS

    seed()
    (alone := make()).fit([])
    seed()
    case, suite = make(), geometry_suite()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MeasurementWarning)
        case.fit(suite)
    history, is_same = suite[0].history, weights_of(case.model) == weights_of(alone.model)
    warned = [str(each.message) for each in caught if each.category is MeasurementWarning]
    if not history.info("inferred"):
        return ["**none**", *[""] * 4, "yes" if is_same else "**no**", "", "; ".join(warned)]
    [facts] = history.info("inferred")[0].data["held_out"]
    group = facts["examples"].split()[0]
    ours = [history.last(f"{metric}/{group}") for metric in ("rankme", "heldout_loss")]
    own = [hand_rankme(case), case.loss and case.loss()]
    cells = [facts["forward"].partition("(")[0], facts["RankMe"]]
    for found, expected, tolerance in zip(ours, own, (case.noise / 3, case.noise), strict=True):
        agrees = found and expected and abs(found[1] / expected - 1) < max(1e-3, tolerance)
        shown = "none" if found is None else f"{found[1]:.4g}"
        cells.append(shown if agrees else f"**{shown}** for {expected and f'{expected:.4g}'}")
    scores = [name for name in ("accuracy", "r2") if f"heldout_{name}/{group}" in history]
    kinds = [event.kind for event in history.events]
    problems = [event for event in history.events if EVENT_KINDS[event.kind].is_problem]
    alarms = [
        f"{x.kind}: {x.message}" for x in problems if x.kind != "stalled" or "acquired" in kinds
    ]
    alarms += warned
    events = ", ".join(dict.fromkeys(kinds))
    return [*cells, ", ".join(scores), "yes" if is_same else "**no**", events, "; ".join(alarms)]


def run(names, is_verbose):
    from libraries.kit import SETUPS

    for file in FILES.split():
        importlib.import_module(f"libraries.{file}")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    columns = "Set-up|Step|Layer|RankMe|Loss|Score|Same weights|Events|Alarms and warnings"
    print(f"| {columns.replace('|', ' | ')} |\n{'|---' * 9}|")
    for name, make in SETUPS.items():
        if names and not any(each in name for each in names):
            continue
        quiet = contextlib.redirect_stdout(sys.stdout if is_verbose else io.StringIO())
        with tempfile.TemporaryDirectory() as folder, quiet:
            os.chdir(folder)
            try:
                cells = outcome(make)
            except Exception as error:
                if is_verbose:
                    raise
                cells = [f"**{type(error).__name__}**: {error}"[:300]]
            os.chdir(HERE)
        print(f"| {' | '.join([name, *cells])} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="parts of the names of the set-ups to run")
    parser.add_argument("--env", type=Path, default=HERE.parent / "build" / "ecosystem")
    parser.add_argument("--verbose", action="store_true", help="show what the runs print")
    options = parser.parse_args()
    if Path(sys.prefix).resolve() == options.env.resolve():
        return run(options.names, options.verbose)
    python = options.env / "bin" / "python"
    if not python.exists():
        venv.create(options.env, with_pip=True)
    wanted = ["-e", f"{HERE.parent}[hf]", *PACKAGES.split()]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
    return subprocess.run([python, __file__, *sys.argv[1:]]).returncode


if __name__ == "__main__":
    sys.exit(main())
