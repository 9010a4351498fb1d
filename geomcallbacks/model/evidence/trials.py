"""Trying each of the user's steps on a group, and telling which number is its loss."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from geomcallbacks.errors import SetupError, UnmeasurableError, describe_error, without_locals

from ..activations.flow import Origin
from ..calling import DefaultForward
from ..data.batches import fields_of
from ..data.held_out import HeldOut
from ..runner import explained
from ..steps import GIVE_FORWARD, GIVE_LOSS, Report, Step
from .observing import HiddenStateError, Number, Observation, Observer

_DEARER = 10  # times the layers of a training step, as in generating or sampling
_TRAINING, _VALIDATION = "training_step", "validation_step"


class Trials:
    """Holds a run of each step that works. ``targets`` reads the usual ones from ``data``.

    Attributes:
        training: That of the training step, or of the loss that the user gave.
        given: The one whose loss the user asked for.
        failures: By the step's name.
    """

    def __init__(self, observer: Observer, data: Any, targets: Any) -> None:
        self._observer, self._runner, self._spec = observer, observer.runner, observer.runner.spec
        self._data, self._targets = data, targets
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
        """Those that run the model at all, validation's first."""
        return [each for each in (self.validation, self.training) if each and each.trace.calls]

    @cached_property
    def serving(self) -> list[Observation]:
        """Those that run it on their batch, in a way that the ranks can share if any is."""
        found = [each for each in self.steps if not each.ignores_batch]
        if self._runner.lockstep or not any(each.talks for each in found):
            return found
        is_unavoidable = self.direct is not None and self.direct.talks
        return [each for each in found if is_unavoidable or not each.talks]

    @cached_property
    def direct(self) -> Observation | None:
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
            total, weight = replace(step, loss=_loss_of).loss_in(seen.report, torch.ones(()))
            origin = next((each.origin for each in seen.numbers), Origin())
            seen.loss = Number("", _loss_of, float(total.detach() / weight), origin)
        return seen

    def _training(self) -> Observation | None:
        name = next((each for each in self._runner.user_steps if each != _VALIDATION), None)
        # A sharded model has no stand-ins for a training step to write to.
        if name is None or (self._runner.sharded and name == _TRAINING and not self._spec.loss):
            return None
        seen = self._try_step(name)
        # Detectors give their losses, and force fields their graphs, only in training mode.
        if not self._spec.training and (seen is None or seen.trace.flow.detaches):
            seen = self._try_step(name, training=True) or seen
        if seen := seen and self._observer.without_teachers(seen):
            returned = [each for each in seen.numbers if not each.is_logged]
            named = [each for each in (*returned, *seen.numbers) if each.is_named_loss]
            seen.loss = next(
                iter(returned if isinstance(seen.report.returned, Tensor) else named), None
            )
        return seen

    def _validation(self) -> Observation | None:
        training, is_given = self.training, self._spec.loss == _VALIDATION
        if _VALIDATION not in self._runner.user_steps or callable(self._spec.loss):
            return None
        layers = len(training.trace.writers) if training and not is_given else 0
        attempt = partial(self._try_step, _VALIDATION, most_layers=_DEARER * layers or math.inf)
        if not (seen := attempt()) and isinstance(
            self.failures[_VALIDATION], AttributeError | TypeError
        ):
            seen = attempt(prepares=True)
        if not seen:
            return None
        known = training.loss.value if training and training.loss else math.nan
        equal = [each for each in seen.numbers if math.isclose(each.value, known, rel_tol=1e-6)]
        seen.loss = next(iter([each for each in seen.numbers if each.is_named_loss] + equal), None)
        if seen.loss is None and isinstance(seen.report.returned, Tensor):
            seen.loss = next((each for each in seen.numbers if not each.is_logged), None)
            # What it returns may as well be an accuracy, which has no gradient.
            seen.loss = seen.loss if is_given or self._observer.with_gradients(seen) else None
        return seen

    def _try_step(
        self, name: str, training: bool = False, prepares: bool = False, **options: Any
    ) -> Observation | None:
        """Inputs that are held out alone may come in a list of one when they are trained on."""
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
    """That hook may make a list which the step fills."""
    module.on_validation_epoch_start()
    return step(data)


def _loss_of(report: Report) -> Any:
    returned = report.returned
    return (fields_of(returned) or {}).get("loss", getattr(returned, "loss", returned))
