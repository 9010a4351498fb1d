"""Holding layers still for a part of training. The one callback that changes it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from .console import Console
from .detection.detector import EVENT_KINDS
from .detection.plan import Plan
from .engine.schedules import Epochs
from .errors import SetupError, near_matches
from .history import topics
from .integrations.lightning.callback import EitherCallback
from .model.names import Layer, Layers, label_of, matching, named_modules, within
from .phase_detector import PhaseDetector

_ARGUMENTS = ("layers", "start", "until", "group")

Moment = int | Epochs | str
"""A ``global_step``, the end of so many ``Epochs``, or a kind of ``PhaseDetector`` event."""


class FreezeLayers(EitherCallback):
    """Keeps the parameters and buffers of some layers unchanged, bit for bit.

    Gradients still flow through them, and ``requires_grad`` is left alone, so DDP needs no
    ``find_unused_parameters``. It holds one copy of what is frozen.

    Args:
        layers: Names or globs of modules or parameters, from the LightningModule down, or types.
        start: When to freeze: a step, ``Epochs(n)``, or an event such as ``"collapse"``.
        until: When to thaw, in the same terms. ``None`` is never.
        group: Whose events count. Defaults to those of any group.
    """

    def __init__(
        self,
        layers: Layers,
        *,
        start: Moment = 0,
        until: Moment | None = None,
        group: str | None = None,
    ) -> None:
        self.layers = _check_layers(layers)
        _check_window(start, until)
        self.start, self.until, self.group = start, until, group
        if group is not None and not self._follows_events:
            raise SetupError("group chooses among events, but neither start nor until is one.")
        self._reached: dict[str, int] = {}
        self._detector: PhaseDetector | None = None
        self._frozen: FrozenState | None = None
        self._hooks = ExitStack()

    @property
    def frozen(self) -> bool:
        """Whether the layers are being held now."""
        return self._frozen is not None

    @property
    def state_key(self) -> str:
        window = {"start": _describe(self.start), "until": _describe(self.until)}
        settings = {"layers": self._names, "group": self.group, **window}
        return f"{type(self).__qualname__}{settings!r}"

    def state_dict(self) -> dict[str, Any]:
        """Returns the steps of the events that it has seen, in case the run's history is lost."""
        return dict(self._reached)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._reached = dict(state_dict)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._reached = {}  # Lightning loads no state that was empty

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if trainer.global_step == 0:  # not a second fit, which goes on; a checkpoint loads later
            self._reached = {}
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self._detector = next((c for c in callbacks if isinstance(c, PhaseDetector)), None)
        if self._follows_events and self._detector is None:
            raise SetupError(
                "FreezeLayers waits for an event, but nothing detects any. Add geometry_suite() "
                "or a PhaseDetector to the callbacks."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._slots = select_slots(pl_module, self.layers)
        self._group_is_known = self.group is None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not self._group_is_known:  # the detector may start after this callback does
            self._check_group()
        started = self._has_come("start", self.start, trainer)
        due = started and not self._has_come("until", self.until, trainer)
        if due == self.frozen:
            return
        if due:
            self._freeze(trainer.optimizers)
        else:
            self._thaw()
        Console(trainer.is_global_zero).say(
            f"{'Freezing' if due else 'Thawing'} {', '.join(self._names)} at step "
            f"{trainer.global_step}."
        )

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._frozen:  # before clipping, which shouldn't count these gradients
            self._frozen.drop_gradients()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._frozen:
            self._frozen.restore()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._thaw()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._thaw()

    def _freeze(self, optimizers: Sequence[Optimizer]) -> None:
        self._frozen = frozen = FrozenState(self._slots)
        # Callbacks ahead of this one would otherwise see the layers before they are put back.
        for optimizer in optimizers:
            self._hooks.enter_context(
                optimizer.register_step_post_hook(lambda *_: frozen.restore())
            )

    def _thaw(self) -> None:
        if self._frozen:
            self._frozen.restore()
        self._frozen = None
        self._hooks.close()

    def _has_come(self, role: str, moment: Moment | None, trainer: Trainer) -> bool:
        if isinstance(moment, Epochs):
            return trainer.current_epoch >= moment.n
        if not isinstance(moment, str):
            return moment is not None and trainer.global_step >= moment
        assert self._detector
        # Between two events, a recovery from before the relapse must not end the window.
        since = self._reached.get("start", 0)
        for event in () if role in self._reached else self._detector.history.events:
            wanted = event.kind == moment and self.group in (None, event.group)
            if wanted and event.detected_at >= since:
                self._reached.setdefault(role, event.detected_at)
        return role in self._reached

    def _check_group(self) -> None:
        assert self._detector and self.group is not None
        if not (plans := self._detector.history.info(topics.DETECTOR)):
            return
        groups = Plan.from_data(plans[-1].data).wirings
        if self.group not in groups:
            raise SetupError(
                f"PhaseDetector follows no group {self.group!r}. {near_matches(self.group, groups)}"
            )
        self._group_is_known = True

    @property
    def _follows_events(self) -> bool:
        return isinstance(self.start, str) or isinstance(self.until, str)

    @property
    def _names(self) -> list[str]:
        return [label_of(layer) for layer in self.layers]

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ARGUMENTS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        FreezeLayers.__init__(self, **{name: state[name] for name in _ARGUMENTS})


@dataclass(frozen=True)
class Slot:
    """Where a module keeps a tensor. A forward pass may put a new one there."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.name)


def select_slots(model: nn.Module, layers: Sequence[Layer]) -> list[Slot]:
    """Returns the parameters and saved buffers of these layers. Unsaved buffers are caches."""
    modules = named_modules(model, aliases=True)
    slots = {
        f"{path}.{name}".lstrip("."): Slot(module, name)
        for path, module in modules.items()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    chosen = []
    for layer in layers:
        label = label_of(layer)
        if not (paths := matching(layer, modules, slots)):
            raise SetupError(f"The model has no layer {label!r}. {near_matches(label, modules)}")
        if not (inside := [slots[name] for name in within(slots, paths)]):
            raise SetupError(f"Layer {label!r} has no parameters or buffers to freeze.")
        chosen += inside
    return list(dict.fromkeys(chosen))


class FrozenState:
    """Keeps a copy of what some slots hold now, which can be put back."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        if any(nn.parameter.is_lazy(slot.tensor) for slot in slots):
            raise SetupError(
                "A lazy layer has no weights to freeze yet. Run the model once before training, "
                "or freeze it from a later step."
            )
        self._copies = {slot: slot.tensor.detach().clone() for slot in slots}

    def drop_gradients(self) -> None:
        """Makes optimizers skip the parameters, so that decay and moments stand still too."""
        for slot in self._copies:
            slot.tensor.grad = None

    def restore(self) -> None:
        """Undoes what needs no gradient: running statistics, clamps, L-BFGS's directions."""
        for slot, copy in self._copies.items():
            if slot.tensor.shape == copy.shape:
                slot.tensor.data.copy_(copy)  # through .data, or a pending backward would refuse
            else:
                slot.tensor.data = copy.clone()


def _describe(moment: Moment | None) -> int | str | None:
    return f"Epochs({moment.n})" if isinstance(moment, Epochs) else moment


def _check_layers(layers: Any) -> list[Layer]:
    listed = list(layers) if isinstance(layers, list | tuple) else [layers]
    for layer in listed or [layers]:
        is_type = isinstance(layer, type) and issubclass(layer, nn.Module)
        if not (is_type or (isinstance(layer, str) and layer)):
            raise SetupError(
                "FreezeLayers takes names, globs or module types, as in FreezeLayers('blocks.0'), "
                f"not {layer!r}."
            )
    return listed


def _check_window(start: Moment, until: Moment | None) -> None:
    for role, moment in [("start", start)] + ([] if until is None else [("until", until)]):
        if isinstance(moment, str):
            if moment not in EVENT_KINDS:
                hint = near_matches(moment, EVENT_KINDS)
                raise SetupError(f"{role} names no event: {moment!r}. {hint}")
        elif not (isinstance(moment, Epochs) or (type(moment) is int and moment >= 0)):
            raise SetupError(f"{role} must be a step, Epochs(n) or an event, not {moment!r}.")
    first, last = (m.n if isinstance(m, Epochs) else m for m in (start, until))
    backwards = isinstance(first, int) and isinstance(last, int) and last < first
    if type(start) is type(until) and (first == last or backwards):
        raise SetupError(
            f"Nothing would be frozen from {_describe(start)} until {_describe(until)}. "
            "until must come after start."
        )
