"""What to measure on, and how to run the model on it."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from geomcallbacks.checks import require, require_count
from geomcallbacks.errors import SetupError

PoolName = Literal["auto", "last", "mean", "first", "tokens", "answer", "prompt"]


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Says which examples to measure on, and how a batch becomes an output, targets and a loss.

    Whatever is left out is inferred, and printed when training starts.

    Args:
        data: A batch (tensor, tuple, mapping or dataclass), Dataset, DataLoader or function that
            returns a batch. Its group is ``val``. ``None`` takes the Trainer's validation data,
            and ``"train"`` a sample of its training data.
        groups: Name to any of the above. Every measure is reported per group.
        trained_on: The groups whose examples the model also trains on. Their scores get a note.
        size: Examples kept per group. They are drawn once, with their random augmentation.
        batch_size: Examples per forward pass. Defaults to the loader's, else 32.
        collate_fn: Makes a batch of examples. Defaults to the loader's.
        model: The path of a submodule, such as ``"student.backbone"``. It is what ``forward`` and
            ``loss`` receive, and layer names start from it.
        forward: ``forward(module, batch)`` runs the model, in place of your own step.
        loss: ``loss(module, batch)`` returns a mean or ``(sum, count)``. ``"training_step"`` and
            ``"validation_step"`` use what that method returns.
        targets: ``targets(batch)`` returns classes (-100 is ignored), labels or real values.
            ``False`` means that there are none.
        labels: ``labels(batch)`` returns classes or values for probes alone, as in
            self-supervised learning. They change nothing else.
        training: Run the model in training mode and with gradients, as forces and detection
            losses need. Dropout and batch norm layers stay in eval mode.
        shift: Whether position t predicts the target at t + 1. ``"auto"`` does as the model's
            own loss does.
        pool: How a sequence becomes rows: its ``"last"`` or ``"first"`` real token, the
            ``"mean"``, all ``"tokens"``, the ``"answer"`` (positions with a target), the end of
            the ``"prompt"`` (the first such position), or ``pool(output, batch)``.
        seed: Fixes which examples are drawn and all other randomness of measuring.
    """

    data: Any = None
    _: KW_ONLY
    groups: Mapping[str, Any] | None = None
    trained_on: Sequence[str] = ()
    size: int = 512
    batch_size: int | None = None
    collate_fn: Callable[..., Any] | None = None
    model: str | None = None
    forward: Callable[..., Any] | None = None
    loss: Literal["training_step", "validation_step"] | Callable[..., Any] | None = None
    targets: Literal[False] | Callable[..., Any] | None = None
    labels: Callable[..., Any] | None = None
    training: bool = False
    shift: Literal["auto"] | bool = "auto"
    pool: PoolName | Callable[..., Any] = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.data is not None and self.groups is not None:
            raise SetupError("Give HeldOut either data or groups. The data can be one more group.")
        if self.groups is not None and not (
            isinstance(self.groups, Mapping)
            and self.groups
            and all(isinstance(name, str) and name for name in self.groups)
        ):
            raise SetupError("groups must map names to data, as in groups={'add': add_set}.")
        is_listed = isinstance(self.trained_on, list | tuple) and (
            self.groups is None or all(name in self.groups for name in self.trained_on)
        )
        require("HeldOut's trained_on", self.trained_on, is_listed, "a list of its groups' names")
        require_count("HeldOut's size", self.size)
        if self.batch_size is not None:
            require_count("HeldOut's batch_size", self.batch_size)
        require_count("HeldOut's seed", self.seed, least=0)
        is_path = isinstance(self.model, str | None)
        require("HeldOut's model", self.model, is_path, "the path of a submodule")
        is_known = self.shift in ("auto", True, False)
        require("HeldOut's shift", self.shift, is_known, "'auto', True or False")
        self._require_function_or("collate_fn", None)
        self._require_function_or("forward", None)
        self._require_function_or("loss", None, "training_step", "validation_step")
        self._require_function_or("labels", None)
        require("HeldOut's training", self.training, isinstance(self.training, bool), "a bool")
        self._require_function_or("targets", None, False)
        self._require_function_or("pool", *get_args(PoolName))

    def identity(self) -> Hashable:
        """Returns a key that is equal for equal specifications, which share a set and a pass."""
        return tuple(_identity(getattr(self, field.name)) for field in dataclasses.fields(self))

    def _require_function_or(self, field: str, *choices: object) -> None:
        value = getattr(self, field)
        holds = callable(value) or (isinstance(value, str | bool | None) and value in choices)
        expected = f"a function or one of {', '.join(map(repr, choices))}"
        require(f"HeldOut's {field}", value, holds, expected)


def is_loop_data(data: Any) -> bool:
    """Returns whether it stands for the training loop's validation or training data."""
    return data is None or (isinstance(data, str) and data == "train")


def _identity(value: object) -> Hashable:
    if isinstance(value, dict):
        return tuple((name, _identity(item)) for name, item in value.items())
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return tuple(value)
    return value if isinstance(value, str | int | None) else ("object", id(value))
