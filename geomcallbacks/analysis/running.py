"""The way through a series: load, measure, record, and on to the next model."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import nn

from geomcallbacks.console import Console, describe_error
from geomcallbacks.errors import SetupError
from geomcallbacks.history import Entry, History, Info, Measurement
from geomcallbacks.integrations.lightning.hooks import RunCallback
from geomcallbacks.monitor.phase_detector import PhaseDetector

from .folder import Ledger
from .following import Follower
from .loading import Loading, Stage
from .progress import Progress
from .series import Models, Snapshot, find_series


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
    """Take the callbacks' measurements on finished models, one at a time and in step order.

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
    loading = Loading(module, datamodule, device, precision, trust_code)
    return Analysis(
        find_series(models, revisions, trust_code), callbacks, loading, out, logger
    ).run()


class Analysis:
    """One call of ``analyze``."""

    def __init__(
        self,
        series: Sequence[Snapshot],
        callbacks: Any,
        loading: Loading,
        out: str | os.PathLike[str] | None,
        logger: Any,
    ) -> None:
        listed = callbacks if isinstance(callbacks, Iterable) else [callbacks]
        self._members = list(dict.fromkeys(c for c in listed if isinstance(c, RunCallback)))
        measuring = [callback for member in self._members for callback in member.measures()]
        detectors = [each for each in self._members if isinstance(each, PhaseDetector)]
        self._detectors = [each for each in detectors if not each.is_default] or detectors[:1]
        if not measuring or len(self._detectors) > 1:
            raise SetupError(
                "analyze takes callbacks that measure, and at most one PhaseDetector, as in "
                "analyze(models, geometry_suite(HeldOut(dataset)))."
            )
        out = out or next((each.dirpath for each in self._members if each.dirpath), None)
        self._folder = None if out is None else os.fspath(out)
        self._series, self._loading, self._logger = series, loading, logger
        self._console = Console(speaks=True)
        self._stage = Stage(measuring, loading)
        self._ledger = Ledger(self._folder)
        self._history = self._ledger.history

    def run(self) -> History:
        pending = self._ledger.pending(self._series)
        for member in self._members:
            member.history = self._history
        if done := len(self._series) - len(pending):
            self._console.say(f"{self._folder} has {done} of {len(self._series)} models already.")
        self._progress = Progress(done, len(self._series))
        with closing(self._stage), closing(self._progress):
            # Even with nothing to do: only bound callbacks can tell if the data is the same.
            first = (pending or self._series)[0]
            self._stage.show(first)
            followers = self._open(first.step)
            for number, snapshot in enumerate(pending, start=done + 1):
                self._console.say(f"[{number}/{len(self._series)}] {_describe(snapshot)}")
                if snapshot is not first:
                    self._stage.show(snapshot)
                self._measure(snapshot, followers)
        self._ledger.write()
        self._write_report()
        return self._history

    def _open(self, step: int) -> list[Follower]:
        roster, history = self._stage.roster, self._history
        self._console.say(roster.describe())
        if not roster.active:
            raise SetupError("All the callbacks are idle on this data, for the reasons above.")
        self._ledger.open(step, roster.active, self._loading.precision)
        if not history.info("inferred"):
            history.add(Info(step, "inferred", {"held_out": roster.inferred}))
        steps = step, self._series[-1].step
        return [Follower(d, history, roster.owners, steps, self._console) for d in self._detectors]

    def _measure(self, snapshot: Snapshot, followers: list[Follower]) -> None:
        known = len(self._history.entries)
        with self._progress.measurer(self._stage.roster.active, snapshot.step) as measurer:
            outcome = measurer.measure()
        measurer.report(outcome, self._console, first=snapshot is self._series[0])
        for entry in outcome.entries:
            self._history.add(entry)
        for follower in followers:
            follower.catch_up()
        self._ledger.close_model(snapshot)
        if self._logger is not None:
            self._logger.log_metrics(_values(self._history.entries[known:]), step=snapshot.step)
            self._logger.save()

    def _write_report(self) -> None:
        if self._folder is None:
            return
        try:
            from geomcallbacks.reporting import write_report

            write_report(self._history, f"{self._folder}/report.html")
        except Exception as error:  # the measurements are safe, and worth returning
            self._console.warn_once("report", f"No report was written ({describe_error(error)}).")


def _describe(snapshot: Snapshot) -> str:
    step = f"step {snapshot.step}: " if snapshot.in_training else ""
    return step + snapshot.name


def _values(entries: Iterable[Entry]) -> dict[str, float]:
    found = (entry.values for entry in entries if isinstance(entry, Measurement))
    return {key: value for values in found for key, value in values.items() if value is not None}
