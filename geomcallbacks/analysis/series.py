"""Lists the models that the user names in step order, without loading them."""

import itertools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from geomcallbacks.checks import is_count
from geomcallbacks.errors import MeasurementWarning, SetupError

from .checkpoints import have_same_weights, read_checkpoint
from .pretrained import Pretrained, is_model_folder, match_revisions

Model = str | os.PathLike[str] | nn.Module | Callable[[], nn.Module]
Models = Model | Iterable[Model] | Mapping[int, Model]
Source = Path | Pretrained | nn.Module | Callable[[], nn.Module]

_STEP = re.compile(r"(?:steps?|checkpoint|ckpt|iter)[-_=]?(\d+)(k\b)?|^(\d+)$", re.IGNORECASE)
_STAGE = re.compile(r"stage\d+")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?")
_FILE_SUFFIXES = (".ckpt", ".pt", ".pth")
_GIVE_STEPS = "Give the steps with --steps (in Python, as a mapping from step to model)."


@dataclass(frozen=True)
class SeriesEntry:
    """Holds one model of a series, and its step. A ``Path`` is a checkpoint file."""

    step: int
    source: Source
    in_training: bool = True
    """Whether ``step`` is a training step, and not just the model's place in the list."""

    @property
    def name(self) -> str:
        if isinstance(self.source, Path | Pretrained):
            return str(self.source)
        return getattr(self.source, "__name__", type(self.source).__name__)


def find_series(
    models: Models, revisions: Sequence[str] | None = None, trust_code: bool = False
) -> list[SeriesEntry]:
    """Lists the models in step order. Those without steps keep their order, numbered from 0."""
    if isinstance(models, str | os.PathLike) or callable(models):
        models = [models]
    revisions = [revisions] if isinstance(revisions, str) else revisions
    listed: list[Any] = list(models)  # type: ignore[arg-type]  # a lone module was wrapped above
    if not listed:
        raise SetupError("There are no models to analyze. If a glob made the list, check it.")
    if isinstance(models, Mapping):
        return _with_given_steps(models, revisions)
    sources = list(dict.fromkeys(s for model in listed for s in expand(model, revisions)))
    steps = {source: _step_of(source, trust_code) for source in sources}
    known = [SeriesEntry(step, source) for source, step in steps.items() if step is not None]
    if not known:
        return [SeriesEntry(place, source, False) for place, source in enumerate(sources)]
    if unknown := [SeriesEntry(0, source) for source, step in steps.items() if step is None]:
        raise SetupError(
            f"{known[0].name} is of step {known[0].step}, but nothing tells the step of "
            f"{unknown[0].name}. {_GIVE_STEPS}"
        )
    stages = {stage for s in sources for stage in _STAGE.findall(getattr(s, "revision", "") or "")}
    if len(stages) > 1:
        raise SetupError(f"Each of {sorted(stages)} counts its steps anew. {_GIVE_STEPS}")
    if len(known) == len(listed):
        _warn_of_separate_runs(known)
    by_step = itertools.groupby(sorted(known, key=_step), key=_step)
    return [_without_copies(list(alike), trust_code) for _, alike in by_step]


def _warn_of_separate_runs(listed: list[SeriesEntry]) -> None:
    """Warns if the folders may be stages of post-training, which each count their steps from 0."""
    is_named = any(_step_in(Path(each.name).name) is not None for each in listed)
    is_folder = all(isinstance(each.source, Pretrained) for each in listed)
    if is_folder and not is_named and listed != (ordered := sorted(listed, key=_step)):
        order = ", ".join(f"{each.name} at step {each.step}" for each in ordered)
        message = f"These are taken for one run: {order}. Do they count apart? {_GIVE_STEPS}"
        warnings.warn(message, MeasurementWarning, stacklevel=2)


