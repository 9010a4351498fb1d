"""Keeps an analysis's history on disk, and resumes from it."""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import geomcallbacks.reporting as reporting
from geomcallbacks.console import Console
from geomcallbacks.detection.plan import Plan
from geomcallbacks.detection.settings import BEHAVIOR, SIGNAL
from geomcallbacks.engine.measure import AnyMeasure
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History, Info, topics
from geomcallbacks.history.files import FILE_NAME, PathLike, filesystem, is_written
from geomcallbacks.history.journal import Journal
from geomcallbacks.model.bound import BoundModel
from geomcallbacks.model.data.batches import tensors_in

from .pretrained import Pretrained
from .series import SeriesEntry

_ELSEWHERE = "Choose another folder with --out (in Python, out=...)."
_NOT_SETTINGS = ("dirpath", "strict", "every", "groups", "data", "handover")
_SAMPLED_PIECES, _PIECE_BYTES = 64, 4096


class AnalysisFolder:
    """Keeps what an earlier call finished, if that call measured the same things."""

    def __init__(self, path: PathLike | None) -> None:
        folder = self.path = None if path is None else os.fspath(path)
        self.history = History() if folder is None else _finished_history(folder)
        self._journal = None if folder is None else Journal(self.history, folder)

    def pending(self, series: Sequence[SeriesEntry]) -> list[SeriesEntry]:
        done = {info.step: info.data for info in self.history.info(topics.MODEL)}
        for entry in series:
            known = done.get(entry.step)
            if known and known["identity"] != _identity(entry):
                raise SetupError(
                    f"{self.path} holds step {entry.step} from another model than "
                    f"{entry.name} (it was {known['name']}). {_ELSEWHERE}"
                )
            if not known and entry.step < max(done, default=0):
                raise SetupError(
                    f"{self.path} has reached step {max(done)}, and a history can't go back to "
                    f"step {entry.step}. {_ELSEWHERE}"
                )
        return [entry for entry in series if entry.step not in done]

    def open(self, step: int, measures: Sequence[AnyMeasure], precision: str) -> None:
        """Records the settings of bound measures, or checks them against the recorded ones."""
        digests = {
            model: _data_checksum(model) for model in {measure.model for measure in measures}
        }
        settings: dict[str, Any] = {"precision": precision}
        for measure in measures:
            own = _comparable(vars(measure.held_out)) | _comparable(measure.settings.__getstate__())
            own["data"] = digests[measure.model]
            settings |= {f"{measure.label}'s {name}": value for name, value in own.items()}
        if not self.history.info(topics.ANALYSIS):
            self.history.add(Info(step, topics.ANALYSIS, settings))
        known = self.history.info(topics.ANALYSIS)[0].data
        # Every measure has data. Another setting that only one side has is of another release,
        # and so is a further measure of the suite.
        of_the_suite = {f"{measure.label}'s data" for measure in measures if measure.is_default}
        compared = [
            name
            for name in known | settings
            if (name in known and name in settings)
            or (name.endswith("'s data") and name not in of_the_suite)
        ]
        if changed := [name for name in compared if known.get(name) != settings.get(name)]:
            raise SetupError(
                f"{self.path} holds an analysis with other settings, such as {changed[0]}. "
                f"{_ELSEWHERE}"
            )
        plans = [
            _fixed_settings(Plan.from_data(info.data))
            for info in self.history.info(topics.DETECTOR)
        ]
        if plans[1:] != plans[:-1]:
            raise SetupError(
                "The folder holds an analysis with another PhaseDetector. Choose another folder, "
                "or try these settings on its history with replay(history, ...)."
            )

    def mark_done(self, entry: SeriesEntry) -> None:
        data: dict[str, object] = {"name": entry.name, "identity": _identity(entry)}
        data["in_training"] = entry.in_training
        self.history.add(Info(entry.step, topics.MODEL, data))
        if self._journal is not None:
            self._journal.write(final=True)

    def finish(self, console: Console) -> None:
        if self._journal is not None:
            self._journal.write(final=True)
            # The measurements are safe by now, and worth returning.
            with console.guarded("Writing the report", advice="The history is complete."):
                reporting.write_report(self.history, f"{self.path}/report.html")


def _finished_history(folder: str) -> History:
    fs, inside = filesystem(folder)
    fs.makedirs(inside, exist_ok=True)
    if not is_written(fs, f"{inside}/{FILE_NAME}"):
        return History()
    found = History.load(f"{folder}/{FILE_NAME}")
    if found.entries and not found.info(topics.ANALYSIS):
        raise SetupError(f"{folder} holds the history of a training run. {_ELSEWHERE}")
    ends = [
        n for n, e in enumerate(found.entries, 1) if isinstance(e, Info) and e.topic == topics.MODEL
    ]
    return History(found.entries[: max(ends, default=0)], found.run)


def _identity(entry: SeriesEntry) -> str:
    """Identifies a model. Local weights go by content, since files are moved and overwritten."""
    source = entry.source
    if isinstance(source, nn.Module):
        return _checksum(_bytes(p.flatten()[:_PIECE_BYTES]) for p in source.parameters())
    if isinstance(source, Path):
        return _checksum(_sampled_pieces(source))
    if isinstance(source, Pretrained) and (folder := Path(source.location)).is_dir():
        files = sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])
        return _checksum(piece for path in files for piece in _sampled_pieces(path))
    return entry.name


def _sampled_pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for piece in range(_SAMPLED_PIECES):
            file.seek(size * piece // _SAMPLED_PIECES)
            yield file.read(_PIECE_BYTES)


def _data_checksum(model: BoundModel) -> str:
    with model.isolated():
        batches = (batch for group in model.groups for batch in model.micro_batches(group))
        tensors = (t for batch in batches for t in tensors_in([batch.data, batch.targets]))
        return f"{list(model.groups)} {_checksum(map(_bytes, tensors))}"


def _bytes(tensor: Tensor) -> bytes:
    dense = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy().tobytes()


def _checksum(pieces: Iterable[bytes]) -> str:
    return f"{reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces, 0):08x}"


def _fixed_settings(plan: Plan) -> object:
    """Returns what a resume may not change. The horizon and the forecast's inputs may."""
    return plan.criterion, {
        group: (wiring.keys.get(SIGNAL), wiring.keys.get(BEHAVIOR), wiring.chance)
        for group, wiring in plan.wirings.items()
    }


def _comparable(settings: dict[str, Any]) -> dict[str, str]:
    """Spells out the public settings. Functions and objects can't be compared between runs."""
    return {
        name: repr(value) if _is_plain(value) else "given"
        for name, value in settings.items()
        if not name.startswith("_") and name not in _NOT_SETTINGS
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | type | None)
