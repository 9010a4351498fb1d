"""What a Monitor needs from a training loop."""

from abc import ABC
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import nn

from geomcallbacks.errors import SetupError
from geomcallbacks.history import History
from geomcallbacks.model import BoundModel, HeldOut, Ranks
from geomcallbacks.model.bound import Setting
from geomcallbacks.model.data.fingerprints import common_examples
from geomcallbacks.model.data.sampling import Drawn
from geomcallbacks.model.names import device_of
from geomcallbacks.reporting.dashboards.board import Logger

Examples = Mapping[str, list[Drawn]]
"""By group."""
OWN_DATA = "Give the measures data of their own, as in geometry_suite(HeldOut(dataset))."


class Host:
    """Gives data, precision, logged metrics and the horizon; and logs, saves and stops.

    As it stands, it hosts a module that isn't training. Each kind of loop has a subclass, whose
    answers must be the same on every rank, logged metrics aside.

    Attributes:
        is_training: If not, there is no file, dashboard, alert or stop.
        checkpoint: The path that the run resumes from, near which its history may be.
    """

    is_training = False
    should_stop = False
    checkpoint: str | None = None

    def __init__(self, module: nn.Module) -> None:
        self.module, self.ranks, self.step = module, Ranks(), 0

    def bind(self, spec: HeldOut, examples: Examples | None) -> BoundModel:
        """In float32, unless the model runs only under autocast."""
        examples = examples or self.default_data(spec.data is not None, spec)
        examples = common_examples(examples, spec.size, self.ranks)
        try:
            return BoundModel(self.module, spec, examples, self._setting(spec, None))
        except SetupError as error:
            if error.__cause__ is None or (half := self.half_precision()) is None:
                raise
        return BoundModel(self.module, spec, examples, self._setting(spec, half))

    def default_data(self, training: bool, spec: HeldOut) -> Examples:
        """Examples of the loop's validation data, or of its training data."""
        raise no_data(training)

    def transfer(self, batch: Any, group_index: int) -> Any:
        device = device_of(self.module)
        return apply_to_collection(batch, _Movable, lambda x: x.to(device), allow_frozen=True)

    def evaluating(self, spec: HeldOut) -> AbstractContextManager[Any]:
        """Entered inside the isolation, to tell the user's code that this is not training."""
        return nullcontext()

    def helpers(self) -> Sequence[Any]:
        """Objects besides the module whose state a pass may change, such as a datamodule."""
        return ()

    def sets_default_dtype(self) -> bool:
        """Whether the loop makes the weights' dtype the default one, as ``bf16-true`` does."""
        return False

    def half_precision(self) -> torch.dtype | None:
        """The dtype of the loop's autocast, or of the weights if they have 16 bits."""
        dtypes = (parameter.dtype for parameter in self.module.parameters())
        return next((each for each in dtypes if each in (torch.float16, torch.bfloat16)), None)

    def doubt_about_loss(self) -> str | None:
        """Why the loop's loss may not be the one that is inferred."""
        return None

    def current_step(self) -> int:
        return self.step

    def horizon(self) -> int | None:
        """The step at which training will end, if that is known."""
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

    def show(self, values: Mapping[str, float], history: History) -> None:
        """Offer new values to the loop's own monitors and progress bar, on every rank."""

    def save(self, reason: str, folder: str | None) -> str | None:
        """Save a checkpoint and give its path, or see to it that one is saved."""
        return None

    def was_told_to_end(self) -> bool:
        """Whether a signal has come on which the loop is about to end. Ranks may differ."""
        return False

    def may_stop(self) -> bool:
        return True

    def _setting(self, spec: HeldOut, half: torch.dtype | None) -> Setting:
        evaluating, doubt = partial(self._within, spec, half), self.doubt_about_loss()
        return Setting(self.transfer, evaluating, doubt, self.helpers(), self.sets_default_dtype())

    @contextmanager
    def _within(self, spec: HeldOut, half: torch.dtype | None) -> Iterator[None]:
        # Cached casts would hide from a forward pass that a sampler has moved the weights.
        autocast = half and torch.autocast(device_of(self.module).type, half, cache_enabled=False)
        with self.evaluating(spec), autocast or nullcontext():
            yield


class _Movable(ABC):  # noqa: B024
    """Tensors, and batches such as ``BatchEncoding`` or a graph that move themselves."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None))


def no_data(training: bool, remedy: str = "") -> SetupError:
    kind = "training" if training else "validation"
    return SetupError(f"There is no {kind} data to measure on. {OWN_DATA} {remedy}".strip())
