"""The ``geomcallbacks`` command. Each subcommand is a module with ``add_arguments`` and ``run``."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from geomcallbacks.console import printable
from geomcallbacks.errors import SetupError
from geomcallbacks.history.encoding import HistoryError

# Only the chosen module is imported, so that reading a history doesn't wait for torch.
_COMMANDS = {
    "train": ("train", "train a bundled recipe"),
    "list": ("configs", "list the bundled recipes"),
    "replay": ("replay", "find events and forecasts in recorded curves"),
    "backtest": ("backtest", "score the forecast on finished runs, or adapt it to them"),
    "report": ("report", "write report.html for one run, or a comparison of several"),
    "analyze": ("analyze", "measure finished models or a series of checkpoints"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="geomcallbacks", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if arguments[:1] == [name]:
            chosen = import_module(f".{module}", __name__)
            chosen.add_arguments(command)
    options, rest = parser.parse_known_args(arguments)
    if rest and not hasattr(options, "overrides"):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.overrides = rest
    try:
        chosen.run(options)
    except (SetupError, HistoryError, OSError) as error:  # anything else is a bug
        print(printable(f"geomcallbacks {options.command}: {error}"), file=sys.stderr)
        return 2
    return 0
