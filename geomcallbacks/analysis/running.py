"""A loop over the engine: load, measure, record, and on to the next model."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from geomcallbacks.console import Console, printable
from geomcallbacks.engine.adapter import ANALYSIS, StepInfo
from geomcallbacks.engine.engine import Engine
from geomcallbacks.engine.measure import AnyMeasure
from geomcallbacks.engine.observer import Observer
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, topics
from geomcallbacks.integrations.lightning.loggers import adapt
from geomcallbacks.model import Host

from .folder import AnalysisFolder
from .loading import Loader
from .series import Models, SeriesEntry, find_series


def analyze(
    models: Models,
    callbacks: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    module: nn.Module | Callable[..., nn.Module] | None = None,
    datamodule: Any = None,
    revisions: Sequence[str] | None = None,
    device: str | torch.device = "auto",
    precision: str = "32-true",
    trust_code: bool = False,
    logger: Any = None,
) -> History:
    """Takes the callbacks' measurements on finished models, one at a time and in step order.

    Every callback measures every model, whatever its ``every``.

    Args:
        models: Lightning checkpoints, Hugging Face folders, folders that hold either, names on
            the hub, modules, or functions that return one. Steps come from the files or their
            names; models without any are numbered from 0. A mapping gives the steps outright.
        callbacks: One or several, as for a Trainer. Those of other packages are ignored.
        out: The folder for ``geometry.jsonl`` and ``report.html``. A second call with the same
            folder goes on where the first stopped. Defaults to the callbacks' ``dirpath``;
            without that, nothing is written.
        module: What checkpoints are loaded into: a class, which gets their hyperparameters, a
            function, or an instance, which gets its own weights back afterwards.
        datamodule: Has the validation data for a ``HeldOut`` without data of its own.
        revisions: Of a name on the hub, such as ``["step512", "step*000"]``.
        device, precision: For the models that are loaded here. Your own stay as they are.
        trust_code: Let a checkpoint's pickled objects, and a model's own code, run.
        logger: A Lightning logger that gets the values too.
    """
    loader = Loader(module, datamodule, device, precision, trust_code)
    return run_series(find_series(models, revisions, trust_code), callbacks, loader, out, logger)


def run_series(
    series: Sequence[SeriesEntry],
    callbacks: Any,
    loader: Loader,
    out: str | os.PathLike[str] | None,
    logger: Any,
) -> History:
    listed = callbacks if isinstance(callbacks, Iterable) else [callbacks]
    observers = list({id(each): each for each in listed if isinstance(each, Observer)}.values())
    if not any(isinstance(each, AnyMeasure) for each in observers):
        raise SetupError(
            "analyze takes callbacks that measure, and at most one PhaseDetector, as in "
            "analyze(models, geometry_suite(HeldOut(dataset)))."
        )
    console = Console()
    folder = AnalysisFolder(out or next((each.dirpath for each in observers if each.dirpath), None))
    pending = folder.pending(series)
    if done := len(series) - len(pending):
        console.say(f"{folder.path} has {done} of {len(series)} models already.")
    # Copies, so that a callback keeps the model and the history that it was trained with, if any.
    copies = [copy.copy(each) for each in observers]
    for observer in observers:
        if not observer.history.entries or observer.history.info(topics.ANALYSIS):
            observer.history, observer.bound = folder.history, None
    loop = ANALYSIS._replace(loggers=lambda: [] if logger is None else [adapt(logger)])

    def at(entry: SeriesEntry) -> StepInfo:
        return StepInfo(entry.step, series[-1].step or None, has_logged_all=True)

    with ExitStack() as stack:
        stack.callback(loader.close)
        bar = tqdm(initial=done, total=len(series), miniters=0, leave=False, disable=None)
        stack.enter_context(bar)
        # Even with nothing to do: only bound measures can tell if the data is the same.
        engine = Engine(loader.load(first := (pending or series)[0]), copies, loop)
        stack.callback(_release_model, engine)
        engine.run.history, engine.on_activity = (
            folder.history,
            lambda text: _show_activity(bar, text),
        )
        engine.open(at(first))
        if not engine.measures.active:
            raise SetupError("All the callbacks are idle on this data, for the reasons above.")
        folder.open(first.step, engine.measures.active, loader.precision)
        for number, entry in enumerate(pending, start=done + 1):
            step = f"step {entry.step}: " if entry.in_training else ""
            console.say(f"[{number}/{len(series)}] {step}{entry.name}")
            if entry is not first:
                _load(entry, loader, engine)
            engine.measure_all(at(entry), first=entry is series[0])
            folder.mark_done(entry)
            if logger is not None:
                logger.save()
            bar.update()
    folder.finish(console)
    return folder.history


def _load(entry: SeriesEntry, loader: Loader, engine: Engine) -> None:
    if not loader.keeps_module(entry):
        _release_model(engine)
    engine.host = loader.load(entry)
    if not engine.measures.active:
        engine.measures.bind(engine.host)


def _release_model(engine: Engine) -> None:
    """Drops the engine's hold on its model, so that two are never in memory at once."""
    engine.measures.release()
    engine.host = Host(nn.Identity())


def _show_activity(bar: tqdm, activity: str) -> None:
    """Shows what is being measured, since one model can take minutes."""
    bar.set_postfix_str(printable(activity), refresh=False)
    bar.update(0)