def expand(model: Model, revisions: Sequence[str] | None) -> list[Source]:
    """Returns all the models that a model, file, folder or hub name stands for."""
    if callable(model):
        found: list[Source] = [model]
    elif not isinstance(model, str | os.PathLike):
        raise SetupError(
            f"A model is a path, a hub name, a module or a function that makes one, not {model!r}."
        )
    elif (path := Path(model).expanduser()).exists():
        if not (found := list(_models_under(path))):
            raise SetupError(f"{path} holds no .ckpt file and no folder with a config.json.")
    elif isinstance(model, str) and _is_hub_name(model):
        name, _, own = model.partition("@")
        wanted = match_revisions(name, [own] if own else revisions or [])
        return [Pretrained(name, revision) for revision in wanted] or [Pretrained(name)]
    else:
        raise SetupError(f"There is no file or folder {path}.")
    if revisions:
        raise SetupError("Only a name on the hub has revisions. Leave them out for a local model.")
    return found


def _is_hub_name(name: str) -> bool:
    mistyped_path = name.endswith(_FILE_SUFFIXES) or ("/" in name and Path(name).parent.is_dir())
    return bool(_HUB_NAME.fullmatch(name)) and not mistyped_path


def _models_under(path: Path) -> Iterator[Source]:
    if path.is_file():
        yield path
    elif is_model_folder(path):
        if any(map(is_model_folder, path.glob("checkpoint-*"))):
            message = f"{path} is one model. For its checkpoints, give {path / 'checkpoint-*'}."
            warnings.warn(message, MeasurementWarning, stacklevel=2)
        yield Pretrained(str(path))
    elif path.suffix == ".ckpt":
        consolidated = path.with_suffix(".ckpt.consolidated")
        yield consolidated if consolidated.exists() else path
    else:
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and (child.is_dir() or child.suffix == ".ckpt"):
                yield from _models_under(child)


def _with_given_steps(
    models: Mapping[int, Model], revisions: Sequence[str] | None
) -> list[SeriesEntry]:
    series: list[SeriesEntry] = []
    for step, model in models.items():
        if not is_count(step, 0):
            raise SetupError(f"A mapping of models has steps of at least 0 as keys, not {step!r}.")
        source, *others = expand(model, revisions)
        if others:
            raise SetupError(f"{model} stands for {len(others) + 1} models, but has one step.")
        series.append(SeriesEntry(int(step), source))
    return sorted(series, key=_step)


def _step_of(source: Source, trust_code: bool) -> int | None:
    if isinstance(source, Path):
        saved = read_checkpoint(source, trust_code).get("global_step")
        return _step_in(source.stem) if saved is None else int(saved)
    if not isinstance(source, Pretrained):
        return None
    if not (folder := Path(source.location)).is_dir():
        return _step_in(source.revision or "")
    if (state := folder / "trainer_state.json").is_file():
        try:
            return int(json.loads(state.read_bytes())["global_step"])
        except (ValueError, KeyError) as error:
            raise SetupError(f"{state} has no readable global_step. {_GIVE_STEPS}") from error
    return _step_in(folder.absolute().name)


def _step_in(name: str) -> int | None:
    found = _STEP.search(name)
    return int(found[1] or found[3]) * (1000 if found[2] else 1) if found else None


def _step(entry: SeriesEntry) -> int:
    return entry.step


def _without_copies(alike: list[SeriesEntry], trust_code: bool) -> SeriesEntry:
    """Returns the one model of a step. ``last.ckpt`` is often a copy, and will be overwritten."""
    first, *others = sorted(alike, key=lambda each: Path(each.name).name.startswith("last"))
    for other in others:
        files = [each.source for each in (first, other) if isinstance(each.source, Path)]
        if len(files) < 2 or not have_same_weights(
            *(read_checkpoint(f, trust_code) for f in files)
        ):
            raise SetupError(
                f"{first.name} and {other.name} are both of step {first.step}. Analyze one run at "
                "a time, and compare them with `geomcallbacks report`."
            )
    return first
