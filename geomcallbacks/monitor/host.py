"""What a Monitor needs from a training loop."""

import gc
import inspect
import math
from abc import ABC
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from lightning_utilities import apply_to_collection
from torch import nn

from geomcallbacks.errors import SetupError, UnmeasurableError, describe_error, is_out_of_memory
from geomcallbacks.history import History
from geomcallbacks.model import BoundModel, HeldOut, Ranks
from geomcallbacks.model.data.batches import copied, count_examples
from geomcallbacks.model.data.fingerprints import common_examples
from geomcallbacks.model.data.sampling import Drawn, halved
from geomcallbacks.model.isolation.steps import quietly, steps_contained
from geomcallbacks.model.logged import catch_logging
from geomcallbacks.model.names import device_of
from geomcallbacks.model.runner import Setting, StepFunction
from geomcallbacks.reporting.dashboards.board import Logger

Examples = Mapping[str, list[Drawn]]
"""By group."""
T = TypeVar("T")
_STEPS = ("training_step", "validation_step")
_MOST_KEPT, _USUAL_BATCH = 32, 32
_WAITS = 0.05  # of the run at most, for a stream's batches
OWN_DATA = "Give the measures data of their own, as in geometry_suite(HeldOut(dataset))."


class Host:
    """Gives data, precision, logged metrics and the horizon; and logs, saves and stops.

    As it stands, it hosts a module that isn't training. Each kind of loop has a subclass, whose
    answers must be the same on every rank, logged metrics aside.

    Attributes:
        is_training: If not, there is no file, dashboard, alert or stop.
        is_spared: Whether it has work of its own, which a model that can't be measured mustn't end.
        lacks_validation: Whether training examples have had to stand in for held-out ones.
        checkpoint: The path that the run resumes from, near which its history may be.
    """

    is_training = False
    is_spared = lacks_validation = should_stop = False
    checkpoint: str | None = None

    def __init__(self, module: nn.Module) -> None:
        self.module, self.ranks, self.step = module, Ranks(), 0
        self._kept: list[Drawn] = []
        self._wanted: int | None = None

    def bind(self, spec: HeldOut, own: Examples) -> BoundModel:
        """Rehearse the model, on ever smaller micro-batches if memory is short."""
        self.require_supported()
        found = self.drawn(partial(self._completed, own, spec))
        examples = whole = common_examples(found, spec.size, self.ranks)
        while not (model := self.if_memory_allows(partial(self._rehearsed, spec, examples))):
            if (smaller := halved(examples)) is examples:
                raise UnmeasurableError(
                    "It runs out of memory even on one held-out example. Leave some memory free, "
                    "or run `geomcallbacks analyze` on checkpoints."
                )
            examples = smaller
        model.was_halved = examples is not whole
        return model

    def if_memory_allows(self, action: Callable[[], T]) -> T | None:
        """Returns ``None`` on all ranks if one runs out of memory. If one fails, all raise."""
        result, failure = None, None
        try:
            result = action()
        except Exception as error:
            failure = None if is_out_of_memory(error) else error
        outcomes = self.ranks.everyones((result is not None, failure and describe_error(failure)))
        if failure:
            raise failure
        for reason in (reason for _, reason in outcomes if reason):
            raise UnmeasurableError(f"It failed on another rank with {reason}")
        if all(has_result for has_result, _ in outcomes):
            return result
        del result
        gc.collect()
        return None

    def drawn(self, draw: Callable[[], Examples]) -> Examples:
        """Returns the examples that ``draw`` gives, or raises on all ranks."""
        if (found := self.if_memory_allows(draw)) is None:
            raise UnmeasurableError("Its examples don't fit in memory. Lower HeldOut(size=...).")
        return found

    def require_supported(self) -> None:
        """Raises for an engine under which the model can't be run."""

    def awaits_batches(self, size: int) -> bool:
        """Whether ``size`` examples have yet to be kept from training, as there are no others."""
        if self._wanted is None and not self.has_validation_data() and self.trains_on_a_stream():
            batch = self.ranks.from_first(self.batch_size()) or _USUAL_BATCH
            most = max(1, _WAITS * (self.horizon() or math.inf))
            self._wanted = int(min(math.ceil(size / batch), most, _MOST_KEPT))
        return len(self._kept) < (self._wanted or 0)

    def keep(self, batch: Any) -> None:
        """Copies a batch that is about to be trained on. Reading a stream could use it up."""
        if len(self._kept) < (self._wanted or 0):
            data = _moved(copied(batch), torch.device("cpu"))
            self._kept.append(Drawn(data, count_examples(data), is_transferred=True))

    def keep_no_more(self) -> None:
        self._wanted = len(self._kept)

    def has_validation_data(self) -> bool:
        return False

    def trains_on_a_stream(self) -> bool:
        return False

    def default_data(self, training: bool, spec: HeldOut) -> Examples:
        """Examples of the loop's validation data, or of its training data."""
        raise no_data(training)

    def training_batches(self, spec: HeldOut) -> list[Drawn]:
        """Examples of the loop's training data, in batches as its step gets them."""
        return next(iter(self.default_data(True, spec).values()))

    def transfer(self, batch: Any, group_index: int | None) -> Any:
        """Moves a batch to the model's device. ``None`` is for one that has been through hooks."""
        return _moved(batch, device_of(self.module))

    def evaluating(self, spec: HeldOut) -> AbstractContextManager[Any]:
        """Entered inside the isolation, to tell the user's code that this is not training."""
        catch_logging(self.module)
        return nullcontext()

    def helpers(self) -> Sequence[Any]:
        """Objects besides the module that a pass may change."""
        return ()

    def sets_default_dtype(self) -> bool:
        """Whether the loop makes the weights' dtype the default one, as ``bf16-true`` does."""
        return False

    def half_precision(self) -> torch.dtype | None:
        """The dtype of the loop's autocast, or of the weights if they have 16 bits."""
        dtypes = (parameter.dtype for parameter in self.module.parameters())
        return next((each for each in dtypes if each in (torch.float16, torch.bfloat16)), None)

    def steps(self) -> Mapping[str, StepFunction]:
        """The user's code that computes the loss of a batch, by name. Training's comes first."""
        found = {name: getattr(self.module, name, None) for name in _STEPS}
        return {name: _as_function(step) for name, step in found.items() if _takes_batch(step)}

    def stepping(self) -> AbstractContextManager[Any]:
        """Entered inside the isolation, to undo or prevent whatever else those steps do."""
        return steps_contained(self.module)

    def current_step(self) -> int:
        return self.step

    def horizon(self) -> int | None:
        """The step at which training will end, if that is known."""
        return None

    def batch_size(self) -> int | None:
        """The examples that this rank trains on in one step, if that is known."""
        return None

    def take_logged(self, followed: Collection[str]) -> dict[str, float]:
        """The user's own metrics that are new since the last call."""
        return {}

    def logged_names(self, final: bool) -> Collection[str] | None:
        """All that the user logs, or ``None`` while it is too early to tell."""
        return ()

    def folder(self, dirpath: str | None) -> str | None:
        """Where the history goes. Only the first rank asks."""
        return dirpath

    def loggers(self) -> Sequence[Logger]:
        return ()

    def logger_step(self) -> int:
        """The x-axis of the user's own curves. It is -1 if that has no place for step 0."""
        return self.current_step()

    def show(self, values: Mapping[str, float | None], history: History) -> None:
        """Offer new values and gaps to the loop's own monitors and progress bar, on every rank."""

    def save(self, reason: str, folder: str | None) -> str | None:
        """Save a checkpoint and give its path, or see to it that one is saved."""
        return None

    def was_told_to_end(self) -> bool:
        """Whether a signal has come on which the loop is about to end. Ranks may differ."""
        return False

    def may_stop(self) -> bool:
        return True

    def _rehearsed(self, spec: HeldOut, examples: Examples) -> BoundModel:
        """In float32, unless the model runs only under autocast."""
        try:
            return BoundModel(self.module, spec, examples, self._setting(spec, None))
        except SetupError as error:
            if error.__cause__ is None or (half := self.half_precision()) is None:
                raise
        return BoundModel(self.module, spec, examples, self._setting(spec, half))

    def _completed(self, own: Examples, spec: HeldOut) -> Examples:
        """With the groups that are of the loop's data."""
        if spec.groups is None:
            return own or self._usual_data(spec)
        found = dict(own)
        for name in (name for name in spec.groups if name not in own):
            found[name], *others = self.default_data(spec.groups[name] is not None, spec).values()
            if others:
                raise SetupError(f"Group {name!r} stands for several loaders. Give it one of them.")
        return {name: found[name] for name in spec.groups}

    def _usual_data(self, spec: HeldOut) -> Examples:
        try:
            if spec.data is not None or not self.is_training or self.has_validation_data():
                return self.default_data(spec.data is not None, spec)
            found = self._kept or self._training_batches(spec)
        except SetupError as error:
            raise UnmeasurableError(str(error)) from None
        self.lacks_validation = True
        return {"train": found}

    def _training_batches(self, spec: HeldOut) -> list[Drawn]:
        if self.trains_on_a_stream():
            raise no_data(training=False)
        return self.training_batches(spec)

    def _training_batch(self) -> Drawn:
        return self._training_batches(HeldOut(size=8))[0]

    def _setting(self, spec: HeldOut, half: torch.dtype | None) -> Setting:
        return Setting(
            self.transfer,
            partial(self._within, spec, half),
            self.steps(),
            self._training_batch,
            self.stepping,
            self.helpers,
            self.sets_default_dtype(),
            self.half_precision(),
            needs_autocast=half is not None,
        )

    @contextmanager
    def _within(self, spec: HeldOut, half: torch.dtype | None) -> Iterator[None]:
        # Cached casts would hide from a forward pass that a sampler has moved the weights.
        autocast = half and torch.autocast(device_of(self.module).type, half, cache_enabled=False)
        with self.evaluating(spec), autocast or nullcontext():
            yield


def _takes_batch(step: Any) -> bool:
    if not callable(step) or getattr(step, "__qualname__", "").startswith("LightningModule."):
        return False
    return "dataloader_iter" not in inspect.signature(step).parameters


def _as_function(step: Any) -> StepFunction:
    """Calls it as for the second batch of an epoch: steps often draw the first."""
    accepted = inspect.signature(step).parameters.values()
    count = sum(
        2 if each.kind is each.VAR_POSITIONAL else each.kind is not each.VAR_KEYWORD
        for each in accepted
    )
    return lambda group_index, batch: quietly(step, *(batch, 1, group_index)[:count])


def _moved(batch: Any, device: torch.device) -> Any:
    return apply_to_collection(batch, _Movable, lambda x: x.to(device), allow_frozen=True)


class _Movable(ABC):  # noqa: B024
    """Tensors, and batches such as ``BatchEncoding`` or a graph that move themselves."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None))


def no_data(training: bool, remedy: str = "") -> SetupError:
    kind = "training" if training else "validation"
    return SetupError(f"There is no {kind} data to measure on. {OWN_DATA} {remedy}".strip())
