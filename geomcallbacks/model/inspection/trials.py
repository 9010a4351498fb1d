"""Trying each of the user's steps on a group, and telling which number is its loss."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from geomcallbacks.errors import SetupError, UnmeasurableError, describe_error, without_locals

from ..activations.flow import Origin
from ..data.batches import fields_of, is_mask_of
from ..data.held_out import HeldOut
from ..names import named_modules
from ..runner import explained
from ..steps import GIVE_FORWARD, GIVE_LOSS, Step, StepResult
from ..task import LABEL_KEYS
from .alignment import TargetSource
from .observer import HiddenStateError, Observation, Observer, Scalar

_MAX_COST = 10  # times the layers of a training step, as in generating or sampling
_TRAINING, _VALIDATION = "training_step", "validation_step"
_UNIMPLEMENTED = ("LightningModule.forward", "_forward_unimplemented")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class StepTrials:
    """Holds a run of each step that works on ``data``, whose ``usual`` targets may be known.

    Attributes:
        training: That of the training step, or of the loss that the user gave.
        given: The one whose loss the user asked for.
        failures: By the step's name.
    """

    def __init__(self, observer: Observer, data: Any, usual: TargetSource | None) -> None:
        self._observer, self._runner, self._spec = observer, observer.runner, observer.runner.spec
        self._data, self._targets = data, usual and usual.read
        self.failures: dict[str, Exception] = {}
        if isinstance(loss := self._spec.loss, str) and loss not in self._runner.user_steps:
            raise SetupError(f"The module has no {loss}. Give HeldOut({GIVE_LOSS}).")
        self.training = self._own_loss(loss) if callable(loss) else self._training()
        self.validation = self._validation()
        self.given = self.validation if loss == _VALIDATION else self.training if loss else None
        if loss and not (self.given and self.given.loss):
            with explained("Computing the loss", GIVE_LOSS):
                raise next(iter(self.failures.values()), ValueError("it returned no loss"))

    @property
    def steps(self) -> list[Observation]:
        """The runs that call the model at all, validation's first."""
        return [each for each in (self.validation, self.training) if each and each.trace.calls]

    @cached_property
    def usable(self) -> list[Observation]:
        """The runs that use their batch, without those that need other ranks if possible."""
        found = [each for each in self.steps if not each.ignores_batch]
        if self._runner.talks or not any(each.communicates for each in found):
            return found
        is_unavoidable = self.plain_call is not None and self.plain_call.communicates
        return [each for each in found if is_unavoidable or not each.communicates]

    @cached_property
    def plain_call(self) -> Observation | None:
        """The run of the user's ``forward``, or else of the usual call of the model."""
        runner = self._runner
        if self._spec.forward is not None:
            step = runner.step("your function", partial(self._spec.forward, runner.module))
        else:
            try:
                usual = DefaultForward(runner.module)
            except SetupError as error:
                self.failures["forward"] = error
                return None
            step = runner.step(usual.describe(self._data), usual)
        if seen := self._try(replace(step, returns_output=True)):
            # An unnamed number is the loss if it comes of the targets, and else may be a penalty.
            unfed = {self._targets} - seen.feeds
            named = [each for each in seen.numbers if each.is_named_loss]
            seen.loss = next(
                iter(named + [x for x in seen.numbers if unfed & x.origin.leaves]), None
            )
        return seen

    def on_training_batch(self) -> Observation | None:
        """Returns the training step's run, on a training batch if it fails on the held-out one."""
        if self.training is None and _TRAINING in self.failures:
            runner = self._runner
            with suppress(Exception):
                step = runner.step(_TRAINING, partial(runner.user_steps[_TRAINING], 0))
                return self._observer.run(step, runner.host.training_batches(HeldOut(size=8))[0])
        return self.training

    def refuse(self) -> NoReturn:
        """Raises for a model that nothing could run."""
        if self._spec.forward is not None:
            with explained("Running your function", GIVE_FORWARD):
                raise self.failures["your function"]
        name, error = next(iter(self.failures.items()))
        if isinstance(error, SetupError):
            raise UnmeasurableError(str(error)) from error.__cause__
        raise UnmeasurableError(
            f"Running {name} on held-out data failed with {describe_error(error)}\n"
            f"Say how to run the model with HeldOut({GIVE_FORWARD})."
        ) from error

    def _own_loss(self, loss: Any) -> Observation | None:
        step = self._runner.step("your loss", partial(loss, self._runner.module))
        if seen := self._try(step):
            total, weight = replace(step, loss=_loss_of).loss_in(seen.result, torch.ones(()))
            origin = next((each.origin for each in seen.numbers), Origin())
            seen.loss = Scalar("", _loss_of, float(total.detach() / weight), origin)
        return seen

    def _training(self) -> Observation | None:
        name = next((each for each in self._runner.user_steps if each != _VALIDATION), None)
        # Within an engine, there are no stand-ins for a training step to write to.
        if name is None or (
            self._runner.needs.engine and name == _TRAINING and not self._spec.loss
        ):
            return None
        seen = self._try_step(name)
        # Detectors give their losses, and force fields their graphs, only in training mode.
        if not self._spec.training and (seen is None or seen.trace.flow.detaches):
            seen = self._try_step(name, training=True) or seen
        if seen := seen and self._observer.without_teachers(seen):
            returned = [each for each in seen.numbers if not each.is_logged]
            named = [each for each in (*returned, *seen.numbers) if each.is_named_loss]
            seen.loss = next(
                iter(returned if isinstance(seen.result.returned, Tensor) else named), None
            )
        return seen

    def _validation(self) -> Observation | None:
        training, is_given = self.training, self._spec.loss == _VALIDATION
        if _VALIDATION not in self._runner.user_steps or callable(self._spec.loss):
            return None
        layers = len(training.trace.writers) if training and not is_given else 0
        attempt = partial(self._try_step, _VALIDATION, most_layers=_MAX_COST * layers or math.inf)
        if not (seen := attempt()) and isinstance(
            self.failures[_VALIDATION], AttributeError | TypeError
        ):
            seen = attempt(prepares=True)
        if not seen:
            return None
        known = training.loss.value if training and training.loss else math.nan
        equal = [each for each in seen.numbers if math.isclose(each.value, known, rel_tol=1e-6)]
        seen.loss = next(iter([each for each in seen.numbers if each.is_named_loss] + equal), None)
        if seen.loss is None and isinstance(seen.result.returned, Tensor):
            seen.loss = next((each for each in seen.numbers if not each.is_logged), None)
            # What it returns may as well be an accuracy, which has no gradient.
            seen.loss = seen.loss if is_given or self._observer.with_gradients(seen) else None
        return seen

    def _try_step(
        self, name: str, training: bool = False, prepares: bool = False, **options: Any
    ) -> Observation | None:
        """Tries one of the user's steps. A bare tensor is first given in a list, as in training."""
        function = partial(self._runner.user_steps[name], self._observer.index)
        if prepares:
            function = partial(_after_epoch_start, self._runner.root, function)
        for each in [lambda data: function([data])] * isinstance(self._data, Tensor) + [function]:
            if seen := self._try(self._runner.step(name, each, training), **options):
                self.failures.pop(name, None)
                return seen
        return None

    def _try(self, step: Step, **options: Any) -> Observation | None:
        try:
            return self._observer.observe(step, **options)
        except HiddenStateError:
            raise
        except Exception as error:
            if "allow_tf32" in str(error) and not self._runner.needs.older_cudnn_flag:
                self._runner.needs.older_cudnn_flag = True
                return self._try(step, **options)
            self.failures.setdefault(step.name, without_locals(error))
            return None


