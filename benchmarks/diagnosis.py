"""Trains runs with known faults, and healthy ones, and scores what ``geometry_suite()`` says.

    python benchmarks/diagnosis.py [--seed N] [--only TEXT] [--messages] [SET ...]

A set is a file in sick_runs/. A diagnosis is right if it is of a kind that the case lists, comes
after the fault began, and, where the fault has a place, names that layer, a part of it, or a block
that holds it.
"""

import argparse
import contextlib
import importlib
import io
import logging
import os
import tempfile
import warnings
from statistics import median

import numpy as np
import torch

from geomcallbacks import geometry_suite
from geomcallbacks.detection.detector import EVENT_KINDS

PROBLEMS = {name for name, kind in EVENT_KINDS.items() if kind.is_problem} - {"stalled"}
WINDOW = 10


def trained(train, seed, is_watched=True):
    """Returns a run's losses and its problems."""
    callbacks = []

    def suite(*arguments, **options):
        callbacks.extend(geometry_suite(*arguments, **options) if is_watched else [])
        return list(callbacks)

    torch.manual_seed(seed)
    np.random.seed(seed)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*(Setting up|Measuring|Watching) failed")
        losses = train(suite)
    events = callbacks[0].history.events if callbacks else []
    return np.array(losses, float), [event for event in events if event.kind in PROBLEMS]


def is_right(event, case):
    def is_within(path, module):
        return f"{path}.".startswith(f"{module}.")

    places = (is_within(event.layer, x) or is_within(x, event.layer) for x in case.layers)
    has_place = not case.layers or (event.layer is not None and any(places))
    return event.kind in case.events and event.detected_at >= case.onset and has_place


def first_sign(losses, twin):
    """Returns when the smoothed loss first exceeds the healthy twin's by a tenth of its fall."""
    count = min(len(losses), len(twin))
    sick, well = (np.convolve(x[:count], np.ones(WINDOW) / WINDOW, "valid") for x in (losses, twin))
    shows = ~(sick - well <= 0.1 * np.ptp(well))
    return int(shows.argmax()) + WINDOW if shows.any() else None


def score(cases, seed, with_messages):
    delays, early, by_kind, false, healthy = [], 0, {}, 0, 0
    for case in cases:
        losses, problems = trained(case.train, seed)
        right = next((event for event in problems if is_right(event, case)), None)
        is_good = bool(right) if case.events else not problems
        if right:
            delays.append(right.detected_at - case.onset)
            by_kind.setdefault(right.kind, []).append(delays[-1])
            twin = trained(case.twin, seed, is_watched=False)[0] if case.twin else None
            sign = None if twin is None else first_sign(losses, twin)
            early += twin is not None and (sign is None or right.detected_at < sign)
        healthy, false = healthy + (not case.events), false + (not case.events and not is_good)
        said = ", ".join(f"{e.kind} {e.layer or ''} at {e.detected_at}" for e in problems)
        print(f"{'ok   ' if is_good else 'WRONG'} {case.name:45} {said}", flush=True)
        for event in problems if with_messages else ():
            print(f"        {event.message}")
    print(f"Right: {len(delays)} of {len(cases) - healthy} sick runs.")
    print(f"With a problem: {false} of {healthy} healthy runs.")
    if delays:
        print(f"Before the loss showed it: {early}. Median delay: {median(delays):.0f} steps.")
        print(", ".join(f"{k} {median(x):.0f} (most {max(x)})" for k, x in by_kind.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", default=["tuning", "first", "second", "recipes"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the cases whose name has this text")
    parser.add_argument("--messages", action="store_true", help="print what was said")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for name in options.sets:
        cases = importlib.import_module(f"sick_runs.{name}").CASES
        print(f"\n{name}")
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            score([x for x in cases if options.only in x.name], options.seed, options.messages)
            os.chdir(tempfile.gettempdir())


if __name__ == "__main__":
    main()