def _after_epoch_start(module: Any, step: Any, data: Any) -> Any:
    """Runs the step after the hook that may make a list for it to fill."""
    module.on_validation_epoch_start()
    return step(data)


def _loss_of(result: StepResult) -> Any:
    returned = result.returned
    return (fields_of(returned) or {}).get("loss", getattr(returned, "loss", returned))


class DefaultForward:
    """Calls ``module(**batch)``, ``module(batch[0])`` or ``module(batch)``, as it accepts."""

    def __init__(self, model: nn.Module) -> None:
        self._path, self.module = _runnable(model)
        forward = named_modules(self.module)[""].forward  # not that of torch.compile's wrapper
        scripted = isinstance(self.module, torch.jit.ScriptModule)
        self._parameters = {} if scripted else dict(inspect.signature(forward).parameters)

    def __call__(self, batch: Any) -> Any:
        if keywords := self._keywords(batch):
            return self.module(**keywords)
        if isinstance(batch, tuple | list):
            return self.module(*batch[: self._count_arguments(batch)])
        return self.module(batch)

    def describe(self, batch: Any) -> str:
        if keywords := self._keywords(batch):
            arguments = ", ".join(f"{name}=..." for name in keywords)
        elif isinstance(batch, tuple | list):
            arguments = ", ".join(f"batch[{i}]" for i in range(self._count_arguments(batch)))
        else:
            arguments = "batch"
        return f"{self._path}({arguments})"

    def count_inputs(self, batch: tuple[Any, ...] | list[Any]) -> int:
        """Counts the inputs that ``forward`` requires, at least one, and a mask after them."""
        positional = [p for p in self._parameters.values() if p.kind in _POSITIONAL]
        count = max(1, sum(p.default is p.empty for p in positional))
        if count < min(len(positional), len(batch) - 1) and is_mask_of(batch[count], batch[0]):
            count += 1
        return min(count, len(batch))

    def _count_arguments(self, batch: tuple[Any, ...] | list[Any]) -> int:
        """Counts the inputs, and the targets if ``forward`` takes them, as nanoGPT's does."""
        count = self.count_inputs(batch)
        following = [name for name, p in self._parameters.items() if p.kind in _POSITIONAL][count:]
        return count + (count < len(batch) and bool(set(following[:1]) & set(LABEL_KEYS)))

    def _keywords(self, batch: Any) -> dict[str, Any]:
        fields = fields_of(batch) or {}
        required = [p for p in self._parameters.values() if p.default is p.empty]
        if not (isinstance(batch, Mapping) or is_dataclass(batch) or len(required) > 1):
            return {}  # a graph has a field called batch
        if any(p.kind is p.VAR_KEYWORD for p in self._parameters.values()):
            return dict(fields)
        return {name: value for name, value in fields.items() if name in self._parameters}


def _runnable(module: nn.Module, path: str = "module") -> tuple[str, nn.Module]:
    if getattr(module.forward, "__qualname__", None) not in _UNIMPLEMENTED:
        return path, module
    children = {
        name: child
        for name, child in module.named_children()
        if any(True for _ in child.parameters())
    }
    if len(children) == 1:
        [(name, child)] = children.items()
        return _runnable(child, f"{path}.{name}")
    example = next(iter(children), "net")
    raise SetupError(
        f"{type(module).__name__} has no forward, and {len(children)} children with parameters "
        f"({', '.join(children)}). Say which to measure with HeldOut(model={example!r}), or how to "
        f"run it with HeldOut(forward=lambda module, batch: module.{example}(batch[0]))."
    )
